"""Whether stalls recur at a steady interval."""

from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Floats, running_total

_FEWEST_STALLS = 3
_SHORTEST_STEPS = 3  # two workers that take turns make every other step slow, which says nothing
_STALL_SECONDS = 0.25  # enough for a stall, however long the steps are


@dataclass(frozen=True)
class Period:
    seconds: float
    steps: float
    stalls: int


def find_period(lost: Floats, step_seconds: Floats) -> Period | None:
    """From the seconds lost in each step. Neighbouring slow steps are one stall."""
    if not len(lost):
        return None
    threshold = max(
        3 * np.median(lost), min(np.median(step_seconds) / 2, _STALL_SECONDS), 0.2 * np.quantile(lost, 0.999)
    )
    onsets = np.flatnonzero(np.diff((lost > threshold).astype(np.int8), prepend=0) == 1)
    if len(onsets) < _FEWEST_STALLS:
        return None
    gaps = {"steps": np.diff(onsets), "seconds": np.diff(running_total(step_seconds)[onsets])}
    if np.median(gaps["steps"]) < _SHORTEST_STEPS:
        return None
    for values in gaps.values():
        if np.mean(np.abs(values / np.median(values) - 1) <= 0.15) >= 0.75:
            return Period(float(np.median(gaps["seconds"])), float(np.median(gaps["steps"])), len(onsets))
    return None
