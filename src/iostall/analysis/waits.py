"""Splits each loader wait by what the fetches that it waited for were doing."""

from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Floats, Indices, Intervals, Mask, running_total, share, summed
from iostall.analysis.timeline import Timeline
from iostall.analysis.wait_kinds import Losses, Reason, WaitKind, reason_for
from iostall.recording.schema import Flag, Kind, State

_ISSUE_SECONDS = 30e-6  # at most, to submit one read, sleep and wake again
_LONGEST_HANDOVER_SECONDS = 0.25
_USUAL_HANDOVER_SECONDS = 0.003  # each tensor's shared memory is passed over a socket, whatever the loader's settings


@dataclass(frozen=True)
class _Match:
    """For each wait: the fetches that ended during it, and how much of it they account for."""

    first: Indices
    last: Indices  # one beyond
    fetched: Mask  # whether the wait was for those fetches
    fresh: Mask  # whether one of those fetches was a new worker's first
    startup: Floats  # seconds until that first fetch began
    covered: Floats  # seconds from then until the last one ended


def split_waits(timeline: Timeline) -> Losses:
    """The cost of each of ``timeline.waits``, by reason."""
    waits = timeline.waits
    parts = Losses()
    has_workers, restarts = _loader_settings(timeline)
    starting = restarts & (waits.rows["kind"] == Kind.LOADER_START)
    at_edge = starting | (restarts & waits.flagged(Flag.FIRST | Flag.EXHAUSTED) & ~waits.flagged(Flag.FAILED))
    if len(timeline.fetches):
        rest, unexplained = _split_by_fetches(timeline, parts, has_workers, restarts, starting, at_edge)
    else:
        parts.add(Reason(WaitKind.STARTUP), waits.seconds * at_edge)
        rest = waits.seconds * ~at_edge
        unexplained = ~at_edge
        has_workers = np.zeros(len(waits), bool)

    gc = np.minimum(waits.gc, rest)
    scale = share(rest - gc, waits.seconds - np.minimum(waits.gc, waits.cpu))
    run_queue = waits.run_queue * scale
    blocked = waits.blocked * scale * unexplained
    parts.add(Reason(WaitKind.GC), gc)
    parts.add(Reason(WaitKind.LOADER_RUN_QUEUE), run_queue)
    parts.add(Reason(WaitKind.LOADER_CPU), np.maximum(rest - gc - run_queue - blocked, 0))
    # A wait with workers sits on their pipe, which says nothing: only their fetches do.
    for chosen, activities in (
        (has_workers, (Kind.FETCH,)),
        (~has_workers, (Kind.WAIT, Kind.LOADER_START, Kind.FETCH)),
    ):
        for blocker, seconds in timeline.samples.apportion(activities, blocked * chosen, waits.intervals).items():
            parts.add(reason_for(blocker), seconds)
    if waits.cost is waits.seconds:
        return parts
    return Losses({reason: seconds * share(waits.cost, waits.seconds) for reason, seconds in parts.items()})


def _split_by_fetches(
    timeline: Timeline, parts: Losses, has_workers: Mask, restarts: Mask, starting: Mask, at_edge: Mask
) -> tuple[Floats, Mask]:
    """Adds to ``parts``. Returns what is left of each wait, and for which of them no fetch accounts."""
    waits = timeline.waits
    match = _match_fetches(timeline, has_workers, restarts, starting)
    rest = np.maximum(waits.seconds - match.covered - match.startup, 0)
    stopping = at_edge & ~match.fresh
    startup = match.startup + rest * stopping
    rest = rest * ~stopping
    rest, held_up, handover = _take_handover(timeline, parts, match, has_workers, rest)

    last = np.where(match.fetched, match.last, match.first) + (held_up > 0)
    by_fetches = _by_fetches(timeline, match.first, last, match.covered + held_up)
    # A new worker's first fetch also pays for whatever the dataset sets up lazily.
    off_storage = summed((seconds for reason, seconds in by_fetches.items() if reason.mount is None), len(waits))
    setting_up = np.maximum(off_storage - np.median(timeline.fetches.seconds), 0) * match.fresh
    for reason, seconds in by_fetches.items():
        parts.add(reason, seconds if reason.mount else seconds * (1 - share(setting_up, off_storage)))
    parts.add(Reason(WaitKind.STARTUP), startup + setting_up)
    return rest, ~(match.fetched | handover)


def _match_fetches(timeline: Timeline, has_workers: Mask, restarts: Mask, starting: Mask) -> _Match:
    waits = timeline.waits
    fetches = timeline.fetches
    first = np.searchsorted(fetches.end, waits.start)
    last = np.searchsorted(fetches.end, waits.end, "right")
    fetched = (last > first) & ~starting

    # Workers come up one by one, and the time until a new one's first fetch is its start.
    first_fetch = timeline.first_fetches[np.maximum(np.searchsorted(timeline.first_fetches, last) - 1, 0)]
    fresh = restarts & fetched & (first <= first_fetch) & (first_fetch < last)
    startup = np.where(fresh, np.maximum(fetches.start[first_fetch] - waits.start, 0), 0)

    # Taking a ready batch sends a worker its next task. If that is done before the wait ends, nobody waited for it.
    prompted = fetches.start[np.minimum(first, len(fetches) - 1)] > waits.start + waits.seconds / 4
    fetched &= ~(has_workers & prompted & ~fresh & ~waits.flagged(Flag.FIRST))

    covered = np.where(fetched, fetches.end[last - 1] - waits.start - startup, 0)
    covered = np.where(has_workers, np.minimum(covered, waits.blocked), covered)
    return _Match(first, last, fetched, fresh, startup, covered)


def _take_handover(
    timeline: Timeline, parts: Losses, match: _Match, has_workers: Mask, rest: Floats
) -> tuple[Floats, Floats, Mask]:
    """The rest of a wait for workers is the handing over of the batch: pickling, shared memory, pinning.

    Adds to ``parts``. Returns what is still left, what the next fetch held up, and which waits had a handover.
    """
    waits = timeline.waits
    fetches = timeline.fetches
    samples = timeline.samples
    following = np.minimum(match.last, len(fetches) - 1)
    under_way = (match.last < len(fetches)) & (fetches.start[following] < waits.end)
    handover = has_workers & (match.fetched | under_way | (waits.seconds < _LONGEST_HANDOVER_SECONDS))

    queued = np.minimum(rest, waits.run_queue) * handover  # the loop's own thread was ready to go on
    parts.add(Reason(WaitKind.COMPUTE_RUN_QUEUE), queued)
    rest = rest - queued
    usual = np.minimum(np.maximum(rest - waits.gc, 0), _USUAL_HANDOVER_SECONDS) * handover
    parts.add(Reason(WaitKind.HANDOVER), usual)

    # Beyond the work of both its ends, it waits for the GIL, which the worker's next fetch holds in a page
    # fault or in a library that does not release it.
    pinning = samples.curve(samples.helper & (samples.activity == Kind.WAIT) & (samples.state == State.RUNNING))
    work = 2 * waits.cpu + pinning.within(waits.intervals)
    held_up = np.maximum(rest - usual - work, 0) * (handover & under_way)
    return rest - usual - held_up, held_up, handover


def _by_fetches(timeline: Timeline, first: Indices, last: Indices, covered: Floats) -> Losses:
    """Of the fetches that ended during a wait, the longest is the likeliest to have held it up."""
    fetches = timeline.fetches
    parts = Losses()

    def during_wait(amounts: Floats) -> Floats:
        totals = running_total(amounts * fetches.seconds)
        difference: Floats = np.maximum(totals[last] - totals[first], 0)
        return difference

    weight = during_wait(fetches.seconds)
    scale = share(covered, weight)
    gc = np.minimum(fetches.gc, fetches.cpu)
    parts.add(Reason(WaitKind.GC), during_wait(gc) * scale)
    # The whole fetch counts, not just its end: reading and then decoding would otherwise look like decoding.
    end = timeline.waits.start + covered
    length = np.maximum(covered, share(weight, during_wait(np.ones(len(fetches)))))
    blocked = during_wait(fetches.blocked) * scale
    blockers = timeline.samples.apportion((Kind.FETCH,), blocked, Intervals(end - length, end))
    # A read that goes to the device also costs CPU time in the kernel, and that is no decoding.
    issuing = np.minimum(np.minimum(fetches.cpu - gc, fetches.blocked), fetches.column("count") * _ISSUE_SECONDS)
    markup = share(during_wait(issuing) * scale, blocked)
    cpu = during_wait(fetches.cpu - gc) * scale
    for blocker, seconds in blockers.items():
        if blocker.state == State.READ:
            extra = seconds * markup
            parts.add(reason_for(blocker), seconds + extra)
            cpu = np.maximum(cpu - extra, 0)
        else:
            parts.add(reason_for(blocker), seconds)
    parts.add(Reason(WaitKind.LOADER_CPU), cpu)
    parts.add(Reason(WaitKind.LOADER_RUN_QUEUE), during_wait(fetches.run_queue) * scale)
    return parts


def _loader_settings(timeline: Timeline) -> tuple[Mask, Mask]:
    """For each wait: whether its loader has workers, and whether they start again each epoch."""
    has_workers, persistent = np.zeros((2, 2**16), bool)
    for label, loader in timeline.loaders.items():
        has_workers[label % 2**16] = bool(loader.get("num_workers"))
        persistent[label % 2**16] = bool(loader.get("persistent_workers"))
    labels = timeline.waits.label
    return has_workers[labels], has_workers[labels] & ~persistent[labels]
