"""Any result as JSON."""

import dataclasses
import json
from typing import Any

SCHEMA = 1


def as_json(result: Any) -> str:
    return json.dumps({"schema": SCHEMA, **dataclasses.asdict(result)}, indent=2)
