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


def throttle_charges(ledger: StepBreakdown, throttled: list[Symptom], others: list[RankLoss]) -> Iterator[RankLoss]:
    """A busy GPU often sits at its power limit, so only steps that computed for longer than the free ones count.

    That also finds the rank's own GPU, whose number inside the job need not be the driver's.
    """
    if not throttled:
        return
    steps, is_step = ledger.steps, ledger.timeline.is_step
    compute = ledger.seconds - ledger.collective - summed((charge.seconds for charge in others), len(steps))
    charges = []
    for symptom in throttled:
        seconds = symptom.intervals.seconds
        observed, bad = (Curve.spread(symptom.intervals, s).within(steps) for s in (seconds, seconds * symptom.bad))
        seen = is_step & (observed > steps.seconds / 2)
        held, free = seen & (share(bad, observed) > 0.5), seen & (bad < 0.01 * observed)
        if min(held.sum(), free.sum()) < _FEWEST_STEPS:
            continue
        slow, usual = float(np.median(compute[held])), float(np.median(compute[free]))
        if slow > max(_SLOWER * usual, np.quantile(compute[free], 0.75)):
            evidence = (
                f"rank {ledger.rank} computed for {format_duration(slow)} a step while a GPU of its host was "
                f"throttled, and for {format_duration(usual)} otherwise"
            )
            charges.append(RankLoss(Cause.THROTTLED, np.where(held, slow - usual, 0.0), [evidence], THROTTLED.remedy))
    if charges:
        yield max(charges, key=lambda charge: float(charge.seconds.sum()))
