"""The signals and marks of a part that `iostall import` wrote."""

import numpy as np

from iostall.analysis.arrays import Intervals
from iostall.recording import schema
from iostall.recording.reader import Part
from iostall.signals.signal import Mark, Signal


def imported_signals(part: Part, origin: float) -> list[Signal]:
    """The series that have timestamps. A single snapshot of counters has none."""
    rows = part.rows("levels", columns=schema.LEVELS)
    rows = rows[np.isfinite(rows["value"])]
    rows = rows[np.argsort(rows["series"], kind="stable")]
    starts = part.seconds_since(origin, rows["time_ns"])
    ends = part.seconds_since(origin, rows["time_ns"] + rows["duration_ns"])
    values = np.ascontiguousarray(rows["value"])
    described = part.by_id("series")
    numbers, firsts, counts = np.unique(rows["series"], return_index=True, return_counts=True)
    signals = []
    for number, first, count in zip(numbers.tolist(), firsts.tolist(), counts.tolist(), strict=True):
        if series := described.get(number):
            own = slice(first, first + count)
            intervals = Intervals(starts[own], ends[own])
            signals.append(
                Signal(series["name"], series["host"], series["labels"], intervals, values[own], part.imported_from)
            )
    return signals


def imported_marks(part: Part, origin: float) -> list[Mark]:
    return [
        Mark(
            record["kind"],
            record["name"],
            record["host"],
            part.seconds_since(origin, record["time_ns"]),
            part.seconds_since(origin, record["time_ns"] + record["duration_ns"]),
            record["details"],
        )
        for record in part.records("event")
    ]
