"""The latency of a server's marked requests, and the mounts that its slow ones waited for."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from iostall.analysis.arrays import Floats, Mask, ratio
from iostall.analysis.serving import ServedRequests, serving_owners
from iostall.diagnose.causes import Cause
from iostall.diagnose.report import Finding, Serving, ServingMount, Verdict
from iostall.recording.reader import Part
from iostall.recording.schema import STORAGE_STATES, Flag
from iostall.units import format_duration, format_share, plural

_SLOW_QUANTILE = 0.95
_BLAMED_FRACTION = 0.2  # of the slow requests' time
_BLAMED_SECONDS = 0.1  # about ten samples
_CLEARED_FRACTION = 0.1
_REMEDIES = {
    True: "Keep the files that requests read on a node-local disk or in memory, which costs that space on every node.",
    False: "Give the server enough memory to keep these files cached, or load them into memory as it starts.",
}


@dataclass(frozen=True)
class _Process:
    part: Part
    seconds: Floats  # by request
    failed: int
    waits: dict[tuple[str, int], Floats]
    any_thread_waits: Floats


class Server:
    """All the processes of an attempt that marked requests."""

    def __init__(self, parts: list[Part], origin: float, period: tuple[float, float]) -> None:
        processes = [_process(part, owner, origin, period) for part in parts for owner in serving_owners(part)]
        self._processes = [process for process in processes if len(process.seconds)]
        self._seconds = np.concatenate([np.empty(0), *(process.seconds for process in self._processes)])
        self._slow_from = float(np.quantile(self._seconds, _SLOW_QUANTILE)) if self._processes else 0.0
        self._slow_seconds = float(self._seconds[self._seconds >= self._slow_from].sum())
        self._remote = {mount["point"]: mount["remote"] for part in parts for mount in part.records("mount")}
        self.summary = self._summarize() if self._processes else None

    def findings(self, others: list[Finding]) -> list[Finding]:
        """The mounts that hold the slow requests come first. ``others`` are the findings from blocked time alone."""
        if self.summary is None:
            return others
        blamed = [mount for mount in self.summary.mounts if _is_blamed(mount)]
        points = {mount.mount for mount in blamed}
        hangs = [finding for finding in others if finding.cause == Cause.HUNG.code]
        rest = [finding for finding in others if finding not in hangs and not points.intersection(finding.mounts)]
        own = [self._finding(mount, self.summary.slow_requests, others) for mount in blamed]
        return [*hangs, *own, *rest]

    def verdict_without_findings(self) -> Verdict | None:
        if self.summary is None:
            return None
        if self._unexplained_fraction() + self.summary.slow_storage_fraction < _CLEARED_FRACTION:
            return Verdict(Cause.UNKNOWN.code, False, "the slow requests do not wait for a file system")
        return Verdict(Cause.UNKNOWN.code, None, "no mount is shown to hold the slow requests for long")

    def gaps(self) -> list[str]:
        unexplained = self._unexplained_fraction()
        if unexplained < _BLAMED_FRACTION:
            return []
        return [
            f"for another {format_share(unexplained)} of the slow requests' time, other threads waited for storage; "
            "whether the requests waited for them, as on a lock or a queue, is not seen"
        ]

    def _is_slow(self, process: _Process) -> Mask:
        return process.seconds >= self._slow_from

    def _unexplained_fraction(self) -> float:
        if self.summary is None:
            return 0.0
        seconds = sum(process.any_thread_waits[self._is_slow(process)].sum() for process in self._processes)
        return max(ratio(seconds, self._slow_seconds) - self.summary.slow_storage_fraction, 0.0)

    def _summarize(self) -> Serving:
        in_all: dict[str, float] = defaultdict(float)
        in_slow: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for process in self._processes:
            for (point, state), seconds in process.waits.items():
                in_all[point] += float(seconds.sum())
                in_slow[point][STORAGE_STATES[state]] += float(seconds[self._is_slow(process)].sum())
        mounts = []
        for point, by_operation in in_slow.items():
            slow = sum(by_operation.values())
            fractions = (ratio(in_all[point], self._seconds.sum()), ratio(slow, self._slow_seconds))
            operation = max(by_operation, key=by_operation.__getitem__)
            if in_all[point]:
                mounts.append(ServingMount(point, in_all[point], fractions[0], slow, fractions[1], operation))
        p50, p95, p99 = np.quantile(self._seconds, [0.5, 0.95, 0.99]).tolist()
        return Serving(
            requests=len(self._seconds),
            failed=sum(process.failed for process in self._processes),
            p50_seconds=p50,
            p95_seconds=p95,
            p99_seconds=p99,
            max_seconds=float(self._seconds.max()),
            slow_requests=int(np.count_nonzero(self._seconds >= self._slow_from)),
            slow_seconds=self._slow_seconds,
            slow_storage_fraction=sum(mount.slow_fraction for mount in mounts),
            mounts=sorted(mounts, key=lambda mount: (-mount.slow_seconds, -mount.seconds)),
        )

    def _finding(self, mount: ServingMount, slow_requests: int, others: list[Finding]) -> Finding:
        evidence = (
            f"the {plural(slow_requests, 'request')} of {format_duration(self._slow_from)} or more waited for "
            f"{mount.mount} for {format_share(mount.slow_fraction)} of their time, mostly in {mount.operation}"
        )
        # The blocked time's finding has looked at the link and the files, unless it is about the server's start.
        for other in others:
            if mount.mount in other.mounts and other.cause.startswith("storage.") and other.cause != Cause.HUNG.code:
                return replace(
                    other,
                    lost_seconds=mount.seconds,
                    lost_fraction=mount.fraction,
                    mounts=[mount.mount],
                    evidence=[evidence, *other.evidence],
                )
        by_host: dict[str, float] = defaultdict(float)
        for process in self._processes:
            for (point, _), seconds in process.waits.items():
                if point == mount.mount:
                    by_host[process.part.host] += float(seconds.sum())
        cause = Cause.METADATA if mount.operation == "metadata" else Cause.LATENCY
        hosts = sorted(by_host, key=lambda host: -by_host[host])
        remedy = _REMEDIES[self._remote[mount.mount]]
        return Finding(cause.code, mount.seconds, mount.fraction, [], hosts, [mount.mount], [evidence], remedy)


def _is_blamed(mount: ServingMount) -> bool:
    return mount.slow_fraction >= _BLAMED_FRACTION and mount.slow_seconds >= _BLAMED_SECONDS


def _process(part: Part, owner: int, origin: float, period: tuple[float, float]) -> _Process:
    requests = ServedRequests(part, owner, origin)
    spans = requests.spans
    asked = (spans.end >= period[0]) & (spans.end <= period[1])
    waits = {key: seconds[asked] for key, seconds in requests.waits().items()}
    failed = int(np.count_nonzero(spans.flagged(Flag.FAILED) & asked))
    return _Process(part, spans.seconds[asked], failed, waits, requests.any_thread_waits()[asked])
