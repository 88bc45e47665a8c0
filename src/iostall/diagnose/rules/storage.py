"""Which storage cause it is, for the time that a rank waited on a mount outside checkpoints, logs and caches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, Mask, median, ratio, share, summed
from iostall.analysis.files import Place, place_of
from iostall.analysis.requests import slow_requests
from iostall.analysis.samples import READING
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose import staging
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.node import Node, busiest
from iostall.diagnose.rules.paths import CONGESTION_REMEDY, path_state, stalled_steps
from iostall.diagnose.rules.workers import worker_advice
from iostall.diagnose.staging_advice import StagingAdvice
from iostall.formats.file_kinds import holds_many_samples
from iostall.recording.schema import State
from iostall.units import figure, format_duration, format_rate, format_share, format_size, plural

_MOUNT_WAITS = (WaitKind.READ, WaitKind.FAULT, WaitKind.METADATA)
TINY_BYTES = 16_000
LARGE_BYTES = 128_000
HUGE_BYTES = 1_000_000
_FROZEN_SECONDS = 0.25
_NEGLIGIBLE_FRACTION = 0.005  # of the rank's time; less is not worth reading the counters for
_MINOR = 0.3  # of a mount's loss; a smaller cause is taken for a side effect of the largest
_FEWEST_QUIET_STEPS = 5
_NOTICEABLE_BYTES_PER_SECOND = 1e6

_FASTER_DISK = "put the data on a faster disk or in memory (costs that space)"


def bandwidth_or_latency(*, link_is_full: bool, request_bytes: float = 0) -> Cause:
    """Whether a wait for data was a wait for its bytes, or for the storage's answer to each request."""
    if link_is_full or request_bytes >= LARGE_BYTES:
        return Cause.BANDWIDTH
    return Cause.LATENCY


def storage_losses(breakdown: StepBreakdown, node: Node, use: staging.CacheUse | None) -> Iterator[RankLoss]:
    for mount in sorted({reason.mount for reason in breakdown.losses if reason.kind in _MOUNT_WAITS and reason.mount}):
        lost = breakdown.lost(*_MOUNT_WAITS, mount=mount)
        if lost.sum() < _NEGLIGIBLE_FRACTION * breakdown.seconds.sum():
            evidence = [f"the job waited briefly for {mount}"]
            yield RankLoss(Cause.LATENCY, lost, evidence, "These waits cost too little to be worth a change.", mount)
        else:
            yield from _merge_minor(_Mount(breakdown, node, mount, lost, use).losses())


def _merge_minor(losses: list[RankLoss]) -> list[RankLoss]:
    """Add the minor causes of one mount to its largest cause."""
    losses = sorted(losses, key=lambda loss: -loss.seconds.sum())
    total = sum(loss.seconds.sum() for loss in losses)
    top = losses[0]
    major = []
    seconds = top.seconds
    for loss in losses[1:]:
        if loss.seconds.sum() >= _MINOR * total and loss.cause != top.cause:
            major.append(loss)
        else:
            seconds = seconds + loss.seconds
    return [replace(top, seconds=seconds), *major]


class _Mount:
    def __init__(
        self, breakdown: StepBreakdown, node: Node, mount: str, lost: Floats, use: staging.CacheUse | None
    ) -> None:
        self._breakdown = breakdown
        self._node = node
        self._mount = mount
        self._lost = lost
        self._steps = breakdown.steps
        timeline = breakdown.timeline
        self._stalled = stalled_steps(breakdown.steps, lost)
        self._path = path_state(node, mount, self._stalled, writing=False)
        self._remote: bool = node.mounts[mount]["remote"]
        self._workers = timeline.main_loader.get("num_workers")
        samples = timeline.samples
        self._here = samples.on_mount(mount) & samples.during(self._steps.start[0], self._steps.end[-1])
        self._size = samples.request_bytes(self._here & (samples.state == State.READ))
        fetches = timeline.fetches
        inside = timeline.per_step(fetches).inside
        if calls := fetches.column("count")[inside].sum():
            # A call may ask for far more than a small file holds.
            mean = fetches.column("bytes")[inside].sum() / calls
            self._size = mean if self._size is None else min(self._size, 8 * mean)
        self._faulting = (
            breakdown.lost(WaitKind.FAULT, mount=mount).sum() > breakdown.lost(WaitKind.READ, mount=mount).sum()
        )
        file = samples.files.main(self._here & samples.files.of_kind(None))
        self._is_packed = file is not None and holds_many_samples(file.path)
        self._advice = _FASTER_DISK
        self._advice_under_contention = _FASTER_DISK
        self._fix = None
        if self._remote:
            advice = StagingAdvice(breakdown, mount, file, use, is_full=bool(self._path.full), is_mapped=self._faulting)
            self._advice = advice.clause()
            self._advice_under_contention = advice.clause(is_contended=True)
            self._fix = advice.fix()
        self._in_flight = ratio(samples.curve(self._here).total(self._stalled), self._stalled.seconds.sum())

    def losses(self) -> list[RankLoss]:
        """Each rule takes what it can explain of what the ones before it have left."""
        losses = []
        left = self._lost
        for rule in (self._contention, self._congestion, self._tail):
            if loss := rule(left):
                losses.append(loss)
                left = np.maximum(left - loss.seconds, 0)
        fraction = share(left, self._lost)
        data = self._breakdown.lost(WaitKind.READ, WaitKind.FAULT, mount=self._mount) * fraction
        metadata = self._breakdown.lost(WaitKind.METADATA, mount=self._mount) * fraction
        if self._path.full:  # an open queues behind the data
            data = data + metadata
            metadata = np.zeros_like(metadata)
        return [*losses, self._data(data), self._metadata(metadata)]

    def _loss(self, cause: Cause, seconds: Floats, evidence: list[str], remedy: str) -> RankLoss:
        return RankLoss(cause, seconds, evidence, remedy, self._mount, Place(fix=self._fix))

    def _blocked(self, states: tuple[int, ...], what: str) -> str:
        """The evidence that confirms a wait: threads were blocked on this mount."""
        samples = self._breakdown.timeline.samples
        seconds = samples.curve(self._here & samples.in_state(*states)).total(self._stalled)
        threads = ratio(seconds, self._stalled.seconds.sum())
        who = (
            f"{figure(threads)} threads at a time were"
            if threads > 1.05
            else f"for {format_share(min(threads, 1))} of the time a thread was"
        )
        file = samples.files.main(self._here & samples.in_state(*states))
        return f"{who} blocked in {what} on {self._node.place(self._mount, states, place_of(file).path)}"

    def _reading(self) -> str:
        if self._faulting:
            return self._blocked((State.FAULT,), "page faults")
        return self._blocked((State.READ, State.FILE), f"{format_size(self._size)} reads" if self._size else "reads")

    def _data(self, seconds: Floats) -> RankLoss:
        evidence = [self._reading(), *self._path.evidence]
        size = self._size or 0
        asked = ratio(self._node.by_ranks("rchar", self._stalled).sum(), self._stalled.seconds.sum())
        wasteful = (self._path.bytes_per_second or 0) > 2 * asked
        readahead = self._node.mounts[self._mount].get("readahead_kib")
        setting = f" (now {readahead} KiB)" if readahead else ""
        if self._faulting:
            # The library that maps a shard or a database leaves the job no other way to read it.
            instead = "" if self._is_packed else "read whole samples with read() instead, or "
            remedy = (
                f"A mapped file is fetched a few pages at a time: {instead}{self._advice}. More readahead{setting} "
                "helps only if access is sequential, and wastes bandwidth if not."
            )
            return self._loss(Cause.LATENCY, seconds, evidence, remedy)
        is_serial = self._in_flight < 1.2 and (self._workers or 0) <= 1
        if is_serial and TINY_BYTES <= size < HUGE_BYTES and not self._path.full:
            remedy = (
                f"One request at a time leaves the path idle: {worker_advice(self._breakdown, self._node)}. If the "
                "rate does not rise, the server is the limit."
            )
            return self._loss(Cause.CONCURRENCY, seconds, evidence, remedy)
        # A link that is full of unused readahead is no sign that the job needs more bandwidth.
        link_is_full = bool(self._path.full) and not wasteful
        if bandwidth_or_latency(link_is_full=link_is_full, request_bytes=size) is Cause.BANDWIDTH:
            return self._bandwidth(seconds, evidence)
        larger = "larger chunks" if self._is_packed else "shards or larger chunks"
        remedy = (
            f"Each small request pays the full latency. Read 1 MB or more at a time ({larger}, which coarsens the "
            f"shuffle), {worker_advice(self._breakdown, self._node)}, or {self._advice}."
        )
        if wasteful and asked:
            evidence.append(f"the job asked for only {format_rate(asked)}")
            remedy += f" Readahead{setting} is fetching data that is not used."
        return self._loss(Cause.LATENCY, seconds, evidence, remedy)

    def _bandwidth(self, seconds: Floats, evidence: list[str]) -> RankLoss:
        workers = "More workers will not help." if self._path.full else "More workers help only if the server has room."
        remedy = f"Read fewer bytes (compress or pre-resize, which costs CPU or quality), or {self._advice}. {workers}"
        return self._loss(Cause.BANDWIDTH, seconds, evidence, remedy)

    def _metadata(self, seconds: Floats) -> RankLoss:
        evidence = [self._blocked((State.METADATA,), "opens, stats and listings")]
        fewer = "pack small files into shards (which coarsens the shuffle)"
        if self._is_packed:
            fewer = "keep each file open from sample to sample"
        remedy = (
            f"Touch fewer files: list and stat once before training, and {fewer}, or {self._advice}. More workers hide "
            "some of the wait, but load the metadata server."
        )
        return self._loss(Cause.METADATA, seconds, evidence, remedy)

    def _tail(self, left: Floats) -> RankLoss | None:
        """A few requests stand still while most are quick. Large ones may take long, but they keep moving."""
        timeline = self._breakdown.timeline
        slow = slow_requests(timeline.part, timeline.owner, timeline.origin, self._mount)
        frozen = (slow.frozen_seconds >= _FROZEN_SECONDS) & (slow.intervals.end > self._steps.start[0])
        frozen &= slow.request_bytes < 16e6 * slow.intervals.seconds
        if self._path.full and self._path.bytes_per_second:  # NFS wakes a reader only when a whole call has arrived
            frozen &= slow.request_bytes < self._path.bytes_per_second / 2 * slow.frozen_seconds
        if not frozen.any() or frozen.sum() > 0.75 * max(self._breakdown.batches.sum(), len(self._steps)):
            return None
        stuck = slow.intervals.where(frozen)
        longest = format_duration(stuck.seconds.max())
        evidence = [
            f"{plural(len(stuck), 'request')} on {self._mount} stood still for typically "
            f"{format_duration(median(stuck.seconds))}, at most {longest}, while the others were quick",
            self._blocked(READING, "requests"),
            *self._path.evidence,
        ]
        depth = int(np.ceil(ratio(stuck.seconds.max(), median(self._steps.seconds) * (self._workers or 1))))
        seconds = np.minimum(left, Curve.covering(stuck.start, stuck.end).within(self._steps))
        remedy = (
            f"The storage causes these slow requests, not the job: {self._advice_under_contention}, and show the "
            f"storage's operator these times. To ride out {longest}, prefetch_factor would have to be about {depth}, "
            "which holds that many batches per worker in memory."
        )
        return self._loss(Cause.LATENCY, seconds, evidence, remedy)

    def _congestion(self, left: Floats) -> RankLoss | None:
        if not self._path.loss or self._path.full:  # a full link drops packets too, and that is bandwidth
            return None
        return self._loss(
            Cause.FABRIC_CONGESTION, left, [self._path.loss, *self._path.evidence, self._reading()], CONGESTION_REMEDY
        )

    def _contention(self, left: Floats) -> RankLoss | None:
        foreign, own, who = self._foreign_bytes(self._steps)
        writing = self._node.blocked_on(self._mount, saving=True).within(self._steps)
        saving = writing > 0.3 * self._steps.seconds
        contended: Mask = saving | (foreign > np.maximum(own / 2, _NOTICEABLE_BYTES_PER_SECOND * self._steps.seconds))
        # Other traffic is a cause only if it slows the reads.
        alone = median(left[~contended]) if (~contended).sum() >= _FEWEST_QUIET_STEPS else 0.0
        extra = np.maximum(left - alone, 0) * contended
        if extra.sum() < _MINOR * left.sum() or left[contended].mean() < 1.5 * (
            left[~contended].mean() if alone else 0
        ):
            return None
        seconds = self._steps.seconds[contended].sum()
        if left[saving].sum() > left[contended].sum() / 2:
            evidence = f"the stalls came while the job's own threads were writing to {self._mount}{who}"
            remedy = (
                "Write checkpoints to a local disk and copy them out at a limited rate, as "
                "iostall.Checkpointer does; they reach shared storage later."
            )
        else:
            evidence = (
                f"during the stalls the job read {format_rate(ratio(own[contended].sum(), seconds))} on this path, "
                f"and others moved {format_rate(ratio(foreign[contended].sum(), seconds))}{who}"
            )
            remedy = (
                f"Stop, reschedule or rate-limit the other traffic, which slows that work instead; or "
                f"{self._advice_under_contention}."
            )
        return self._loss(Cause.CONTENTION, extra, [evidence, self._reading(), *self._path.evidence], remedy)

    def _foreign_bytes(self, steps: Intervals) -> tuple[Floats, Floats, str]:
        """Others' bytes on the path, the job's own reads, and who the others are."""
        node = self._node
        if node.disks(self._mount):
            own = node.by_ranks("read_bytes", steps)  # with readahead, as the device counts it
            who = busiest(node.other_processes, ("read_bytes", "write_bytes"), self._stalled)
            if self._path.full is False:  # a disk with room serves the others at no cost to the job
                return np.zeros(len(steps)), own, who
            return np.maximum(node.disk_bytes(self._mount, steps) - own * 1.2, 0), own, who
        own = node.by_ranks("rchar", steps)
        users = node.users_of(self._mount)
        foreign = summed(
            (np.maximum(user.within("rchar", steps), user.within("wchar", steps)) for user in users), len(steps)
        )
        load = node.storage_link(self._mount, self._stalled, "rx") if self._remote else None
        if load and not self._faulting and (self._size or 0) >= LARGE_BYTES:  # readahead inflates smaller reads
            received = load.excess_within(steps)
            if ratio(received.sum(), own.sum()) > 1.6:
                foreign = np.maximum(foreign, received - own)
        return foreign, own, busiest(users, ("rchar", "wchar"), self._stalled)
