"""Any number of values over time, reduced to a fixed number of bins without losing an extreme."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from iostall.analysis.arrays import Floats, Intervals


@dataclass(frozen=True)
class Grid:
    start_seconds: float
    end_seconds: float
    count: int

    @cached_property
    def bins(self) -> Intervals:
        edges = np.linspace(self.start_seconds, self.end_seconds, self.count + 1)
        return Intervals(edges[:-1], edges[1:])


@dataclass(frozen=True)
class Peak:
    value: float
    seconds: float  # when


@dataclass(frozen=True, eq=False)
class Envelope:
    """The least and the greatest value that touched each bin. NaN is a gap."""

    grid: Grid
    low: Floats
    high: Floats

    @classmethod
    def of(cls, grid: Grid, intervals: Intervals, values: Floats) -> "Envelope":
        """The intervals must be in the order of their ends."""
        starts = np.minimum.accumulate(intervals.start[::-1])[::-1]
        first = np.searchsorted(intervals.end, grid.bins.start, side="right")
        beyond = np.searchsorted(starts, grid.bins.end, side="left")
        bounds = np.column_stack([first, beyond]).ravel()
        padded = np.append(values, np.nan)
        low = np.where(first < beyond, np.fmin.reduceat(padded, bounds)[::2], np.nan)
        high = np.where(first < beyond, np.fmax.reduceat(padded, bounds)[::2], np.nan)
        return cls(grid, low, high)

    def merged(self, other: "Envelope | None") -> "Envelope":
        return Envelope(self.grid, np.fmin(self.low, other.low), np.fmax(self.high, other.high)) if other else self

    @cached_property
    def is_empty(self) -> bool:
        return bool(np.isnan(self.high).all())

    @cached_property
    def is_zero(self) -> bool:
        return not (np.nan_to_num(self.low).any() or np.nan_to_num(self.high).any())

    @cached_property
    def peak(self) -> Peak:
        """The highest value and its time. The envelope must not be empty."""
        index = int(np.nanargmax(self.high))
        bins = self.grid.bins
        return Peak(float(self.high[index]), float(bins.start[index] + bins.end[index]) / 2)
