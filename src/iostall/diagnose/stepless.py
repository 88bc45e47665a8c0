"""What can be said of a job without steps, such as a server or a watched process: where it was blocked, or busy."""

from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, ratio, summed
from iostall.diagnose.causes import Cause
from iostall.diagnose.cohort import JobLoss
from iostall.diagnose.node import TICKS_PER_SECOND, Node
from iostall.diagnose.report import MountSummary
from iostall.diagnose.rules.paths import path_state
from iostall.diagnose.rules.storage import bandwidth_or_latency
from iostall.signals.counters import Entity
from iostall.signals.thresholds import FULL_CPU_FRACTION
from iostall.units import figure, format_duration, format_share, format_size, plural

_BLOCKED_SHARE, _BLOCKED_SECONDS = 0.2, 1.0
_SLICE_SECONDS = 0.25
_FLAT_OUT = 0.6  # of the workers' time; a loader with more slack than that keeps up
_OF_THE_HOST = 0.25
_READER = 0.1  # of the bytes that the busiest process read
_WORKER_NAME, _OWN_PREFIX = "pt_data_worker", "iostall-"


@dataclass(frozen=True)
class Held:
    """An account by slices of time, since there are no steps."""

    account: JobLoss
    slices: Intervals

    @property
    def lost(self) -> Curve:
        return Curve.spread(self.slices, self.account.seconds)

    @property
    def fraction(self) -> float:
        return ratio(self.account.seconds.sum(), self.slices.seconds.sum())


class Stepless:
    def __init__(self, node: Node, period: Intervals) -> None:
        edges = np.linspace(period.start[0], period.end[-1], 2 + min(100_000, int(period.seconds[0] / _SLICE_SECONDS)))
        self._node, self._period, self._slices = node, period, Intervals(edges[:-1], edges[1:])
        processes = [e for e in node.counters.entities("processes") if e.about.get("group") in ("job", "rank")]
        workers = [process for process in processes if process.name == _WORKER_NAME]
        # Of a whole node's processes, those that read most need have nothing to do with each other.
        is_one_job = all(part.manifest["command"] != ["iostall", "watch"] for part in node.parts)
        readers = workers or self._reading_most([p for p in processes if is_one_job and not _is_own(p)])
        count = len(self._slices)
        # A process counts for one core at most: its other threads compute, and a parent inherits its children's time.
        busy = (
            np.minimum(p.within("cpu_ticks", self._slices) / TICKS_PER_SECOND, self._slices.seconds) for p in readers
        )
        self._cpu = summed(busy, count)
        alive = summed((Curve.covering(p.times[:1], p.times[-1:]).within(self._slices) for p in readers), count)
        self._at_once = ratio(alive.sum(), period.seconds[0])
        self._has_workers = bool(workers) or self._at_once > 1.5
        self.cores = ratio(self._cpu.sum(), period.seconds[0])

    def held(self, mounts: list[MountSummary]) -> list[Held]:
        """Workers are always blocked some of the time. That holds nobody up if they mostly compute or rest."""
        blocked = {mount.mount: self._node.blocked_on(mount.mount).within(self._slices) for mount in mounts}
        threads = ratio(sum(seconds.sum() for seconds in blocked.values()), self._period.seconds[0])
        if threads >= self.cores * (1 if self._has_workers else 0.5):
            each = max(1.0, self._at_once) if self._has_workers else 1
            accounts = [self._on_mount(mount, blocked[mount.mount] / each) for mount in mounts]
        else:
            accounts = [self._on_cpu(threads)]
        return [Held(account, self._slices) for account in accounts if account]

    def _reading_most(self, processes: list[Entity]) -> list[Entity]:
        read = {p: max(p.total("rchar", self._period), p.total("read_bytes", self._period)) for p in processes}
        return [process for process in processes if read[process] > _READER * max(read.values())]

    def _on_mount(self, mount: MountSummary, blocked: Floats) -> JobLoss | None:
        """Without steps nothing says what a wait cost, so a mount is named only if it held a thread for long."""
        slices = self._slices
        blocked = np.minimum(blocked, slices.seconds)
        fraction = ratio(blocked.sum(), slices.seconds.sum())
        if fraction < _BLOCKED_SHARE or blocked.sum() < _BLOCKED_SECONDS:
            return None
        by_operation = mount.blocked_seconds_by_operation
        operation = max(by_operation, key=by_operation.__getitem__)
        writing = operation in ("write", "sync")
        path = path_state(self._node, mount.mount, slices.where(blocked >= blocked.mean()), writing=writing)
        who = f"each of {self._workers()} was" if self._has_workers else "a thread was"
        evidence = (
            f"{who} blocked on {mount.mount} ({mount.fstype}) for {format_share(fraction)} of the time, "
            f"mostly in {operation}"
        )
        if operation == "read" and mount.request_bytes:
            evidence += f" calls of {format_size(mount.request_bytes)}"
        if mount.read_max_seconds:
            evidence += f"; the slowest read took {format_duration(mount.read_max_seconds)}"
        remedy = "Keep these files on a node-local disk or in memory, which costs that space on every node."
        read_bytes = mount.request_bytes if operation == "read" else None
        cause = bandwidth_or_latency(link_is_full=bool(path.full), request_bytes=read_bytes or 0)
        if cause is Cause.LATENCY and operation == "metadata":
            cause = Cause.METADATA
        return JobLoss(cause, mount.mount, blocked, [evidence, *path.evidence], remedy, hosts=[self._node.host])

    def _on_cpu(self, blocked_threads: float) -> JobLoss | None:
        """Workers that never rest are what the loop waits for. Queueing for a CPU is not seen, but a full host is."""
        if not self._has_workers:
            return None
        cpus, each = self._node.cpus or np.inf, max(1.0, self._at_once)
        host_is_full = (
            self._node.busy_cores(self._period) > FULL_CPU_FRACTION * cpus and self.cores > _OF_THE_HOST * cpus
        )
        if self.cores + blocked_threads < _FLAT_OUT * each and not host_is_full:
            return None
        evidence = [
            f"{self._workers()} kept {figure(self.cores)} CPUs busy, and each was blocked on storage for "
            f"{format_share(blocked_threads / each)} of the time",
            "the time is how long they computed; how long the loop waited for them is not seen without a trace",
        ]
        more = (
            "The cores are full: ask for more" if host_is_full else "Raise num_workers (each needs a core and memory)"
        )
        remedy = f"{more}, or decode and resize ahead of time (costs disk space). Faster storage will not help."
        seconds = np.minimum(self._cpu / each, self._slices.seconds)
        return JobLoss(Cause.LOADER_CPU, None, seconds, evidence, remedy, hosts=[self._node.host])

    def _workers(self) -> str:
        return plural(max(1, round(self._at_once)), "worker")


def _is_own(process: Entity) -> bool:
    """A watched job may be traced as well, and its recorder reads much."""
    return process.name.startswith(_OWN_PREFIX)
