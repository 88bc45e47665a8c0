"""Steps and loader waits from imported traces of PyTorch's profiler, for a job that was not traced."""

from collections import defaultdict

import numpy as np

from iostall.analysis.arrays import Curve, Intervals, ratio
from iostall.diagnose.causes import Cause
from iostall.diagnose.cohort import JobLoss, Series
from iostall.signals.signal import Mark
from iostall.units import format_share, plural

LIMITS = (
    "the waits are the profiler's, on the host: it shows neither what the loader waited for nor whether queued "
    "kernels hid the wait"
)
_REMEDY = "Run the job under `iostall run`, or use `iostall watch --pid`, to tell storage from decoding."


def profiled_series(marks: list[Mark], start: float, end: float) -> tuple[Series, Curve] | None:
    """The steps of the process that waited most, and the times of its waits."""
    by_process: dict[tuple[str, str | None], list[Mark]] = defaultdict(list)
    for mark in marks:
        if mark.kind == "span" and start <= mark.end_seconds <= end:
            by_process[mark.host, mark.details.get("rank")].append(mark)
    found = filter(None, (_series(host, spans) for (host, _), spans in by_process.items()))
    return max(found, key=lambda pair: ratio(pair[0].lost.sum(), pair[0].seconds.sum()), default=None)


def _series(host: str, spans: list[Mark]) -> tuple[Series, Curve] | None:
    steps = _intervals(spans, "ProfilerStep")
    waits = _intervals(spans, "DataLoader")
    if not len(steps):
        steps = Intervals(waits.start[:-1], waits.start[1:])
    if not len(waits) or len(steps) < 2:
        return None
    waiting = Curve.covering(waits.start, waits.end)
    wait = waiting.within(steps)
    zeros = np.zeros(len(steps))
    evidence = (
        f"in the profiler's {plural(len(steps), 'step')} the loop waited for its DataLoader for "
        f"{format_share(ratio(wait.sum(), steps.seconds.sum()))} of the time"
    )
    job_loss = JobLoss(Cause.UNKNOWN, None, wait, [evidence], _REMEDY, hosts=[host] if host else [])
    series = Series(
        steps=steps,
        seconds=steps.seconds,
        is_step=np.ones(len(steps), bool),
        wait=wait,
        items=zeros,
        lost=wait,
        collective=zeros,
        handover=zeros,
        job_losses=[job_loss],
    )
    return series, waiting


def _intervals(spans: list[Mark], prefix: str) -> Intervals:
    times = sorted((mark.start_seconds, mark.end_seconds) for mark in spans if mark.name.startswith(prefix))
    return Intervals(*np.array(times).reshape(-1, 2).T)
