"""The host's counters as curves, from which any interval's rate follows."""

from functools import cached_property

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, running_total
from iostall.recording.reader import Part, Record, Rows

_WRAP = 2**32  # of diskstats' millisecond counters
_NEGATIVE = np.uint64(2**63)  # from here on, a kernel's sum has gone below zero


class Entity:
    """One disk, interface, process or the like."""

    def __init__(self, about: Record, rows: Rows, times: Floats) -> None:
        self.about = about
        self._rows = rows
        self.times = times
        self.name: str = about["name"]
        self._curves: dict[str, Curve] = {}

    def curve(self, column: str) -> Curve:
        if column not in self._curves:
            self._curves[column] = Curve(self.times, running_total(np.nan_to_num(self.rises(column))))
        return self._curves[column]

    def within(self, column: str, intervals: Intervals) -> Floats:
        """By how much a counter rose in each interval."""
        return self.curve(column).within(intervals)

    def total(self, column: str, intervals: Intervals) -> float:
        return float(self.within(column, intervals).sum())

    def peak(self, column: str) -> float:
        """A gauge's highest reading."""
        return float(self._column(column).max())

    @cached_property
    def intervals(self) -> Intervals:
        """From each reading to the next."""
        return Intervals(self.times[:-1], self.times[1:])

    def has(self, column: str) -> bool:
        """A column that this entity has no counter for is stored as zeros, and left out of its ``columns``."""
        return column in (self._rows.dtype.names or ()) and column in self.about.get("columns", (column,))

    def levels(self, column: str) -> Floats:
        """A gauge at each reading, or NaN if it has none."""
        return self._column(column).astype(np.float64) if self.has(column) else np.full(len(self.times), np.nan)

    def rises(self, column: str) -> Floats:
        """By how much a counter rose in each of ``intervals``. NaN where it was reset, or if it has none."""
        if not self.has(column):
            return np.full(len(self.times) - 1, np.nan)
        values = self._column(column)
        if self.about["table"] == "processes":  # a sum dips between a worker's end and its being reaped
            values = np.maximum.accumulate(values)
        steps = np.diff(values).view(np.int64)  # in integers: real counters exceed 2**53
        if self.about["table"] == "disks" and column.endswith("_ms"):
            # A millisecond counter has wrapped, and was not reset, if the request counters kept rising.
            request_rises = [np.diff(self._column(name)).view(np.int64) for name in ("reads", "writes")]
            is_counting = (request_rises[0] >= 0) & (request_rises[1] >= 0)
            steps = np.where((steps < -_WRAP // 2) & is_counting, steps + _WRAP, steps)
        is_unknown = (steps < 0) | (values[1:] >= _NEGATIVE) | (values[:-1] >= _NEGATIVE)
        # A driver that reads 0 while its link is down comes back with its old count, which is no rise.
        counted = np.maximum.accumulate(np.where(values > 0, np.arange(len(values)), 0))
        before = values[counted[:-1]]
        is_unknown |= (values[:-1] == 0) & (before > 0) & (values[1:] >= before)
        return np.where(is_unknown, np.nan, steps)

    def _column(self, column: str) -> np.ndarray[tuple[int, ...], np.dtype[np.uint64]]:
        present = column in (self._rows.dtype.names or ())
        return self._rows[column].astype(np.uint64) if present else np.zeros(len(self._rows), np.uint64)


class HostCounters:
    def __init__(self, part: Part, origin: float) -> None:
        self._part = part
        self._origin = origin
        self._tables: dict[str, list[Entity]] = {}

    def entities(self, table: str) -> list[Entity]:
        if table not in self._tables:
            rows = self._part.rows(table, columns=(("time_ns", "i8"), ("entity", "u4")))
            rows = rows.take(np.argsort(rows["entity"], kind="stable"))
            times = self._part.seconds_since(self._origin, rows["time_ns"])
            ids = rows["entity"].copy()
            self._tables[table] = []
            for about in self._part.records("entity"):
                if about["table"] == table:
                    first, last = np.searchsorted(ids, [about["id"], about["id"] + 1])
                    if last > first:
                        self._tables[table].append(Entity(about, rows[first:last], times[first:last]))
        return self._tables[table]

    def total(self, table: str, column: str, intervals: Intervals) -> float:
        return sum(entity.total(column, intervals) for entity in self.entities(table))
