"""Checkpoint pauses: the write, or the CPU time before it."""

from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Floats, ratio
from iostall.analysis.samples import WRITING
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.node import Node
from iostall.diagnose.rules.paths import CONGESTION_REMEDY, path_state, stalled_steps
from iostall.recording.schema import Kind
from iostall.units import format_duration, format_share, format_size, plural

_LONG_PAUSE_SECONDS = 3.0
_LOCAL_FIRST = (
    "Save to a node-local disk and flush in the background, as iostall.Checkpointer does (one not yet flushed dies "
    "with its node), or use dcp.async_save (holds a second copy in memory), or save less often."
)
_KEEP_UP = (
    "Checkpoints come faster than this storage takes them. Save less often (a failure then loses more work), or "
    "to a node-local disk, copying out only some (the others die with their node)."
)
_IN_BACKGROUND = (
    "Write in the background with dcp.async_save (holds a second copy in memory), or save less often (a "
    "failure then loses more work)."
)


def checkpoint_charges(ledger: StepBreakdown, node: Node) -> Iterator[RankLoss]:
    for reason, seconds in ledger.losses.items():
        if reason.why is WaitKind.SERIALIZE:
            on_cpu = format_share(
                ratio(seconds.sum(), ledger.lost(WaitKind.SERIALIZE, WaitKind.CHECKPOINT_WRITE).sum())
            )
            yield RankLoss(
                Cause.SERIALIZE,
                seconds,
                [_pauses(ledger), f"{on_cpu} of the pause was CPU time: pickling and copying"],
                (
                    "Faster storage will not shorten this part. Save plain tensors, not Python objects, save in the "
                    "background if the job does not yet (holds a second copy in memory), or save less often (a failure "
                    "then loses more work)."
                ),
            )
        elif reason.why is WaitKind.CHECKPOINT_WRITE and seconds.any():
            yield _write(ledger, node, reason.mount, seconds)


def _write(ledger: StepBreakdown, node: Node, mount: str | None, seconds: Floats) -> RankLoss:
    samples = ledger.timeline.samples
    if mount is None:
        peer = samples.main_peer(samples.activity == Kind.CHECKPOINT) or "a network service"
        return RankLoss(
            Cause.CHECKPOINT_WRITE, seconds, [_pauses(ledger), f"the loop waited on a socket to {peer}"], _LOCAL_FIRST
        )
    blocked = f"the loop waited for writes to {node.place(mount, WRITING)}"
    timeline = ledger.timeline
    if timeline.joining.total(ledger.steps.where(seconds > 0)) > seconds.sum() / 2 > timeline.checkpoints.seconds.sum():
        evidence = ["a save in the background was still writing when the loop needed it finished", blocked]
        return RankLoss(Cause.CHECKPOINT_WRITE, seconds, evidence, _KEEP_UP, mount)
    path = path_state(node, mount, stalled_steps(ledger.steps, seconds), writing=True)
    # The link's load is too uncertain in pauses as short as the counters' interval.
    if path.loss and path.full is False and seconds.max() > _LONG_PAUSE_SECONDS:
        return RankLoss(
            Cause.FABRIC_CONGESTION, seconds, [path.loss, *path.evidence, blocked], CONGESTION_REMEDY, mount
        )
    remedy = _LOCAL_FIRST if node.mounts[mount]["remote"] else _IN_BACKGROUND
    return RankLoss(Cause.CHECKPOINT_WRITE, seconds, [_pauses(ledger), blocked, *path.evidence], remedy, mount)


def _pauses(ledger: StepBreakdown) -> str:
    """The saves of one step are one pause, since a framework writes a checkpoint as several files."""
    timeline = ledger.timeline
    spans = timeline.checkpoints
    per_step = timeline.per_step(spans)
    if not (inside := per_step.inside).any():
        return "the loop wrote large files outside torch.save, DCP and safetensors"
    name = timeline.label_name(int(np.bincount(spans.label[inside], spans.seconds[inside]).argmax()))
    count = int(np.count_nonzero(per_step(np.ones(len(spans)))))
    seconds, size = spans.seconds[inside].sum() / count, spans.column("bytes")[inside].sum() / count
    each, written = " each on average" * (count > 1), f", for {format_size(size)}" * bool(size >= 1000)
    return f"{plural(count, 'pause')} in {name} took {format_duration(seconds)}{each}{written}"
