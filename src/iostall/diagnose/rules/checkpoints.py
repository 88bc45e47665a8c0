"""Checkpoint pauses: the write, or the CPU time before it."""

from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Floats, ratio
from iostall.analysis.files import place_of
from iostall.analysis.samples import WRITING
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose import remedies
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.node import Node
from iostall.diagnose.places import waits_for
from iostall.diagnose.rules.paths import CONGESTION_REMEDY, path_state, stalled_steps
from iostall.recording.schema import Kind
from iostall.units import format_duration, format_share, format_size, plural

_LONG_PAUSE_SECONDS = 3.0
_LIBRARY_SAVES = ("torch.save", "safetensors", "dcp.")  # the starts of the tracer's labels
_KEEP_UP = (
    "Checkpoints come faster than this storage takes them. Save less often (a failure then loses more work), or "
    "to a node-local disk, copying out only some (the others are lost with their node)."
)
_IN_BACKGROUND = (
    "Write in the background with dcp.async_save (holds a second copy in memory), or save less often (a "
    "failure then loses more work)."
)


def checkpoint_losses(breakdown: StepBreakdown, node: Node) -> Iterator[RankLoss]:
    for reason, seconds in breakdown.losses.items():
        if reason.kind is WaitKind.SERIALIZE:
            on_cpu = format_share(
                ratio(seconds.sum(), breakdown.lost(WaitKind.SERIALIZE, WaitKind.CHECKPOINT_WRITE).sum())
            )
            yield RankLoss(
                Cause.SERIALIZE,
                seconds,
                [_pauses(breakdown), f"{on_cpu} of the pause was CPU time: pickling and copying"],
                (
                    "Faster storage will not shorten this part. Save plain tensors, not Python objects, save in the "
                    "background if the job does not yet (holds a second copy in memory), or save less often (a failure "
                    "then loses more work)."
                ),
            )
        elif reason.kind is WaitKind.CHECKPOINT_WRITE and seconds.any():
            yield _write(breakdown, node, reason.mount, seconds)


def _write(breakdown: StepBreakdown, node: Node, mount: str | None, seconds: Floats) -> RankLoss:
    samples = breakdown.timeline.samples
    if mount is None:
        peer = samples.main_peer(samples.activity == Kind.CHECKPOINT) or "a network service"
        return RankLoss(
            Cause.CHECKPOINT_WRITE,
            seconds,
            [_pauses(breakdown), f"the loop waited on a socket to {peer}"],
            remedies.for_checkpoint(None, [], is_timed=False),
        )
    timeline = breakdown.timeline
    file = samples.files.main(waits_for(Cause.CHECKPOINT_WRITE, mount, timeline))
    place = f"{mount} ({node.mounts[mount]['fstype']})" if file else node.place(mount, WRITING)
    blocked = f"the loop waited for writes to {place}"
    waited_for_threads = timeline.joining.total(breakdown.steps.where(seconds > 0))
    if waited_for_threads > seconds.sum() / 2 > timeline.checkpoints.seconds.sum():
        evidence = ["a save in the background was still writing when the loop needed it finished", blocked]
        return RankLoss(Cause.CHECKPOINT_WRITE, seconds, evidence, _KEEP_UP, mount, place_of(file))
    path = path_state(node, mount, stalled_steps(breakdown.steps, seconds), writing=True)
    # The link's load is too uncertain in pauses as short as the counters' interval.
    if path.loss and path.full is False and seconds.max() > _LONG_PAUSE_SECONDS:
        return RankLoss(
            Cause.FABRIC_CONGESTION,
            seconds,
            [path.loss, *path.evidence, blocked],
            CONGESTION_REMEDY,
            mount,
            place_of(file),
        )
    remedy = _IN_BACKGROUND
    fix = None
    if node.mounts[mount]["remote"]:
        labels = (timeline.label_name(label) for label in set(timeline.checkpoints.label.tolist()))
        is_timed = any(label.startswith(_LIBRARY_SAVES) for label in labels)
        is_timed = is_timed and timeline.checkpoints.seconds.sum() > seconds.sum() / 2
        redirected = [record["path"] for record in timeline.part.records("checkpoints")]
        remedy = remedies.for_checkpoint(file, redirected, is_timed=is_timed)
        fix = remedies.checkpoint_fix(file, redirected, is_timed=is_timed)
    pauses = _pauses(breakdown)
    if 0 < timeline.checkpoints.seconds.sum() < seconds.sum() / 2:  # Lightning saves into memory, and then writes
        pauses += f"; writing outside that call took {format_duration(seconds.sum())} in all"
    evidence = [pauses, blocked, *path.evidence]
    return RankLoss(Cause.CHECKPOINT_WRITE, seconds, evidence, remedy, mount, place_of(file, fix))


def _pauses(breakdown: StepBreakdown) -> str:
    """The saves of one step are one pause, since a framework writes a checkpoint as several files."""
    timeline = breakdown.timeline
    spans = timeline.checkpoints
    per_step = timeline.per_step(spans)
    inside = per_step.inside
    if not inside.any():
        return "the loop wrote large files outside torch.save, DCP and safetensors"
    name = timeline.label_name(int(np.bincount(spans.label[inside], spans.seconds[inside]).argmax()))
    count = int(np.count_nonzero(per_step(np.ones(len(spans)))))
    seconds = spans.seconds[inside].sum() / count
    size = spans.column("bytes")[inside].sum() / count
    text = f"{plural(count, 'pause')} in {name} took {format_duration(seconds)}"
    if count > 1:
        text += " each on average"
    if size >= 1000:
        text += f", for {format_size(size)}"
    return text
