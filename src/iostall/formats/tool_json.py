"""The JSON that vendors' tools print: after warnings, and with numbers in many spellings."""

import json
import re
from typing import Any

from iostall.errors import FormatError

_START = re.compile(r'^[ \t]*(?=\{\s*"|\[\s*\{)', re.M)
_NUMBER = re.compile(r"\(?(\d{1,40}(?:\.\d{1,20})?)\s*[A-Za-z%°]*\)?")


def document(text: str) -> Any:
    """The first object, or list of objects, that starts a line."""
    if start := _START.search(text):
        try:
            return json.JSONDecoder().raw_decode(text, start.end())[0]
        except (ValueError, RecursionError):
            pass
    first_line = text.strip().partition("\n")[0]
    raise FormatError(f"expected JSON, and got {first_line[:100]!r}")


def number(value: object, factor: int = 1) -> int | None:
    """Reads 45, "45.0", "1,024", "(500Mhz)" or {"value": 45, "unit": "C"}, times a factor. "N/A" gives None."""
    if isinstance(value, dict):
        value = value.get("value")
    match = _NUMBER.fullmatch(str(value).strip().replace(",", ""))
    if not match:
        return None
    return int(match[1]) * factor if match[1].isdecimal() else round(float(match[1]) * factor)


def first_number(record: object, keys: str, factor: int = 1) -> int | None:
    """The first number found under ``keys``, which are written like ``avail_spare|available_spare``."""
    fields = record if isinstance(record, dict) else {}
    found = (number(fields.get(key), factor) for key in keys.split("|"))
    return next((value for value in found if value is not None), None)
