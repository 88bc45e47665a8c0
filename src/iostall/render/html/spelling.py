"""The templates' filters. What is not known is a dash, never a zero."""

import shlex
from collections.abc import Callable
from typing import Any

from iostall import units

_BY_UNIT: dict[str, Callable[[float], str]] = {
    "seconds": units.format_duration,
    "fraction": units.format_share,
    "bytes": units.format_size,
    "bytes_per_second": units.format_rate,
    "per_second": lambda value: f"{units.figure(value)}/s",
}


def in_unit(value: float, unit: str) -> str:
    return _BY_UNIT.get(unit, units.figure)(value)


def elapsed(seconds: float) -> str:
    """As on the time axis."""
    minutes, tenths = divmod(round(abs(seconds) * 10), 600)
    sign = "-" * (seconds < 0)
    if minutes < 60:
        return f"{sign}{minutes}:{tenths / 10:04.1f}"
    return f"{sign}{minutes // 60}:{minutes % 60:02}:{tenths // 10:02}"


def date(unix_seconds: float) -> str:
    return f"{units.format_moment(unix_seconds)[:19].replace('T', ' ')} UTC"


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _or_dash(spell: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: "\N{EN DASH}" if value is None else spell(value)


FILTERS: dict[str, Callable[..., Any]] = {
    "duration": _or_dash(units.format_duration),
    "share": _or_dash(units.format_share),
    "size": _or_dash(units.format_size),
    "rate": _or_dash(units.format_rate),
    "figure": _or_dash(units.figure),
    "times": _or_dash("{:.2f}".format),
    "text": _or_dash(str),
    "exact_size": units.spell_size,
    "plural": units.plural,
    "ranges": units.format_ranges,
    "command": shlex.join,
    "percent": lambda fraction: f"{fraction:.2%}",  # for styles
    "sentence": lambda text: text[:1].upper() + text[1:],
    "in_unit": in_unit,
    "elapsed": elapsed,
    "date": date,
    "some": some,
}
