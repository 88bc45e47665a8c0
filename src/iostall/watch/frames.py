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

_MOST_THINGS = 6  # of each kind
_MOST_MOUNTS = 1000
_MOST_BLIND_TICKS = 3
_HELD_UP = "threads cannot be sampled just now, so what is shown of them is old"


@dataclass(frozen=True)
class _Kind:
    prefixes: tuple[str, ...]  # of its signals
    labels: tuple[str, ...]  # that name one thing
    ranked_by: tuple[str, ...]  # the things with the highest sum of these are shown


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
class Thing:
    kind: str
    name: str
    levels: dict[str, float]  # by signal; one with a direction is also there as NAME:rx or NAME:tx


@dataclass(frozen=True)
class Blocked:
    mount: str
    threads: float  # at a time
    operation: str  # the main one
    hung_seconds: float  # of the request that has stood still for longest, or 0


@dataclass(frozen=True)
class Frame:
    host: str
    unix_seconds: float
    processes: int
    cores: float | None  # that those use
    blocked: list[Blocked]  # the worst first
    things: list[Thing]
    unseen: list[str]

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Frame":
        blocked, things = [Blocked(**one) for one in plain["blocked"]], [Thing(**one) for one in plain["things"]]
        return cls(**{**plain, "blocked": blocked, "things": things})


class Framer:
    """It keeps two readings of each source, however long it runs."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self._manifest = manifest
        self._pairs: dict[str, tuple[Reading, Reading]] = {}
        self._points: dict[int, str] = {}
        self._hung: dict[int, Record] = {}  # by thread
        self._limits: dict[str, None] = {}
        self._cpu: tuple[int, dict[int, int]] = (0, {})
        self._last_blocked: list[Blocked] = []
        self._blind_ticks = 0

    def frame(self, tick: Tick) -> Frame:
        for line in tick.files.get(schema.JOURNAL, ()):
            self._remember(json.loads(line))
        for reading in tick.readings:
            latest = self._pairs.get(reading.source.table, (reading, reading))[1]
            if latest is not reading or reading.source.table not in self._pairs:
                self._pairs[reading.source.table] = latest, reading
        # A look at a stuck process can get stuck too.
        self._blind_ticks = 0 if tick.sampled_seconds else self._blind_ticks + 1
        self._last_blocked = self._blocked(tick) if tick.sampled_seconds else self._last_blocked
        troubled = [one for _, one in self._pairs.values() if one.status not in ("collected", "absent")]
        unseen = [*self._limits, *(f"{one.source.table}: {one.reason}" for one in troubled)]
        return Frame(
            host=self._manifest["host"],
            unix_seconds=time.time(),
            processes=len(tick.cpu_ns),
            cores=self._cores(tick.cpu_ns),
            blocked=self._last_blocked,
            things=list(self._things()),
            unseen=[_HELD_UP] * (self._blind_ticks > _MOST_BLIND_TICKS) + unseen,
        )

    def _remember(self, record: Record) -> None:
        if record["type"] == "mount" and len(self._points) < _MOST_MOUNTS:
            self._points[record["id"]] = record["point"]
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
            if state in STORAGE_STATES and target in self._points:
                seconds[target][state] += amount
        found = []
        for target, by_state in seconds.items():
            since = [one["since_ns"] for one in self._hung.values() if one["target"] == target]
            hung_seconds = (time.monotonic_ns() - min(since)) / 1e9 if since else 0.0
            operation = STORAGE_STATES[max(by_state, key=by_state.__getitem__)]
            found.append(
                Blocked(self._points[target], sum(by_state.values()) / tick.sampled_seconds, operation, hung_seconds)
            )
        return sorted(found, key=lambda one: (-one.hung_seconds, -one.threads))[:_MOST_THINGS]

    def _cores(self, cpu_ns: dict[int, int]) -> float | None:
        """Of the processes that were there at the last tick too."""
        (then_ns, before), now_ns = self._cpu, time.monotonic_ns()
        self._cpu = now_ns, cpu_ns
        used = [max(0, cpu_ns[pid] - before[pid]) for pid in cpu_ns.keys() & before.keys()]
        return sum(used) / (now_ns - then_ns) if used else None

    def _things(self) -> Iterator[Thing]:
        pairs = [pair for table, pair in self._pairs.items() if table != "processes"]
        signals = [one for one in live_signals(Excerpt(self._manifest, pairs), 0) if len(one.values)]
        for name, kind in _KINDS.items():
            things: dict[str, dict[str, float]] = defaultdict(dict)
            for signal in (one for one in signals if one.name.startswith(kind.prefixes)):
                levels = things[" ".join(filter(None, map(signal.labels.get, kind.labels)))]
                # Of priorities, queues and reasons, the highest: a port's own count includes its priorities'.
                for key in {signal.name, ":".join(filter(None, [signal.name, signal.labels.get("direction")]))}:
                    levels[key] = max(levels.get(key, 0.0), float(signal.values[-1]))
            yield from _chosen(name, kind, things)


def _chosen(name: str, kind: _Kind, things: dict[str, dict[str, float]]) -> list[Thing]:
    """The busiest, in the order of their names, so that rows stay in their places."""
    if kind.ranked_by:
        load = {one: sum(levels.get(signal, 0) for signal in kind.ranked_by) for one, levels in things.items()}
        things = {one: things[one] for one in sorted(load, key=lambda one: -load[one])[:_MOST_THINGS] if load[one]}
    return [Thing(name, one, things[one]) for one in sorted(things, key=lambda one: (len(one), one))]
