"""When time was lost, as finely as the trace tells it, for comparison with the counters."""

from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, share
from iostall.analysis.timeline import Timeline
from iostall.diagnose.causes import Cause
from iostall.diagnose.routes import Route

Key = tuple[Cause, str | None]  # with its mount


@dataclass(frozen=True)
class Stall:
    """One cause on one mount: on one host, or for the whole job."""

    cause: Cause
    lost: Curve
    route: Route | None = None

    @property
    def seconds(self) -> float:
        return float(self.lost.totals[-1]) if len(self.lost.totals) else 0.0


def placed(timeline: Timeline, seconds: Floats) -> Curve:
    """Each step's loss, put where the loop waited for a batch or a save. A step can span many counter readings."""
    steps = timeline.steps
    held = Curve.sum_of((timeline.waits.coverage, timeline.checkpoints.coverage))
    edges = np.unique(np.concatenate([steps.start, steps.end, np.clip(held.times, steps.start[0], steps.end[-1])]))
    pieces = Intervals(edges[:-1], edges[1:])
    step = np.minimum(np.searchsorted(steps.end, pieces.start, "right"), len(steps) - 1)
    held_in_step = held.within(steps)
    waiting = np.minimum(seconds, held_in_step)
    amounts = held.within(pieces) * share(waiting, held_in_step)[step]
    amounts += pieces.seconds * share(seconds - waiting, steps.seconds)[step]
    return Curve.spread(pieces, np.where(pieces.start >= steps.start[step], amounts, 0.0))
