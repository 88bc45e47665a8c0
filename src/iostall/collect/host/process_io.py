"""The I/O and CPU time of the job's processes and of others, from /proc/PID/io and stat.

A parent inherits the counters of each child that it reaps. So the sum over a rank's living processes rises
steadily as workers come and go, and that sum is what is recorded. Reads through FUSE do not raise ``read_bytes``,
and reads of mapped files do not raise ``rchar``.
"""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

from iostall.collect.host.source import Source
from iostall.collect.mounts import Mounts
from iostall.collect.processes import Process, ProcessTree
from iostall.errors import FormatError
from iostall.formats import proc_stat
from iostall.recording.writer import PartWriter
from iostall.system.procfs import KernelFile, read_optional

_SCANNED_PER_SAMPLE = 12  # processes that are not known to be busy are read in rotation
_MOST_BUSY = 12
_BUSY_BYTES = 256 * 1024
_BUSY_TICKS = 10
_QUIET_SAMPLES = 20  # samples for which a process still counts as busy after it has gone quiet
_READINGS_PER_STAT = 16  # only stat has the CPU time of reaped children
_TICK_NS = 10_000_000
_Key = tuple[str, int]


class _Counters:
    """The process's CPU clock is far cheaper to read than its files, and says whether they can have changed."""

    def __init__(self, proc: Path, pid: int) -> None:
        self._folder = f"{proc}/{pid}"
        self._clock = ~pid << 3 | 2  # the process's CPU clock, as clock_getcpuclockid computes it
        self._io: KernelFile | None = None
        self._cpu_ns = -1
        self._children_ticks = 0
        self._readings = 0
        self._values: tuple[int, ...] = ()

    def read(self, keep_open: bool) -> tuple[int, ...]:
        cpu_ns = time.clock_gettime_ns(self._clock)
        if cpu_ns != self._cpu_ns:
            file = self._io or KernelFile(f"{self._folder}/io")
            io = file.head().split()
            self._io = file if keep_open else None
            if self._readings % _READINGS_PER_STAT == 0:
                ticks = proc_stat.parse_process(KernelFile(f"{self._folder}/stat").head())[2]
                self._children_ticks = ticks - cpu_ns // _TICK_NS
            self._cpu_ns = cpu_ns
            self._readings += 1
            self._values = int(io[1]), int(io[3]), int(io[9]), int(io[11]), cpu_ns // _TICK_NS + self._children_ticks
        return self._values


class ProcessIo(Source):
    table = "processes"
    columns = ("rchar", "wchar", "read_bytes", "write_bytes", "cpu_ticks")
    is_sparse = True

    def __init__(
        self, proc: Path, tree: ProcessTree, owner_of: Callable[[Process], int], mounts: Mounts, writer: PartWriter
    ) -> None:
        self._proc = proc
        self._tree = tree
        self._owner_of = owner_of
        self._mounts = mounts
        self._writer = writer
        self._counters: dict[int, _Counters] = {}
        self._last: dict[int, tuple[int, ...]] = {}
        self._busy: dict[int, int] = {}  # by pid: the quiet samples left before it no longer counts as busy
        self._rotation: deque[int] = deque()
        self._forbidden: set[int] = set()
        self._uses: dict[int, set[int]] = {}
        self._bursts: Counter[int] = Counter()
        self._has_noted_forbidden = False

    def read(self) -> dict[_Key, tuple[int, ...]]:
        job = self._tree.job.copy()
        owners = {pid: self._owner_of(process) for pid, process in job.items()}
        ranks: dict[int, list[tuple[int, ...]]] = {}
        result: dict[_Key, tuple[int, ...]] = {}
        untraced = [pid for pid, owner in owners.items() if not owner]
        for pid, owner in owners.items():
            if owner and (counters := self._read(pid)):
                ranks.setdefault(owner, []).append(counters)
        for pid in dict.fromkeys((*untraced, *self._busy, *self._next_in_rotation(job))):
            counters = None if owners.get(pid) else self._read(pid)
            if counters is None:
                self._busy.pop(pid, None)
            elif self._is_busy(pid, counters) or pid in job:
                result["job" if pid in job else "other", pid] = counters
        result.update({("rank", owner): tuple(map(sum, zip(*rows, strict=True))) for owner, rows in ranks.items()})
        return result

    def describe(self, key: _Key) -> dict[str, object]:
        group, number = key
        if group == "rank":
            return {"name": "rank", "group": group, "owner": number}
        return {"name": read_optional(f"{self._proc}/{number}/comm"), "group": group, "pid": number}

    def _read(self, pid: int) -> tuple[int, ...] | None:
        try:
            counters = self._counters.get(pid)
            if counters is None:
                counters = _Counters(self._proc, pid)
                self._counters[pid] = counters
            return counters.read(keep_open=pid in self._tree.job or pid in self._busy)
        except PermissionError:
            self._forbidden.add(pid)
            if not self._has_noted_forbidden and pid in self._tree.others:
                self._has_noted_forbidden = True
                self._writer.note(
                    "limit",
                    storage_only=True,
                    text="the I/O of some other processes may not be read, and shows only in the device counters",
                )
        except (OSError, FormatError, IndexError):
            self._counters.pop(pid, None)  # it has ended
        return None

    def _next_in_rotation(self, job: dict[int, Process]) -> list[int]:
        if not self._rotation:
            others = self._tree.others.copy()
            alive = {*others, *job}
            self._counters = {pid: counters for pid, counters in self._counters.items() if pid in alive}
            self._forbidden &= alive
            for pid in self._last.keys() - alive:
                del self._last[pid], self._bursts[pid]
                self._uses.pop(pid, None)
            self._rotation.extend(pid for pid in reversed(others) if pid not in self._forbidden)
        return [self._rotation.popleft() for _ in range(min(_SCANNED_PER_SAMPLE, len(self._rotation)))]

    def _is_busy(self, pid: int, counters: tuple[int, ...]) -> bool:
        before = self._last.get(pid, counters)
        self._last[pid] = counters
        moved = max(now - then for now, then in zip(counters[:4], before, strict=False))
        if moved >= _BUSY_BYTES:
            self._bursts[pid] += 1
            if self._bursts[pid].bit_count() == 1:  # listing descriptors is costly, so only at powers of two
                self._note_mounts(pid)
        if moved >= _BUSY_BYTES or counters[4] - before[4] >= _BUSY_TICKS:
            if pid in self._busy or len(self._busy) < _MOST_BUSY:
                self._busy[pid] = _QUIET_SAMPLES
        elif pid in self._busy:
            self._busy[pid] -= 1
            if not self._busy[pid]:
                del self._busy[pid]
        return pid in self._busy

    def _note_mounts(self, pid: int) -> None:
        known = self._uses.setdefault(pid, set())
        with contextlib.suppress(OSError):
            for target in {self._mounts.target(mount) for mount, _ in self._mounts.open_files(pid)} - known:
                known.add(target)
                self._writer.note("uses", pid=pid, target=target)
