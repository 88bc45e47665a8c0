"""The host's counters as curves, from which any interval's rate follows."""

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, running_total
from iostall.recording.reader import Part, Record, Rows

_WRAP = 2**32  # of diskstats' millisecond counters


class Entity:
    """One disk, interface, process or the like."""

    def __init__(self, about: Record, rows: Rows, times: Floats) -> None:
        self.about, self._rows, self._times = about, rows, times
        self.name: str = about["name"]
        self._curves: dict[str, Curve] = {}

    def curve(self, column: str) -> Curve:
        if column not in self._curves:
            self._curves[column] = Curve(self._times, running_total(self._increases(column)))
        return self._curves[column]

    def within(self, column: str, intervals: Intervals) -> Floats:
        """By how much a counter rose in each interval."""
        return self.curve(column).within(intervals)

    def total(self, column: str, intervals: Intervals) -> float:
        return float(self.within(column, intervals).sum())

    def peak(self, column: str) -> float:
        """A gauge's highest reading."""
        return float(self._column(column).max())

    def _column(self, column: str) -> np.ndarray[tuple[int, ...], np.dtype[np.uint64]]:
        present = column in (self._rows.dtype.names or ())
        return self._rows[column].astype(np.uint64) if present else np.zeros(len(self._rows), np.uint64)

    def _increases(self, column: str) -> Floats:
        values = self._column(column)
        if self.about["table"] == "processes":  # a sum dips between a worker's end and its being reaped
            values = np.maximum.accumulate(values)
        steps = np.diff(values).view(np.int64)  # in integers: real counters exceed 2**53
        if self.about["table"] == "disks" and column.endswith("_ms"):
            steps = np.where(steps < -_WRAP // 2, steps + _WRAP, steps)
        return np.maximum(steps, 0).astype(np.float64)  # a counter that fell was reset: that interval has no rate


class HostCounters:
    def __init__(self, part: Part, origin: float) -> None:
        self._part, self._origin = part, origin
        self._tables: dict[str, list[Entity]] = {}

    def entities(self, table: str) -> list[Entity]:
        if table not in self._tables:
            rows = self._part.rows(table, columns=(("time_ns", "i8"), ("entity", "u4")))
            rows = rows.take(np.argsort(rows["entity"], kind="stable"))
            times, ids = self._part.seconds_since(self._origin, rows["time_ns"]), rows["entity"].copy()
            self._tables[table] = []
            for about in self._part.records("entity"):
                if about["table"] == table:
                    first, last = np.searchsorted(ids, [about["id"], about["id"] + 1])
                    if last > first:
                        self._tables[table].append(Entity(about, rows[first:last], times[first:last]))
        return self._tables[table]

    def total(self, table: str, column: str, intervals: Intervals) -> float:
        return sum(entity.total(column, intervals) for entity in self.entities(table))
