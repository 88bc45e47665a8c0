"""One rank of a check's job.

python -m iostall.selftest.jobs MODULE.FUNCTION JOB_AS_JSON OUTCOME_FILE
"""

import importlib
import json
import os
import sys
from pathlib import Path

from iostall.selftest.context import Job
from iostall.selftest.result import CheckSkippedError, describe_error


def main(function: str, job: Job, outcome: Path) -> None:
    module_name, _, function_name = function.partition(".")
    try:
        module = importlib.import_module(f"iostall.selftest.jobs.{module_name}")
        outcome.write_text(json.dumps({"result": getattr(module, function_name)(job)}))
    except BaseException as error:  # DCP's errors are no Exception
        status = "skipped" if isinstance(error, CheckSkippedError) else "failed"
        outcome.write_text(json.dumps({status: describe_error(error)}))
        os._exit(1)  # an ordinary exit may wait for the other ranks, or for a flush


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(sys.argv[2])), Path(sys.argv[3]))
