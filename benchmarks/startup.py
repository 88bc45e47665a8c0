"""How long the command line takes to answer, beside a Python that does nothing.

python -m benchmarks.startup
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.table import chosen, ratios, show

ROUNDS = 21
IOSTALL = Path(sys.executable).with_name("iostall")


def seconds(command, variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    subprocess.run(command, env=environment | variables, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def measure(what, command, **variables):
    seconds(command, variables)  # it writes the bytecode
    pairs = [(seconds(command, variables), seconds([sys.executable, "-c", "pass"], {})) for _ in range(ROUNDS)]
    ours, bare = zip(*pairs, strict=True)
    median = statistics.median(ours)
    measured = (
        f"{median * 1000:.0f} ms ({min(ours) * 1000:.0f} to {max(ours) * 1000:.0f}); "
        f"`python -c pass` {statistics.median(bare) * 1000:.0f} ms, ratio {ratios(ours, bare)[1]}"
    )
    show(what, measured, "", True)


def usage():
    measure("`iostall report --help`", [IOSTALL, "report", "--help"])


def completion():
    words = {"COMP_WORDS": "iostall report --h", "COMP_CWORD": "2"}
    measure("A completion in bash", [IOSTALL], _IOSTALL_COMPLETE="complete_bash", **words)


if __name__ == "__main__":
    for part in chosen([usage, completion], __doc__):
        part()
