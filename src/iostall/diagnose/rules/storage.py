"""Which storage cause it is, for the time that a rank waited on a mount outside checkpoints."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, Mask, ratio, share, summed
from iostall.analysis.requests import slow_requests
from iostall.analysis.samples import READING, WRITING
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose import staging
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.node import Node, busiest
from iostall.diagnose.rules.paths import CONGESTION_REMEDY, path_state, stalled_steps
from iostall.recording.schema import State
from iostall.units import figure, format_duration, format_rate, format_share, format_size, plural

WHYS = (WaitKind.READ, WaitKind.FAULT, WaitKind.METADATA, WaitKind.SMALL_WRITE)
TINY_BYTES, LARGE_BYTES, HUGE_BYTES = 16_000, 128_000, 1_000_000
_FROZEN_SECONDS = 0.25
_WORTH_A_LOOK = 0.005  # of the rank's time; less is not worth reading the counters for
_MINOR = 0.3  # of a mount's loss; a smaller cause is taken for a side effect of the largest
_FEWEST_QUIET_STEPS = 5
_NOTICEABLE_BYTES_PER_SECOND = 1e6

_FASTER_DISK = "put the data on a faster disk or in memory (costs that space)"


def bandwidth_or_latency(*, link_is_full: bool, request_bytes: float = 0) -> Cause:
    """Whether a wait for data was a wait for its bytes, or for the storage's answer to each request."""
    if link_is_full or request_bytes >= LARGE_BYTES:
        return Cause.BANDWIDTH
    return Cause.LATENCY


def storage_charges(ledger: StepBreakdown, node: Node, use: staging.Use | None) -> Iterator[RankLoss]:
    for mount in sorted({reason.mount for reason in ledger.losses if reason.why in WHYS and reason.mount}):
        lost = ledger.lost(*WHYS, mount=mount)
        if lost.sum() < _WORTH_A_LOOK * ledger.seconds.sum():
            evidence = [f"brief waits for {mount}"]
            yield RankLoss(Cause.LATENCY, lost, evidence, "They cost too little to be worth a change.", mount)
        else:
            yield from _fold(_Mount(ledger, node, mount, lost, use).charges())


def _fold(charges: list[RankLoss]) -> list[RankLoss]:
    charges = sorted(charges, key=lambda charge: -charge.seconds.sum())
    total, top = sum(charge.seconds.sum() for charge in charges), charges[0]
    major = [c for c in charges[1:] if c.seconds.sum() >= _MINOR * total and c.cause != top.cause]
    seconds = summed((c.seconds for c in charges if not any(c is other for other in major)), len(top.seconds))
    return [RankLoss(top.cause, seconds, top.evidence, top.remedy, top.mount), *major]


class _Mount:
    def __init__(self, ledger: StepBreakdown, node: Node, mount: str, lost: Floats, use: staging.Use | None) -> None:
        self._ledger, self._node, self._mount, self._lost = ledger, node, mount, lost
        self._steps, timeline = ledger.steps, ledger.timeline
        self._stalled = stalled_steps(ledger.steps, lost)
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
        self._faulting = ledger.lost(WaitKind.FAULT, mount=mount).sum() > ledger.lost(WaitKind.READ, mount=mount).sum()
        self._move = _FASTER_DISK
        self._move_from_crowd = _FASTER_DISK
        if self._remote:
            advise = partial(
                staging.advice, ledger, mount, use, is_full=bool(self._path.full), is_mapped=self._faulting
            )
            self._move = advise()
            self._move_from_crowd = advise(is_crowded=True)
        self._in_flight = ratio(samples.curve(self._here).total(self._stalled), self._stalled.seconds.sum())

    def charges(self) -> list[RankLoss]:
        """Each rule takes what it can explain of what the ones before it have left."""
        charges, left = [], self._lost
        for rule in (self._contention, self._congestion, self._tail):
            if charge := rule(left):
                charges.append(charge)
                left = np.maximum(left - charge.seconds, 0)
        fraction = share(left, self._lost)
        data = self._ledger.lost(WaitKind.READ, WaitKind.FAULT, mount=self._mount) * fraction
        metadata = self._ledger.lost(WaitKind.METADATA, mount=self._mount) * fraction
        if self._path.full:  # an open queues behind the data
            data, metadata = data + metadata, metadata * 0
        writes = self._ledger.lost(WaitKind.SMALL_WRITE, mount=self._mount) * fraction
        return [*charges, self._data(data), self._metadata(metadata), self._writes(writes)]

    def _charge(self, cause: Cause, seconds: Floats, evidence: list[str], remedy: str) -> RankLoss:
        return RankLoss(cause, seconds, evidence, remedy, self._mount)

    def _blocked(self, states: tuple[int, ...], what: str) -> str:
        """The second signal, after the wait itself: threads were blocked on this mount."""
        samples = self._ledger.timeline.samples
        seconds = samples.curve(self._here & samples.in_state(*states)).total(self._stalled)
        threads = ratio(seconds, self._stalled.seconds.sum())
        who = (
            f"{figure(threads)} threads at a time were"
            if threads > 1.05
            else f"for {format_share(min(threads, 1))} of the time a thread was"
        )
        return f"{who} blocked in {what} on {self._node.place(self._mount, states)}"

    def _reading(self) -> str:
        if self._faulting:
            return self._blocked((State.FAULT,), "page faults")
        return self._blocked((State.READ, State.FILE), f"{format_size(self._size)} reads" if self._size else "reads")

    def _data(self, seconds: Floats) -> RankLoss:
        evidence, size = [self._reading(), *self._path.evidence], self._size or 0
        asked = ratio(self._node.by_ranks("rchar", self._stalled).sum(), self._stalled.seconds.sum())
        wasteful = (self._path.bytes_per_second or 0) > 2 * asked
        readahead = self._node.mounts[self._mount].get("readahead_kib")
        setting = f" (now {readahead} KiB)" if readahead else ""
        if self._faulting:
            return self._charge(
                Cause.LATENCY,
                seconds,
                evidence,
                (
                    "A mapped file is fetched a few pages at a time. Read whole samples with read() instead, or "
                    f"{self._move}. More readahead{setting} helps only if access is sequential, and wastes "
                    "bandwidth if not."
                ),
            )
        is_serial = self._in_flight < 1.2 and (self._workers or 0) <= 1
        if is_serial and TINY_BYTES <= size < HUGE_BYTES and not self._path.full:
            now = "" if self._workers is None else f" from {self._workers}"
            return self._charge(
                Cause.CONCURRENCY,
                seconds,
                evidence,
                (
                    f"One request at a time leaves the path idle: raise num_workers{now} to "
                    f"{self._enough_workers()}, with prefetch_factor 2 to 4. Each worker costs memory; if the "
                    "rate does not rise, the server is the limit."
                ),
            )
        # A link that is full of unused readahead is no sign that the job needs more bandwidth.
        link_is_full = bool(self._path.full) and not wasteful
        if bandwidth_or_latency(link_is_full=link_is_full, request_bytes=size) is Cause.BANDWIDTH:
            return self._bandwidth(seconds, evidence)
        if wasteful and asked:
            evidence.append(f"the job asked for only {format_rate(asked)}")
        return self._charge(
            Cause.LATENCY,
            seconds,
            evidence,
            (
                "Each small request pays the full latency. Read 1 MB or more at a time (shards or larger chunks, which "
                f"coarsens the shuffle), raise num_workers to {self._enough_workers()} (costs memory), or {self._move}."
                + (f" Readahead{setting} is fetching data that is not used." if wasteful and asked else "")
            ),
        )

    def _bandwidth(self, seconds: Floats, evidence: list[str]) -> RankLoss:
        workers = "More workers will not help." if self._path.full else "More workers help only if the server has room."
        return self._charge(
            Cause.BANDWIDTH,
            seconds,
            evidence,
            (f"Read fewer bytes (compress or pre-resize, which costs CPU or quality), or {self._move}. {workers}"),
        )

    def _metadata(self, seconds: Floats) -> RankLoss:
        return self._charge(
            Cause.METADATA,
            seconds,
            [self._blocked((State.METADATA,), "opens, stats and listings")],
            (
                "Touch fewer files: list and stat once before training, and pack small files into shards (which "
                f"coarsens the shuffle), or {self._move}. More workers hide some of it, but load the metadata server."
            ),
        )

    def _writes(self, seconds: Floats) -> RankLoss:
        return self._charge(
            Cause.LATENCY,
            seconds,
            [self._blocked(WRITING, "small writes and syncs")],
            (
                "Flush logs and metrics less often, or write them to a local disk and copy them out; a crash then "
                "loses the last lines."
            ),
        )

    def _tail(self, left: Floats) -> RankLoss | None:
        """A few requests stand still while most are quick. Large ones may take long, but they keep moving."""
        timeline = self._ledger.timeline
        slow = slow_requests(timeline.part, timeline.owner, timeline.origin, self._mount)
        frozen = (slow.frozen_seconds >= _FROZEN_SECONDS) & (slow.intervals.end > self._steps.start[0])
        frozen &= slow.request_bytes < 16e6 * slow.intervals.seconds
        if not frozen.any() or frozen.sum() > 0.75 * max(self._ledger.batches.sum(), len(self._steps)):
            return None
        stuck = slow.intervals.where(frozen)
        longest = format_duration(stuck.seconds.max())
        evidence = [
            f"{plural(len(stuck), 'request')} on {self._mount} stood still for typically "
            f"{format_duration(float(np.median(stuck.seconds)))}, at most {longest}, while the others were quick",
            self._blocked(READING, "requests"),
        ]
        depth = int(np.ceil(ratio(stuck.seconds.max(), float(np.median(self._steps.seconds)) * (self._workers or 1))))
        return self._charge(
            Cause.LATENCY,
            np.minimum(left, Curve.covering(stuck.start, stuck.end).within(self._steps)),
            evidence,
            (
                f"The tail is the storage's, not the job's: {self._move_from_crowd}, and show its operator these "
                f"times. To ride out {longest}, prefetch_factor would have to be about {depth}, which holds that many "
                "batches per worker in memory."
            ),
        )

    def _congestion(self, left: Floats) -> RankLoss | None:
        if not self._path.loss or self._path.full:  # a full link drops packets too, and that is bandwidth
            return None
        return self._charge(
            Cause.FABRIC_CONGESTION, left, [self._path.loss, *self._path.evidence, self._reading()], CONGESTION_REMEDY
        )

    def _contention(self, left: Floats) -> RankLoss | None:
        foreign, own, who = self._foreign_bytes(self._steps)
        writing = self._node.blocked_on(self._mount, saving=True).within(self._steps)
        saving = writing > 0.3 * self._steps.seconds
        crowded: Mask = saving | (foreign > np.maximum(own / 2, _NOTICEABLE_BYTES_PER_SECOND * self._steps.seconds))
        # Company that does not slow the reads is no cause.
        alone = float(np.median(left[~crowded])) if (~crowded).sum() >= _FEWEST_QUIET_STEPS else 0.0
        extra = np.maximum(left - alone, 0) * crowded
        if extra.sum() < _MINOR * left.sum() or left[crowded].mean() < 1.5 * (left[~crowded].mean() if alone else 0):
            return None
        seconds = self._steps.seconds[crowded].sum()
        if left[saving].sum() > left[crowded].sum() / 2:
            evidence = f"the stalls came while the job's own threads were writing to {self._mount}{who}"
            remedy = (
                "Write checkpoints to a local disk and copy them out at a limited rate, as "
                "iostall.Checkpointer does; they reach shared storage later."
            )
        else:
            evidence = (
                f"during the stalls the job read {format_rate(ratio(own[crowded].sum(), seconds))} on this path, "
                f"and others moved {format_rate(ratio(foreign[crowded].sum(), seconds))}{who}"
            )
            remedy = (
                f"Stop, reschedule or rate-limit the other traffic, which slows that work instead; or "
                f"{self._move_from_crowd}."
            )
        return self._charge(Cause.CONTENTION, extra, [evidence, self._reading(), *self._path.evidence], remedy)

    def _foreign_bytes(self, steps: Intervals) -> tuple[Floats, Floats, str]:
        """Others' bytes on the path, the job's own reads, and who the others are."""
        node = self._node
        if disk := node.disk(self._mount):
            own = node.by_ranks("read_bytes", steps)  # with readahead, as the device counts it
            who = busiest(node.bystanders, ("read_bytes", "write_bytes"), self._stalled)
            return (np.maximum(node.disk_bytes(disk, steps) - own * 1.2, 0) * (self._path.full is not False), own, who)
        own, users = node.by_ranks("rchar", steps), node.users_of(self._mount)
        foreign = summed(
            (np.maximum(user.within("rchar", steps), user.within("wchar", steps)) for user in users), len(steps)
        )
        link = node.storage_link(self._stalled, "rx") if self._remote else None
        if link and not self._faulting and (self._size or 0) >= LARGE_BYTES:  # readahead inflates smaller reads
            received = link.interface.within("rx_bytes", steps) - link.interface.within("tx_bytes", steps)
            if ratio(received.sum(), own.sum()) > 1.6:
                foreign = np.maximum(foreign, received - own)
        return foreign, own, busiest(users, ("rchar", "wchar"), self._stalled)

    def _enough_workers(self) -> int:
        busy = 1 - ratio(self._ledger.wait.sum(), self._ledger.seconds.sum())
        return int(
            np.clip(
                np.ceil(1.25 * max(self._workers or 1, 1) / max(busy, 0.01)),
                (self._workers or 0) + 2,
                32 + (self._workers or 0),
            )
        )
