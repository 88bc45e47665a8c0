"""Requests that hung. They are taken out of the step breakdown first, so that no other rule explains them."""

from itertools import pairwise

import numpy as np

from iostall.analysis.arrays import Curve, share, summed
from iostall.analysis.requests import HungRequest
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.timeline import Timeline
from iostall.diagnose.causes import Cause, RankLoss
from iostall.recording.schema import STORAGE_STATES
from iostall.units import format_duration

REMEDY = (
    "The storage or its path stopped answering: give its operator this host, path and time. Killing the job "
    "may not free the request, and loses the work since the last checkpoint; a local copy made with "
    "--stage and --stage-immutable could still be read."
)
_CLEAN_UP_SECONDS = 30  # how long a launcher may outlive a rank that it has killed
_RECURRING = 3
_LONG_SECONDS = 60


def came_back(request: HungRequest, timeline: Timeline) -> bool:
    """A request also ends when its process is killed, so there must be a sign of life after it."""
    part = timeline.part
    return request.ended and (
        any(end.get("exit_code") == 0 for end in part.records("end"))
        or bool(timeline.count and timeline.step_spans.end[-1] > request.end - 0.1)
        or part.extent[1] - timeline.origin > request.end + _CLEAN_UP_SECONDS
    )


def describe(operation: str, path: str, seconds: float, returned: bool) -> str:
    outcome = "before it came back" if returned else "and has not come back"
    return f"a {operation} request for {path} hung for {format_duration(seconds)} {outcome}"


def take_hangs(breakdown: StepBreakdown) -> list[RankLoss]:
    losses = []
    timeline = breakdown.timeline
    for mount in sorted({request.mount for request in timeline.hung}):
        requests = [
            request
            for request in timeline.hung
            if request.mount == mount
            and request.end > breakdown.steps.start[0]
            and request.start < breakdown.steps.end[-1]
        ]
        if not requests or _is_a_tail(requests, timeline):
            continue
        starts = np.array([request.start for request in requests])
        ends = np.array([request.end for request in requests])
        hung = Curve.covering(starts, ends)
        reasons = [reason for reason in breakdown.losses if reason.mount == mount]
        lost = summed((breakdown.losses[reason] for reason in reasons), len(breakdown.steps))
        taken = np.minimum(lost, hung.within(breakdown.steps))
        for reason in reasons:
            breakdown.losses[reason] = breakdown.losses[reason] * (1 - share(taken, lost))
        worst = max(requests, key=lambda request: (not came_back(request, timeline), request.end - request.start))
        evidence = describe(
            STORAGE_STATES[worst.state], worst.path, worst.end - worst.start, came_back(worst, timeline)
        )
        losses.append(RankLoss(Cause.HUNG, taken, [evidence], REMEDY, mount))
    return losses


def _is_a_tail(requests: list[HungRequest], timeline: Timeline) -> bool:
    """Stalls of some seconds that keep coming and always end are latency."""
    requests = sorted(requests, key=lambda request: request.start)
    episodes = 1 + sum(later.start > earlier.end for earlier, later in pairwise(requests))
    return episodes >= _RECURRING and all(
        came_back(request, timeline) and request.end - request.start < _LONG_SECONDS for request in requests
    )
