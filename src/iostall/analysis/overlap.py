"""Whether something happened when time was lost, and more so than chance would have it."""

import math
from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, Mask, ratio, share

_SIGNIFICANT_FRACTION = 0.3  # of the lost time
_STALLED = 0.25  # of the usual depth of a stall; an interval that lost less is calm
_LEAST_CALM = 0.1
_FEWEST_CALM_INTERVALS = 2
_DEVIATIONS = 2.5


@dataclass(frozen=True)
class Overlap:
    during: float  # the share of the lost time with the symptom, as far as it was observed
    otherwise: float | None  # the same of the calm time; None if there was too little of that
    observed: float  # the share of the lost time that was observed at all
    rises: bool  # the symptom came and went with the stalls

    @property
    def throughout(self) -> bool:
        """The symptom and the stalls both lasted the whole time. That is weaker evidence than rising together."""
        return self.otherwise is None and self.during >= _SIGNIFICANT_FRACTION


def overlap(intervals: Intervals, happened: Mask, lost: Curve, *, momentary: bool = False) -> Overlap:
    """Compare a symptom with the lost time, in the intervals at which the symptom was observed.

    A ``momentary`` event, such as an eviction, stands for the whole stall that it touches.
    """
    seconds = intervals.seconds
    amounts = lost.within(intervals)
    if amounts.sum() <= 0:
        return Overlap(0.0, ratio(seconds[happened].sum(), seconds.sum()), 0.0, False)
    depth = share(amounts, seconds)
    stalled = depth >= _STALLED * np.average(depth, weights=np.maximum(amounts, 0))
    calm = ~stalled
    observed = min(1.0, ratio(amounts.sum(), lost.totals[-1]))
    comparable = calm.sum() >= _FEWEST_CALM_INTERVALS and seconds[calm].sum() >= _LEAST_CALM * seconds.sum()
    if momentary and comparable:
        happened = happened | _touched(stalled, happened)
    during = ratio(amounts[happened].sum(), amounts.sum())
    if not comparable:
        return Overlap(during, None, observed, False)
    otherwise = ratio(seconds[happened & calm].sum(), seconds[calm].sum())
    rises = during >= max(_SIGNIFICANT_FRACTION, 2 * otherwise) and during - otherwise >= _scatter(
        stalled, happened, otherwise
    )
    return Overlap(during, otherwise, observed, rises)


def _scatter(stalled: Mask, happened: Mask, chance: float) -> float:
    """The noise around ``chance``. Counters go bad in runs, so a stall counts one trial for each run that fits it."""
    spell = ratio((happened & ~stalled).sum(), _run_numbers(happened & ~stalled).max())
    trials = max(1.0, ratio(stalled.sum(), spell))
    return _DEVIATIONS * math.sqrt(chance * (1 - chance) / trials)


def _touched(stalled: Mask, happened: Mask) -> Mask:
    near = np.convolve(happened, np.ones(3), "same") > 0
    runs = _run_numbers(stalled)
    return np.isin(runs, runs[stalled & near]) & stalled


def _run_numbers(chosen: Mask) -> Floats:
    """Counts up at the start of each run."""
    return np.cumsum(np.diff(chosen.astype(np.int8), prepend=0) == 1, dtype=np.float64)
