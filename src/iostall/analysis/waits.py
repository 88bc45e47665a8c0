"""Splits each loader wait by what the fetches that it waited for were doing."""

import numpy as np

from iostall.analysis.arrays import Floats, Intervals, Mask, running_total, share, summed
from iostall.analysis.reasons import Losses, Reason, Why, reason_for
from iostall.analysis.timeline import Timeline
from iostall.recording.schema import Flag, Kind

_LONGEST_HANDOVER_SECONDS = 0.25


def split_waits(timeline: Timeline) -> Losses:
    """The cost of each of ``timeline.waits``, by reason."""
    waits, fetches = timeline.waits, timeline.fetches
    parts = Losses()
    first, last = np.searchsorted(fetches.end, waits.start), np.searchsorted(fetches.end, waits.end, "right")
    fetched = last > first
    has_workers, restarts = _loader_settings(timeline)
    starting = waits.rows["kind"] == Kind.LOADER_START
    fresh = restarts & waits.flagged(Flag.FIRST)
    rest, startup = waits.seconds, np.zeros(len(waits))

    if fetched.any():
        first = np.minimum(first, len(fetches) - 1)
        lead = np.where(fresh & fetched, np.clip(fetches.start[first] - waits.start, 0, None), 0)
        covered = np.where(fetched & ~(starting & restarts), fetches.end[last - 1] - waits.start - lead, 0)
        rest, startup = np.maximum(waits.seconds - covered - lead, 0), lead
        parts = _by_fetches(timeline, first, np.where(fetched, last, first), covered)
        # A new worker's first fetch also pays for whatever the dataset sets up lazily.
        work = summed((seconds for reason, seconds in parts.items() if reason.mount is None), len(waits))
        slowness = np.where(fresh, share(np.maximum(work - np.median(fetches.seconds), 0), work), 0) if fresh.any() else 0
        parts = Losses({r: seconds * (1 if r.mount else 1 - slowness) for r, seconds in parts.items()})
        startup = startup + work * slowness

    at_edge = fresh | (restarts & (starting | waits.flagged(Flag.EXHAUSTED)))
    at_edge &= fetched | ~waits.flagged(Flag.FAILED)
    parts.add(Reason(Why.STARTUP), startup + np.where(at_edge, rest, 0))
    rest = np.where(at_edge, 0, rest)

    # What is left of a wait for workers is the handing over of the batch: pickling, shared memory, pinning.
    handover = fetched | (has_workers & (waits.seconds < _LONGEST_HANDOVER_SECONDS) & (len(fetches) > 0))
    gc = np.minimum(waits.gc, rest)
    scale = share(rest - gc, waits.seconds - np.minimum(waits.gc, waits.cpu))
    run_queue = waits.run_queue * scale
    blocked = np.where(handover, 0, waits.blocked * scale)
    parts.add(Reason(Why.GC), gc)
    parts.add(Reason(Why.LOADER_RUN_QUEUE), run_queue)
    parts.add(Reason(Why.LOADER_CPU), np.maximum(rest - gc - run_queue - blocked, 0))
    # A wait with workers sits on their pipe, which says nothing: only their fetches do.
    for chosen, activities in (
        (has_workers & (len(fetches) > 0), (Kind.FETCH,)),
        (~has_workers | (len(fetches) == 0), (Kind.WAIT, Kind.LOADER_START, Kind.FETCH)),
    ):
        for blocker, seconds in timeline.samples.apportion(activities, blocked * chosen, waits.intervals).items():
            parts.add(reason_for(blocker), seconds)
    if waits.cost is waits.seconds:
        return parts
    return Losses({reason: seconds * share(waits.cost, waits.seconds) for reason, seconds in parts.items()})


def _by_fetches(timeline: Timeline, first: np.ndarray, last: np.ndarray, covered: Floats) -> Losses:
    """Of the fetches that ended during a wait, the longest is the likeliest to have held it up."""
    fetches, parts = timeline.fetches, Losses()

    def during_wait(amounts: Floats) -> Floats:
        totals = running_total(amounts * fetches.seconds)
        difference: Floats = np.maximum(totals[last] - totals[first], 0)
        return difference

    weight = during_wait(fetches.seconds)
    scale, gc = share(covered, weight), np.minimum(fetches.gc, fetches.cpu)
    parts.add(Reason(Why.GC), during_wait(gc) * scale)
    parts.add(Reason(Why.LOADER_CPU), during_wait(fetches.cpu - gc) * scale)
    parts.add(Reason(Why.LOADER_RUN_QUEUE), during_wait(fetches.run_queue) * scale)
    # The whole fetch counts, not just its end: reading and then decoding would otherwise look like decoding.
    end = timeline.waits.start + covered
    length = np.maximum(covered, share(weight, during_wait(np.ones(len(fetches)))))
    blocked = during_wait(fetches.blocked) * scale
    for blocker, seconds in timeline.samples.apportion((Kind.FETCH,), blocked, Intervals(end - length, end)).items():
        parts.add(reason_for(blocker), seconds)
    return parts


def _loader_settings(timeline: Timeline) -> tuple[Mask, Mask]:
    """For each wait: whether its loader has workers, and whether they start again each epoch."""
    has_workers, persistent = np.zeros((2, 2**16), bool)
    for label, loader in timeline.loaders.items():
        has_workers[label % 2**16] = bool(loader.get("num_workers"))
        persistent[label % 2**16] = bool(loader.get("persistent_workers"))
    labels = timeline.waits.label
    return has_workers[labels], has_workers[labels] & ~persistent[labels]
