"""TOML files that people edit (https://toml.io/en/v1.0.0), read into dataclasses and written from them.

    [checkpoint]
    size = "1.2 TB"

Each field is made by ``setting``, which holds its key, its unit and its comment. A field that is itself
such a dataclass is a table.
"""

import dataclasses
import datetime
import difflib
import json
import math
import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from iostall import units
from iostall.errors import IostallError
from iostall.formats.decoding import REPLACEMENT, decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]
T = TypeVar("T")

_LARGEST_FILE_BYTES = 1 << 20
_REPLACEMENT_OUTSIDE_COMMENT = re.compile(rf"^[^#\n]*{REPLACEMENT}", re.M)


@dataclass(frozen=True)
class Unit:
    """How one kind of value is read from TOML and written back."""

    read: Callable[[Any], Any]
    write: Callable[[Any], Any] = lambda value: value


def setting(default: Any, unit: Unit, comment: str, *, key: str | None = None, example: object = None) -> Any:
    """``example`` is shown, commented out, where the value is None."""
    return dataclasses.field(
        default=default, metadata={"unit": unit, "comment": comment, "key": key, "example": example}
    )


def _quantity(parse: Callable[[str], float], *, allows_zero: bool = False) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, (str, int, float)):
            raise IostallError(f"{_as_toml(value)} is not a quantity")
        if str(value).strip().startswith("-"):
            raise IostallError(f"{value} is negative")
        result = parse(_decimal(value) if isinstance(value, float) else str(value))
        if result == 0 and not allows_zero:
            raise IostallError(f"{_as_toml(value)} must be more than zero")
        if not math.isfinite(result):
            raise IostallError(f"{_as_toml(value)} must be finite")
        return result

    return read


def _decimal(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".")


def _spell_rate(value: float) -> str:
    if value >= 1e9:
        return _decimal(value / 1e9) + "GB/s"
    if value >= 1e6:
        return _decimal(value / 1e6) + "MB/s"
    return _decimal(value / 1e3) + "kB/s"


def _spell_duration(seconds: float) -> str:
    if seconds < 1:
        return _decimal(seconds / 1e-3) + "ms"
    if seconds % 60 == 0:
        return _decimal(seconds / 60) + "min"
    return _decimal(seconds) + "s"


def _typed(kind: type, what: str) -> Unit:
    def read(value: Any) -> Any:
        if type(value) is not kind:
            raise IostallError(f"{_as_toml(value)} is not {what}")
        return value

    return Unit(read)


def _read_number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise IostallError(f"{_as_toml(value)} is not a number above zero")
    return float(value)


def count(least: int = 1, most: int = 10**12) -> Unit:
    def read(value: Any) -> int:
        if type(value) is not int or not least <= value <= most:
            raise IostallError(f"{_as_toml(value)} is not a whole number from {least} to {most:,}")
        return value

    return Unit(read)


def choice(*options: str) -> Unit:
    def read(value: Any) -> str:
        if value not in options:
            raise IostallError(f"{_as_toml(value)} is not one of {', '.join(options)}")
        return str(value)

    return Unit(read)


def list_of(unit: Unit, *, empty: bool = False) -> Unit:
    def read(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list) or not (value or empty):
            raise IostallError(f"{_as_toml(value)} is not a list of values in square brackets")
        return tuple(map(unit.read, value))

    return Unit(read, lambda values: [unit.write(value) for value in values])


SIZE = Unit(_quantity(units.parse_size), units.spell_size)
RATE = Unit(_quantity(units.parse_rate), _spell_rate)
DURATION = Unit(_quantity(units.parse_duration), _spell_duration)
OFFSET = Unit(_quantity(units.parse_duration, allows_zero=True), _spell_duration)
SHARE = Unit(_quantity(units.parse_share, allows_zero=True), lambda value: f"{_decimal(value * 100)}%")
NUMBER = Unit(_read_number)
TEXT = _typed(str, "text in quotes")
FLAG = _typed(bool, "true or false")
DATE = _typed(datetime.date, "a date such as 2027-03-31, without quotes")


def read_file(path: Path) -> Table:
    """Bytes that are not UTF-8 are accepted in comments only, because a key or a value would be misread."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise IostallError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _LARGEST_FILE_BYTES:
        raise IostallError(f"{path} is larger than {units.spell_size(_LARGEST_FILE_BYTES)}, so it holds no settings")
    text = decode(data)
    if found := _REPLACEMENT_OUTSIDE_COMMENT.search(text):
        line_number = text.count("\n", 0, found.end()) + 1
        raise IostallError(f"{path} has text in another encoding on line {line_number}; save the file as UTF-8")
    table = parse(text, path)
    if REPLACEMENT in text and REPLACEMENT in repr(table):  # after a # inside quotes, which begins no comment
        raise IostallError(f"{path} has a value in another encoding; save the file as UTF-8")
    return table


def parse(text: str, source: object) -> Table:
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " "))
    except (ValueError, RecursionError) as error:
        raise IostallError(
            f'{source} is not valid TOML: {error}. A value with a unit needs quotes, as in "5%"'
        ) from None


def apply(base: T, table: Table, source: object, *, lenient: bool = False, _prefix: str = "") -> T:
    """``base`` with the table's values. With ``lenient``, keys that a later release added are ignored."""
    fields = _fields(base)
    changes: dict[str, Any] = {}
    for key, value in table.items():
        if key not in fields:
            if lenient:
                continue
            raise IostallError(f"{source}: unknown key {_prefix}{key}; {_suggest(key, base)}")
        name = fields[key].name
        unit = fields[key].metadata.get("unit")
        if unit:
            try:
                changes[name] = unit.read(value)
            except IostallError as error:
                raise IostallError(f"{source}: {_prefix}{key}: {error}") from None
        elif isinstance(value, dict):
            changes[name] = apply(getattr(base, name), value, source, lenient=lenient, _prefix=f"{_prefix}{key}.")
        else:
            raise IostallError(f"{source}: {_prefix}{key} must be a table, which starts with the line [{key}]")
    try:
        return dataclasses.replace(base, **changes)  # type: ignore[type-var]
    except IostallError as error:  # values that contradict each other
        raise IostallError(f"{source}: {error}") from None


def as_table(settings: Any) -> Table:
    """The settings as a table that ``apply`` can read back."""
    table = {}
    for key, field in _fields(settings).items():
        value = getattr(settings, field.name)
        if value is not None:
            table[key] = field.metadata["unit"].write(value) if field.metadata else as_table(value)
    return table


def as_text(settings: Any) -> str:
    """TOML, with every setting's comment."""
    table = as_table(settings)
    lines = []
    for key, field in _fields(settings).items():
        value = getattr(settings, field.name)
        if not field.metadata:
            lines += ["", *_comment(type(value).__doc__ or ""), f"[{key}]", as_text(value).rstrip("\n")]
        elif value is not None:
            lines += [*_comment(field.metadata["comment"]), f"{key} = {_as_toml(table[key])}"]
        elif field.metadata["example"] is not None:
            lines += [*_comment(field.metadata["comment"]), f"# {key} = {_as_toml(field.metadata['example'])}"]
    return "\n".join(lines).lstrip("\n") + "\n"


def _fields(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.metadata.get("key") or field.name: field for field in dataclasses.fields(settings)}


def _suggest(key: str, settings: Any) -> str:
    fields = _fields(settings)
    for table, field in fields.items():
        if not field.metadata and key in _fields(getattr(settings, field.name)):
            return f"it belongs under [{table}]"
    close = difflib.get_close_matches(key, fields, 1)
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(fields)}"


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(" ".join(text.split()), 110)]


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return json.dumps(units.printable(value) if isinstance(value, str) else value, ensure_ascii=False)
