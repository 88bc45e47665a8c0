"""Causes that the job's own events decide, without the host's counters."""

from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import ratio
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose.causes import Cause, RankLoss
from iostall.recording.schema import Flag, Kind, State
from iostall.units import format_duration, format_rate, format_share, format_size, plural

_BLOCKED = {
    WaitKind.SLEEP: (
        "sleeping",
        "Remove the sleep, back-off or rate limit from the dataset, or hide it behind more workers, which cost memory.",
    ),
    WaitKind.LOCK: (
        "waiting for a lock",
        "Give each worker its own handle or client instead of a shared lock; each then holds its own memory.",
    ),
    WaitKind.CHILD: (
        "waiting for a pipe or a child process",
        "Do the work in the worker itself or keep the helper process running, or add workers, which cost memory.",
    ),
    WaitKind.SOCKET: (
        "waiting on a socket",
        "Fetch larger objects, more of them at once, over kept connections (costs memory), or copy the data to a "
        "node-local disk first (costs local space).",
    ),
}
_STATE_NAMES = {
    State.SLEEP: "sleeping",
    State.LOCK: "on a lock",
    State.SOCKET: "on a socket",
    State.PIPE: "on a pipe or a child process",
    State.STOPPED: "stopped",
}


def process_charges(ledger: StepBreakdown) -> Iterator[RankLoss]:
    present = {reason.why for reason in ledger.losses}
    for whys, rule in (
        (set(_BLOCKED), _blocked),
        ({WaitKind.STARTUP}, _startup),
        ({WaitKind.GC}, _gc),
        ({WaitKind.TRANSFER}, _transfer),
        ({WaitKind.PAUSE, WaitKind.UNSEEN}, _unexplained),
    ):
        if whys & present:
            yield rule(ledger)


def _blocked(ledger: StepBreakdown) -> RankLoss:
    seconds, samples = ledger.lost(*_BLOCKED), ledger.timeline.samples
    why = max(_BLOCKED, key=lambda why: ledger.lost(why).sum())
    what, remedy = _BLOCKED[why]
    if why is WaitKind.SOCKET:
        peer = samples.main_peer(np.isin(samples.activity, [Kind.FETCH, Kind.WAIT]))
        what += f"{f' to {peer}' if peer else ''}: an object store or another network service, not a mount"
    return RankLoss(
        Cause.LOADER_BLOCKED,
        seconds,
        [f"{format_share(ratio(ledger.lost(why).sum(), ledger.wait.sum()))} of the wait was the loader {what}"],
        remedy,
    )


def _startup(ledger: StepBreakdown) -> RankLoss:
    seconds, waits = ledger.lost(WaitKind.STARTUP), ledger.timeline.waits
    epochs = max(1, int((waits.flagged(Flag.FIRST) & ledger.timeline.per_step(waits).inside).sum()))
    evidence = (
        f"workers were started and stopped {plural(epochs, 'time')}, for {format_duration(seconds.sum() / epochs)} each"
    )
    return RankLoss(
        Cause.LOADER_STARTUP,
        seconds,
        [evidence],
        (
            "Pass persistent_workers=True and reuse the loader, for validation too. Workers then keep their "
            "memory, and do not see later changes to the dataset object."
        ),
    )


def _gc(ledger: StepBreakdown) -> RankLoss:
    seconds, pauses = ledger.lost(WaitKind.GC), ledger.timeline.anywhere(Kind.GC)
    durations = pauses.seconds[ledger.timeline.per_step(pauses).inside]
    evidence = (
        f"{plural(len(durations), 'collection')} took up to {format_duration(durations.max())}"
        if len(durations)
        else "many brief collections"
    )
    return RankLoss(
        Cause.GC,
        seconds,
        [evidence],
        (
            "Call gc.freeze() after set-up, and collect less often: raise gc.set_threshold, or call gc.collect() "
            "only rarely and in the same step on all ranks. Cyclic garbage then lives longer."
        ),
    )


def _transfer(ledger: StepBreakdown) -> RankLoss:
    copies, seconds = ledger.timeline.transfers, ledger.lost(WaitKind.TRANSFER)
    size = copies.column("bytes")
    pinned = ratio((size * copies.column("count")).sum(), size.sum())
    evidence = [
        f"copies of typically {format_size(float(np.median(size)))} held the GPU's stream for "
        f"{format_duration(seconds.max())} a step, at {format_rate(ratio(size.sum(), copies.seconds.sum()))}",
        f"{format_share(pinned)} of the bytes came from pinned memory",
    ]
    if pinned < 0.5:
        remedy = (
            "Pass pin_memory=True to the loader and non_blocking=True to .to(); pinned memory cannot be swapped "
            "or cached."
        )
    else:
        remedy = (
            "Copy the next batch on a side stream (holds one more batch on the GPU), send uint8, and bind the "
            "rank to its GPU's NUMA node."
        )
    return RankLoss(Cause.TRANSFER, seconds, evidence, remedy)


def _unexplained(ledger: StepBreakdown) -> RankLoss:
    pauses, unseen, samples = ledger.lost(WaitKind.PAUSE), ledger.lost(WaitKind.UNSEEN), ledger.timeline.samples
    if unseen.sum() > pauses.sum():
        evidence = (
            "the loader or a checkpoint was blocked, and the sampler did not see a mount, a socket or the CPU behind it"
        )
        remedy = "Mend what is listed as not seen, or look at the job with py-spy, which pauses it briefly."
    else:
        own = ledger.timeline.in_own_code
        paused = ledger.steps.where(pauses > 0)
        seconds = {state: samples.curve(own & (samples.state == state)).total(paused) for state in _STATE_NAMES}
        state = max(seconds, key=seconds.__getitem__)
        how = f", mostly {_STATE_NAMES[state]}" if seconds[state] > pauses.sum() / 3 else ""
        evidence = (
            f"in {plural(len(paused), 'step')} the loop stood still outside the loader, checkpoints and "
            f"collectives{how}"
        )
        remedy = (
            "Look at logging, metric uploads and callbacks in those steps; iostall.span(name) times a suspect "
            "at the cost of a code change."
        )
    return RankLoss(Cause.UNKNOWN, pauses + unseen, [evidence], remedy)
