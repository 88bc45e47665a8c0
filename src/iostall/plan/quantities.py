"""Reads and formats the quantities of a plan: sizes, rates, durations, links and parameter counts."""

import re
from dataclasses import dataclass
from typing import Any

from iostall.errors import IostallError
from iostall.formats import settings
from iostall.formats.settings import Unit
from iostall.units import figure, format_duration, format_rate

DAY_SECONDS = 86400.0
_MOST_LINKS = 4096
_MAGNITUDES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


@dataclass(frozen=True)
class Links:
    """Parallel links of one speed."""

    count: int
    each_bytes_per_second: float

    @property
    def bytes_per_second(self) -> float:
        return self.count * self.each_bytes_per_second

    def __str__(self) -> str:
        bits = 8 * self.each_bytes_per_second
        return f"{self.count} x " + (f"{figure(bits / 1e9)} Gbit/s" if bits >= 1e9 else f"{figure(bits / 1e6)} Mbit/s")


def rate(bytes_per_second: float) -> str:
    """Never uses TB/s, so that a burst and the link that it meets are shown in the same unit."""
    return f"{figure(bytes_per_second / 1e9)} GB/s" if bytes_per_second >= 1e9 else format_rate(bytes_per_second)


def span(seconds: float) -> str:
    """Uses seconds up to five minutes, so that drain times can be compared at a glance."""
    if seconds >= 2 * DAY_SECONDS:
        return f"{figure(seconds / DAY_SECONDS)} days"
    return f"{figure(seconds)} s" if 1 <= seconds < 300 else format_duration(seconds)


def _with_required_unit(unit: Unit, examples: str, least: float, most: float) -> Unit:
    """Refuses a bare number: 15 is minutes to one reader and seconds to another, and a plan would not show it."""

    def read(value: Any) -> Any:
        amount = unit.read(value)
        if amount and not re.search(r"[^\d.\s]", str(value)):
            raise IostallError(f"{value} has no unit; add one, such as {examples}")
        if not least <= amount <= most:
            raise IostallError(f"{value} is too {'small' if amount < least else 'large'} to plan with")
        return amount

    return Unit(read, unit.write)


SIZE = _with_required_unit(settings.SIZE, "B, GB or TB", 1, 1e21)
RATE = _with_required_unit(settings.RATE, "B/s, GB/s or Gbit/s", 1, 1e18)
DURATION = _with_required_unit(settings.DURATION, "s, min or h", 1e-3, 1e11)
OFFSET = _with_required_unit(settings.OFFSET, "s, min or h", 0, 1e11)


def _read_links(value: Any) -> Links:
    match = re.fullmatch(r"\s*(?:(\d{1,9})\s*[x*\u00d7]\s*)?([-\d.][^x*\u00d7]*)", str(value), re.I | re.A)
    if not match:
        raise IostallError(f'{value!r} is not a number of links and their speed; write it like "2 x 100Gbit/s"')
    speed = re.sub(r"(?:GbE|GigE)$", "Gbit/s", match[2].strip())
    return Links(settings.count(1, _MOST_LINKS).read(int(match[1] or 1)), RATE.read(speed))


def _read_parameters(value: Any) -> float:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([KMBT]?)\s*", str(value), re.I | re.A)
    number = float(match[1]) * _MAGNITUDES.get(match[2].upper(), 1) if match else 0
    if not 1e4 <= number <= 1e16:  # a bare 70 probably means billions, so it is refused
        raise IostallError(f'{value!r} is not a count of parameters; write it like "70B", "350M" or 7e10')
    return number


LINKS = Unit(_read_links, str)
PARAMETERS = Unit(_read_parameters)
