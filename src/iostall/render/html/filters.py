"""The templates' filters. An unknown value is shown as a dash, never as zero."""

import shlex
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from iostall import units
from iostall.diagnose.attempts import describe_other_attempt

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
    """A time in the form that the time axis uses."""
    minutes, tenths = divmod(round(abs(seconds) * 10), 600)
    sign = "-" if seconds < 0 else ""
    if minutes < 60:
        return f"{sign}{minutes}:{tenths / 10:04.1f}"
    return f"{sign}{minutes // 60}:{minutes % 60:02}:{tenths // 10:02}"


def date(unix_seconds: float) -> str:
    return f"{units.format_moment(unix_seconds)[:19].replace('T', ' ')} UTC"


def compact(count: int) -> str:
    """A count in about four characters."""
    if count < 10**4:
        return str(count)
    if count < 10**6:
        return f"{count / 1e3:.0f}k"
    return f"{count / 1e6:.1f}M"


def some(names: list[str], most: int = 4) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def prose(text: str) -> Markup:
    """Escapes the text, and sets what stands between backticks as code."""
    pieces = units.printable(text).split("`")
    if len(pieces) % 2 == 0:
        pieces = ["`".join(pieces)]
    return Markup().join(
        Markup("<code>%s</code>") % piece if index % 2 else piece for index, piece in enumerate(pieces)
    )


def _or_dash(formatter: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: "\N{EN DASH}" if value is None else formatter(value)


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
    "compact": compact,
    "some": some,
    "prose": prose,
    "other_attempt": describe_other_attempt,
}
