"""Array types, and the few operations on time series that everything else is built from."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


def share(part: Floats, whole: Floats) -> Floats:
    """``part / whole``, and 0 where there is no whole."""
    result: Floats = np.divide(part, whole, out=np.zeros(np.broadcast(part, whole).shape), where=whole > 0)
    return result


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else 0.0


def running_total(amounts: Floats) -> Floats:
    """Starts at 0, so that ``total[j] - total[i]`` is the sum of ``amounts[i:j]``."""
    return np.concatenate([[0.0], np.cumsum(amounts)])


@dataclass(frozen=True)
class Intervals:
    start: Floats
    end: Floats

    def __len__(self) -> int:
        return len(self.start)

    @property
    def seconds(self) -> Floats:
        return self.end - self.start

    def where(self, chosen: Mask) -> "Intervals":
        return Intervals(self.start[chosen], self.end[chosen])

    def widened(self, seconds: float) -> "Intervals":
        return Intervals(self.start - seconds, self.end + seconds)


@dataclass(frozen=True)
class Curve:
    """An amount that accumulates evenly between the times at which it is known."""

    times: Floats
    totals: Floats

    @classmethod
    def covering(cls, start: Floats, end: Floats) -> "Curve":
        """Seconds in which at least one of some intervals, which may overlap, was running."""
        order = np.argsort(start)
        start = start[order]
        end = np.maximum.accumulate(end[order])
        start = np.maximum(start, np.concatenate([start[:1], end[:-1]]))
        totals = running_total(end - start)
        return cls(np.column_stack([start, end]).ravel(), np.column_stack([totals[:-1], totals[1:]]).ravel())

    @classmethod
    def spread(cls, intervals: Intervals, amounts: Floats) -> "Curve":
        """Spread each amount evenly over its interval. The intervals must be in order."""
        totals = running_total(amounts)
        times = np.maximum.accumulate(np.column_stack([intervals.start, intervals.end]).ravel())
        return cls(times, np.column_stack([totals[:-1], totals[1:]]).ravel())

    @classmethod
    def sum_of(cls, curves: Iterable["Curve"]) -> "Curve":
        curves = [curve for curve in curves if len(curve.times) and curve.totals[-1]]
        times = np.unique(np.concatenate([np.empty(0), *(curve.times for curve in curves)]))
        return cls(times, summed((np.interp(times, curve.times, curve.totals) for curve in curves), len(times)))

    def within(self, intervals: Intervals) -> Floats:
        """The amount that accumulates in each interval."""
        if not len(self.times):
            return np.zeros(len(intervals))
        return np.interp(intervals.end, self.times, self.totals) - np.interp(intervals.start, self.times, self.totals)

    def total(self, intervals: Intervals) -> float:
        return float(self.within(intervals).sum())


def summed(amounts: Iterable[Floats], length: int) -> Floats:
    total = np.zeros(length)
    for amount in amounts:
        total += amount
    return total
