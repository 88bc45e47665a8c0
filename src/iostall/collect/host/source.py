"""The interface of a source of host counters."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

Values = tuple[int | None, ...]  # one for each column; None where the device has no such counter

# By the end of a column's name: the base unit, and the factor to it.
_UNITS = {
    "ms": ("seconds", 1e-3),
    "us": ("seconds", 1e-6),
    "ns": ("seconds", 1e-9),
    "ticks": ("seconds", 0.01),
    "sectors": ("bytes", 512),
    "kib": ("bytes", 1 << 10),
    "mib": ("bytes", 1 << 20),
    "percent": ("fraction", 0.01),
    "mhz": ("hertz", 1e6),
    "milliwatts": ("watts", 1e-3),
}


class AbsentError(Exception):
    """This host has no such hardware or file system, so nothing is being missed."""


class UnavailableError(Exception):
    """The hardware or file system exists, but a program or a setting that is needed to read it is missing."""


class Source(Protocol):
    """One table of counters. Every source is constructed on every host, so look for the hardware in ``read``."""

    table: str
    columns: tuple[str, ...]  # stored as unsigned 64-bit integers, so a fraction needs a smaller unit
    gauges: tuple[str, ...] = ()  # the columns that can fall; the others are counters, which only rise
    period_seconds: float = 0.0  # if above 0, the source is read at most this often, and callers do not wait for it
    asks_firmware: bool = False  # if so, the reader pauses after each reading, even without a period
    is_sparse: bool = False  # if so, the source lists many unused devices, and those with all zeros are left out

    def read(self) -> Mapping[Any, Values]:
        """Raw counters, under a key for each device, mount or other entity.

        Raises AbsentError, UnavailableError, PermissionError if it needs root, other OSErrors or FormatError.
        """

    def describe(self, key: Any) -> dict[str, object]:
        """The facts about one entity that rarely change, including its ``name``."""


class Measure(NamedTuple):
    name: str  # the column's, with a base unit: read_ms becomes read_seconds
    value: float
    is_gauge: bool


def measures(source: Source, about: Mapping[str, object], values: Values) -> Iterator[Measure]:
    """One entity's known values in base units. An entity of ``nics`` is a single counter, which names its measure."""
    columns = (str(about["counter"]),) if "counter" in about else source.columns
    for column, value in zip(columns, values, strict=False):
        if value is not None:
            stem, _, suffix = column.rpartition("_")
            unit, factor = _UNITS.get(suffix, ("", 1))
            yield Measure(f"{stem}_{unit}" if unit else column, value * factor, column in source.gauges)


def known_sum(values: Iterable[int | None]) -> int | None:
    """The sum of the values that are not None, or None if all are."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None
