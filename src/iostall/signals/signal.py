"""What every source becomes once it is read: signals and marks on one axis, in seconds after an origin."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, share


@dataclass(frozen=True, eq=False)
class Signal:
    """A level over each of some ordered, disjoint intervals. What no interval covers is a gap, never a zero."""

    name: str  # one of names.SIGNALS, or else a source's own name
    host: str
    labels: dict[str, str]
    intervals: Intervals
    values: Floats  # finite
    source: str  # a table's name, or an imported file's

    def over(self, intervals: Intervals) -> Floats:
        """The signal's mean in each of the given intervals, and NaN in those that it does not reach."""
        own = self.intervals
        if np.array_equal(own.start, intervals.start) and np.array_equal(own.end, intervals.end):
            return self.values
        covered = Curve.spread(own, own.seconds).within(intervals)
        means = share(Curve.spread(own, self.values * own.seconds).within(intervals), covered)
        return np.where(covered > 0.01 * intervals.seconds, means, np.nan)

    def total(self, intervals: Intervals) -> float:
        """The signal's integral over some intervals, such as the bytes of a rate. Gaps add nothing."""
        return Curve.spread(self.intervals, self.values * self.intervals.seconds).total(intervals)

    def between(self, start: float, end: float) -> "Signal":
        """The intervals that reach into a period."""
        kept = slice(np.searchsorted(self.intervals.end, start, "right"), np.searchsorted(self.intervals.start, end))
        intervals = Intervals(self.intervals.start[kept], self.intervals.end[kept])
        return replace(self, intervals=intervals, values=self.values[kept])


@dataclass(frozen=True)
class Mark:
    """Something that happened, such as a Slurm job or a run of fio."""

    kind: str  # job, benchmark or span
    name: str
    host: str
    start_seconds: float
    end_seconds: float
    details: dict[str, str] = field(default_factory=dict)


class Signals:
    """One host's signals, to be looked up by name and labels. Several files of one series count as one."""

    def __init__(self, signals: Iterable[Signal]) -> None:
        merged: dict[tuple[str, frozenset[tuple[str, str]]], Signal] = {}
        for signal in sorted(
            (signal for signal in signals if len(signal.values)), key=lambda signal: -len(signal.values)
        ):
            key = (signal.name, frozenset(signal.labels.items()))
            merged[key] = _filled(merged[key], signal) if key in merged else signal
        self._by_name: dict[str, list[Signal]] = defaultdict(list)
        for signal in merged.values():
            self._by_name[signal.name].append(signal)

    def __iter__(self) -> Iterator[Signal]:
        return chain.from_iterable(self._by_name.values())

    def named(self, *names: str, **labels: str | None) -> list[Signal]:
        """A label given as None must be absent."""
        return [
            signal
            for name in names
            for signal in self._by_name.get(name, ())
            if all(signal.labels.get(label) == value for label, value in labels.items())
        ]

    def between(self, start: float, end: float) -> "Signals":
        return Signals(signal.between(start, end) for signal in self)


def total_over(signals: Iterable[Signal], intervals: Intervals) -> Floats:
    """The sum of their levels in each interval, and NaN where none is known."""
    total = np.full(len(intervals), np.nan)
    for signal in signals:
        levels = signal.over(intervals)
        total = np.where(np.isnan(total), levels, total + np.nan_to_num(levels))
    return total


def _filled(signal: Signal, other: Signal) -> Signal:
    """``signal``, with its gaps filled from ``other``."""
    new = Curve.spread(signal.intervals, signal.intervals.seconds).within(other.intervals) < 1e-6
    start, end, values = np.hstack(
        [
            (signal.intervals.start, signal.intervals.end, signal.values),
            (other.intervals.start[new], other.intervals.end[new], other.values[new]),
        ]
    )
    order = np.argsort(start)
    return replace(signal, intervals=Intervals(start[order], end[order]), values=values[order])
