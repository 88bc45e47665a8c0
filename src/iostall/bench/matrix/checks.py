"""Checks one figure against one limit. A limit holds only if the figure's whole interval is on the right side of it."""

import numpy as np

from iostall.bench.matrix.measures import Resampled
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, PASS, Check


def interval(resampled: Resampled) -> tuple[float, float]:
    """The 90% interval of the resamples, widened to include the measured value."""
    low, high = np.quantile(resampled[1:] if len(resampled) > 1 else resampled, [0.05, 0.95]).tolist()
    return min(low, float(resampled[0])), max(high, float(resampled[0]))


def check(name: str, resampled: Resampled | None, limit: float, unit: str, *, is_floor: bool = False) -> Check:
    if resampled is None:
        return Check(name, INCONCLUSIVE, None, None, None, limit, is_floor, unit, "it could not be measured")
    low, high = interval(resampled)
    is_kept = low >= limit if is_floor else high <= limit
    is_broken = high < limit if is_floor else low > limit
    if is_kept:
        verdict = PASS
    elif is_broken:
        verdict = FAIL
    else:
        verdict = INCONCLUSIVE
    return Check(name, verdict, float(resampled[0]), low, high, limit, is_floor, unit)
