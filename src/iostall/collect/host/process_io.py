"""The I/O and CPU time of the job's processes and of others, from /proc/PID/io and stat.

A parent inherits the counters of each child that it reaps. So the sum over a rank's living processes runs
on smoothly as workers come and go, and that sum is what is recorded. FUSE leaves ``read_bytes`` still,
and mapped files leave ``rchar`` still.
"""

import contextlib
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

from iostall.collect.mounts import Mounts
from iostall.collect.processes import Process, ProcessTree
from iostall.collect.procfs import KernelFile, read_optional
from iostall.errors import FormatError
from iostall.formats import proc_stat
from iostall.recording.writer import PartWriter

_SCANNED_PER_SAMPLE = 12  # of the processes that are not known to be busy, in turn
_MOST_BUSY = 12
_BUSY_BYTES, _BUSY_TICKS = 256 * 1024, 10
_PATIENCE = 20  # samples for which a quiet process stays among the busy
_Key = tuple[str, int]


class _Counters:
    def __init__(self, proc: Path, pid: int) -> None:
        self._io, self._stat = KernelFile(f"{proc}/{pid}/io"), KernelFile(f"{proc}/{pid}/stat")

    def read(self) -> tuple[int, ...]:
        io = self._io.head().split()
        return int(io[1]), int(io[3]), int(io[9]), int(io[11]), proc_stat.parse_process(self._stat.head())[2]


class ProcessIo:
    table = "processes"
    columns = ("rchar", "wchar", "read_bytes", "write_bytes", "cpu_ticks")

    def __init__(
        self, proc: Path, tree: ProcessTree, owner_of: Callable[[Process], int], mounts: Mounts, writer: PartWriter
    ) -> None:
        self._proc, self._tree, self._owner_of, self._mounts, self._writer = (proc, tree, owner_of, mounts, writer)
        self._open: dict[int, _Counters] = {}
        self._last: dict[int, tuple[int, ...]] = {}
        self._busy: dict[int, int] = {}  # samples of patience left
        self._turn: deque[int] = deque()
        self._forbidden: set[int] = set()
        self._uses: dict[int, set[int]] = {}
        self._bursts: Counter[int] = Counter()
        self._has_noted_forbidden = False

    def read(self) -> dict[_Key, tuple[int, ...]]:
        job = self._tree.job.copy()
        owners = {pid: self._owner_of(process) for pid, process in job.items()}
        self._open = {pid: self._open.get(pid) or _Counters(self._proc, pid) for pid in (*job, *self._busy)}
        ranks: dict[int, list[tuple[int, ...]]] = {}
        result: dict[_Key, tuple[int, ...]] = {}
        untraced = [pid for pid, owner in owners.items() if not owner]
        for pid, owner in owners.items():
            if owner and (counters := self._read(pid)):
                ranks.setdefault(owner, []).append(counters)
        for pid in dict.fromkeys((*untraced, *self._busy, *self._next_in_turn(untraced))):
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
            return (self._open.get(pid) or _Counters(self._proc, pid)).read()
        except PermissionError:
            self._forbidden.add(pid)
            if not self._has_noted_forbidden and pid in self._tree.others:
                self._has_noted_forbidden = True
                self._writer.note(
                    "limit",
                    text="the I/O of some other processes may not be read, and shows only in the device counters",
                )
        except (OSError, FormatError, IndexError):
            pass  # it has ended
        return None

    def _next_in_turn(self, untraced: list[int]) -> list[int]:
        if not self._turn:
            others = self._tree.others.copy()
            alive = {*others, *untraced}
            self._forbidden &= alive
            for pid in self._last.keys() - alive:
                del self._last[pid], self._bursts[pid]
                self._uses.pop(pid, None)
            self._turn.extend(pid for pid in reversed(others) if pid not in self._forbidden)
        return [self._turn.popleft() for _ in range(min(_SCANNED_PER_SAMPLE, len(self._turn)))]

    def _is_busy(self, pid: int, counters: tuple[int, ...]) -> bool:
        before, self._last[pid] = self._last.get(pid, counters), counters
        moved = max(now - then for now, then in zip(counters[:4], before, strict=False))
        if moved >= _BUSY_BYTES:
            self._bursts[pid] += 1
            if self._bursts[pid].bit_count() == 1:  # listing descriptors is dear, so ever more rarely
                self._note_mounts(pid)
        if moved >= _BUSY_BYTES or counters[4] - before[4] >= _BUSY_TICKS:
            if pid in self._busy or len(self._busy) < _MOST_BUSY:
                self._busy[pid] = _PATIENCE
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
