"""What a throttled GPU cost a rank."""

from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Curve, share, summed
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.symptoms.gpus import THROTTLED
from iostall.diagnose.symptoms.symptom import Symptom
from iostall.units import format_duration

_FEWEST_STEPS = 5
_SLOWER = 1.05


def throttle_losses(breakdown: StepBreakdown, throttled: list[Symptom], others: list[RankLoss]) -> Iterator[RankLoss]:
    """A busy GPU often sits at its power limit, so only steps that computed for longer than the free ones count.

    That also finds the rank's own GPU, whose number inside the job need not be the driver's.
    """
    if not throttled:
        return
    steps = breakdown.steps
    is_step = breakdown.timeline.is_step
    compute = breakdown.seconds - breakdown.collective - summed((loss.seconds for loss in others), len(steps))
    losses = []
    for symptom in throttled:
        seconds = symptom.intervals.seconds
        observed = Curve.spread(symptom.intervals, seconds).within(steps)
        bad = Curve.spread(symptom.intervals, np.where(symptom.bad, seconds, 0.0)).within(steps)
        seen = is_step & (observed > steps.seconds / 2)
        held = seen & (share(bad, observed) > 0.5)
        free = seen & (bad < 0.01 * observed)
        if min(held.sum(), free.sum()) < _FEWEST_STEPS:
            continue
        slow = float(np.median(compute[held]))
        usual = float(np.median(compute[free]))
        if slow > max(_SLOWER * usual, np.quantile(compute[free], 0.75)):
            evidence = (
                f"rank {breakdown.rank} computed for {format_duration(slow)} a step while a GPU of its host was "
                f"throttled, and for {format_duration(usual)} otherwise"
            )
            losses.append(RankLoss(Cause.THROTTLED, np.where(held, slow - usual, 0.0), [evidence], THROTTLED.remedy))
    if losses:
        yield max(losses, key=lambda loss: float(loss.seconds.sum()))
