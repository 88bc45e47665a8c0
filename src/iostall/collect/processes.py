"""Keeps track of which processes belong to the job, and of their threads."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from iostall.errors import FormatError
from iostall.formats import keyed, proc_stat
from iostall.system import deadline
from iostall.system.procfs import KernelFile

_RESCAN_SECONDS = 2.0
_MOST_PROBES = 64
_KERNEL_THREADS_PARENT = "kthreadd"


@dataclass
class Process:
    pid: int
    parent: "Process | None"
    tids: set[int] = field(default_factory=set)


class ProcessTree:
    """The descendants of ``root``, parents first. Other threads may read ``job`` and ``others`` by copy.

    A job that is already running has no such root. ``adopts`` then picks its processes, by pid and parent's pid.
    """

    def __init__(
        self, proc: Path, root: int | None, adopts: Callable[[int, int], bool] = lambda pid, parent: False
    ) -> None:
        self.job: dict[int, Process] = {}
        self.others: dict[int, None] = {}  # in order of arrival
        self._proc = proc
        self._root = root
        self._adopts = adopts
        self._ignored = set() if root is None else {root}
        self._kernel_parent = -1
        self._loadavg = KernelFile(proc / "loadavg")
        self._newest_id = 0
        self._next_scan = 0.0

    def ignore(self, pids: list[int]) -> None:
        self._ignored.update(pids)

    def refresh(self) -> None:
        """Pids are assigned in order, so only the new ones need a check. A rare full scan catches the rest."""
        self._leave_out(deadline.running_pids.copy())
        before = self._newest_id
        self._newest_id = int(self._loadavg.head().split()[-1])
        if time.monotonic() >= self._next_scan:
            self._scan()
        elif 0 <= self._newest_id - before <= _MOST_PROBES:
            for task in range(before + 1, self._newest_id + 1):
                self._probe(task)
        else:
            self._next_scan = min(self._next_scan, time.monotonic() + 0.1)

    def thread_ended(self, process: Process, tid: int) -> None:
        process.tids.discard(tid)
        if not process.tids:
            self.job.pop(process.pid, None)

    def _leave_out(self, pids: set[int]) -> None:
        """Drops the programs that sources run. They are the root's children too, and may have been added to the job."""
        if not pids.isdisjoint(self.job):
            for process in list(self.job.values()):
                if process.pid in pids or (process.parent and process.parent.pid in pids):
                    pids.add(self.job.pop(process.pid).pid)
        self._ignored |= pids

    def _scan(self) -> None:
        self._next_scan = time.monotonic() + _RESCAN_SECONDS
        pids = {int(name) for name in os.listdir(self._proc) if name.isdecimal()}
        self._ignored &= pids
        for known in (self.job, self.others):
            for pid in known.keys() - pids:
                del known[pid]
        for pid in sorted(pids - self.job.keys() - self.others.keys() - self._ignored):
            self._add(pid)
        for process in list(self.job.values()):
            try:
                process.tids = set(map(int, os.listdir(f"{self._proc}/{process.pid}/task")))
            except OSError:
                del self.job[process.pid]

    def _probe(self, task: int) -> None:
        try:
            (pid,) = keyed.parse(KernelFile(f"{self._proc}/{task}/status").head(), ("Tgid",))
        except (OSError, FormatError):
            return  # gone already
        if pid == task and pid not in self.job:
            self.others.pop(pid, None)
            self._add(pid)
        elif pid in self.job:
            self.job[pid].tids.add(task)

    def _add(self, pid: int) -> None:
        if pid in self.job or pid in self.others or pid in self._ignored:
            return
        try:
            name, parent, _ = proc_stat.parse_process(KernelFile(f"{self._proc}/{pid}/stat").head())
        except (OSError, FormatError):
            return
        if parent:
            self._add(parent)  # after the ids wrap, a parent's may be the higher one
        elif name == _KERNEL_THREADS_PARENT:
            self._kernel_parent = pid
        if self._kernel_parent in (pid, parent):
            self._ignored.add(pid)
        elif parent == self._root or parent in self.job or self._adopts(pid, parent):
            self.job[pid] = Process(pid, self.job.get(parent), {pid})
        else:
            self.others[pid] = None
