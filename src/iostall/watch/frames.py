"""What one host shows in the live view: the last tick, as plain data."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from iostall.collect.host.reader import Reading
from iostall.recording import schema
from iostall.recording.reader import Record
from iostall.recording.schema import STORAGE_STATES
from iostall.signals.live import live_signals
from iostall.watch.excerpt import Excerpt
from iostall.watch.watcher import Tick

_MOST_RESOURCES = 6  # of each kind
_MOST_MOUNTS = 1000
_MOST_UNSAMPLED_TICKS = 3
_STALE_THREADS = "threads cannot be sampled just now, so what is shown of them is old"


@dataclass(frozen=True)
class _Kind:
    prefixes: tuple[str, ...]  # of the names of this kind's signals
    labels: tuple[str, ...]  # the labels that together name one resource
    ranked_by: tuple[str, ...]  # the resources with the highest sum of these signals are shown


_KINDS = {
    "host": _Kind(("cpu_", "io_", "memory_", "tcp_"), (), ()),
    "disk": _Kind(("disk_",), ("device",), ("disk_queue_requests", "disk_busy_fraction")),
    "nvme": _Kind(("nvme_",), ("device",), ("nvme_in_flight_commands", "nvme_paths_down", "nvme_critical_warning")),
    "link": _Kind(("link_", "rdma_"), ("interface",), ("link_bytes_per_second", "rdma_bytes_per_second")),
    "nfs": _Kind(("nfs_",), ("mount", "operation"), ("nfs_operations_per_second",)),
    "lustre": _Kind(("lustre_",), ("filesystem", "target", "operation"), ("lustre_wait_seconds",)),
    "gds": _Kind(("gds_",), ("direction",), ("gds_direct_bytes_per_second", "gds_fallback_operations_per_second")),
    "gpu": _Kind(("gpu_",), ("gpu",), ()),
}


@dataclass(frozen=True)
class Resource:
    """A disk, a link, a GPU or the like, with its latest values."""

    kind: str
    name: str
    values: dict[str, float]  # by signal; a signal with a direction is also listed as NAME:rx or NAME:tx


@dataclass(frozen=True)
class Blocked:
    mount: str
    threads: float  # the mean number of threads blocked on the mount
    operation: str  # the operation in which they spent most time
    hung_seconds: float  # the age of the oldest hung request, or 0


@dataclass(frozen=True)
class Frame:
    host: str
    unix_seconds: float
    processes: int
    cores: float | None  # used by those processes
    blocked: list[Blocked]  # the worst first
    resources: list[Resource]
    unseen: list[str]

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Frame":
        blocked = [Blocked(**fields) for fields in plain["blocked"]]
        resources = [Resource(**fields) for fields in plain["resources"]]
        return cls(**{**plain, "blocked": blocked, "resources": resources})


class Framer:
    """Turns ticks into frames. It keeps only two readings of each source, however long it runs."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self._manifest = manifest
        self._pairs: dict[str, tuple[Reading, Reading]] = {}
        self._mount_points: dict[int, str] = {}
        self._hung: dict[int, Record] = {}  # by thread
        self._limits: dict[str, None] = {}
        self._cpu: tuple[int, dict[int, int]] = (0, {})
        self._last_blocked: list[Blocked] = []
        self._unsampled_ticks = 0

    def frame(self, tick: Tick) -> Frame:
        for line in tick.files.get(schema.JOURNAL, ()):
            self._remember(json.loads(line))
        for reading in tick.readings:
            latest = self._pairs.get(reading.source.table, (reading, reading))[1]
            if latest is not reading or reading.source.table not in self._pairs:
                self._pairs[reading.source.table] = latest, reading
        if tick.sampled_seconds:
            self._unsampled_ticks = 0
            self._last_blocked = self._blocked(tick)
        else:  # inspecting a stuck process can block the sampler too
            self._unsampled_ticks += 1
        unseen = [_STALE_THREADS] if self._unsampled_ticks > _MOST_UNSAMPLED_TICKS else []
        unseen += self._limits
        for _, reading in self._pairs.values():
            if reading.status not in ("collected", "absent"):
                unseen.append(f"{reading.source.table}: {reading.reason}")
        return Frame(
            host=self._manifest["host"],
            unix_seconds=time.time(),
            processes=len(tick.cpu_ns),
            cores=self._cores(tick.cpu_ns),
            blocked=self._last_blocked,
            resources=list(self._resources()),
            unseen=unseen,
        )

    def _remember(self, record: Record) -> None:
        if record["type"] == "mount" and len(self._mount_points) < _MOST_MOUNTS:
            self._mount_points[record["id"]] = record["point"]
        elif record["type"] == "hung" and record["ended"]:
            self._hung.pop(record["tid"], None)
        elif record["type"] == "hung":
            self._hung[record["tid"]] = record
        elif record["type"] == "limit" and not record.get("storage_only"):
            self._limits[record["text"]] = None

    def _blocked(self, tick: Tick) -> list[Blocked]:
        data = b"".join(tick.files.get(schema.table_file("threads", 0), ()))
        rows = np.frombuffer(data, [(name, "<" + code) for name, code in schema.THREADS])
        seconds: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for target, state, amount in rows[["target", "state", "seconds"]].tolist():
            if state in STORAGE_STATES and target in self._mount_points:
                seconds[target][state] += amount
        found = []
        for target, by_state in seconds.items():
            since = [hang["since_ns"] for hang in self._hung.values() if hang["target"] == target]
            hung_seconds = (time.monotonic_ns() - min(since)) / 1e9 if since else 0.0
            operation = STORAGE_STATES[max(by_state, key=by_state.__getitem__)]
            threads = sum(by_state.values()) / tick.sampled_seconds
            found.append(Blocked(self._mount_points[target], threads, operation, hung_seconds))
        return sorted(found, key=lambda blocked: (-blocked.hung_seconds, -blocked.threads))[:_MOST_RESOURCES]

    def _cores(self, cpu_ns: dict[int, int]) -> float | None:
        """The cores used by the processes that also existed at the previous tick."""
        then_ns, before = self._cpu
        now_ns = time.monotonic_ns()
        self._cpu = now_ns, cpu_ns
        used = [max(0, cpu_ns[pid] - before[pid]) for pid in cpu_ns.keys() & before.keys()]
        return sum(used) / (now_ns - then_ns) if used else None

    def _resources(self) -> Iterator[Resource]:
        pairs = [pair for table, pair in self._pairs.items() if table != "processes"]
        signals = [signal for signal in live_signals(Excerpt(self._manifest, pairs), 0) if len(signal.values)]
        for kind_name, kind in _KINDS.items():
            by_name: dict[str, dict[str, float]] = defaultdict(dict)
            for signal in signals:
                if not signal.name.startswith(kind.prefixes):
                    continue
                values = by_name[" ".join(filter(None, map(signal.labels.get, kind.labels)))]
                keys = [signal.name]
                if direction := signal.labels.get("direction"):
                    keys.append(f"{signal.name}:{direction}")
                # Take the highest of a resource's priorities, queues and reasons, and not their sum:
                # a port's own count already includes those of its priorities.
                for key in keys:
                    values[key] = max(values.get(key, 0.0), float(signal.values[-1]))
            yield from _busiest(kind_name, kind, by_name)


def _busiest(kind_name: str, kind: _Kind, by_name: dict[str, dict[str, float]]) -> list[Resource]:
    """The busiest resources of a kind, in the order of their names, so that rows stay in their places."""
    names = list(by_name)
    if kind.ranked_by:
        load = {name: sum(values.get(signal, 0) for signal in kind.ranked_by) for name, values in by_name.items()}
        names.sort(key=lambda name: -load[name])
        names = [name for name in names[:_MOST_RESOURCES] if load[name]]
    names.sort(key=lambda name: (len(name), name))
    return [Resource(kind_name, name, by_name[name]) for name in names]
