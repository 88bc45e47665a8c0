"""The calling thread's own CPU time, run-queue delay and I/O, read in a few microseconds."""

from __future__ import annotations

import io
import os
import threading
from time import thread_time_ns

# Events begin and end in bursts: a step, then a wait, then a fetch. One reading serves a whole burst.
_TIMES_FRESH_NS = 40_000  # less than any wait for a disk
_TRAFFIC_FRESH_NS = 200_000


class ThreadCounters:
    """The counters of one thread. Only that thread may create and read them."""

    def __init__(self) -> None:
        self.tid = threading.get_native_id()
        self._schedstat = self._open("schedstat")
        self._io = self._open("io")
        # Reading these files counts as I/O too, so it is subtracted.
        self._own_reads = 0
        self._own_bytes = 0
        self._times_at = 0
        self._cpu = 0
        self._off_cpu = 0
        self._delay = 0
        self._traffic_at = 0
        self._traffic = (0, 0, 0)

    def __del__(self) -> None:
        for file in (self._schedstat, self._io):
            try:
                if file:
                    file.close()
            except OSError:
                pass

    @property
    def has_run_queue(self) -> bool:
        return self._schedstat is not None

    def times(self, now_ns: int) -> tuple[int, int]:
        """Nanoseconds on a CPU, and runnable but waiting for one."""
        elapsed = now_ns - self._times_at
        if elapsed < _TIMES_FRESH_NS:
            return self._cpu + elapsed, self._delay
        self._cpu = thread_time_ns()
        self._times_at = now_ns
        if now_ns - self._cpu - self._off_cpu > _TIMES_FRESH_NS and self._schedstat:  # else it cannot have queued
            self._delay = int(self._read(self._schedstat).split()[1])
            self._off_cpu = now_ns - self._cpu
        return self._cpu, self._delay

    def traffic(self, now_ns: int) -> tuple[int, int, int]:
        """Bytes read, read calls and bytes written, cached or not. Mapped files are not counted."""
        if now_ns - self._traffic_at >= _TRAFFIC_FRESH_NS and self._io:
            own_bytes = self._own_bytes
            own_reads = self._own_reads
            fields = self._read(self._io).split(None, 6)
            self._traffic_at = now_ns
            self._traffic = int(fields[1]) - own_bytes, int(fields[5]) - own_reads, int(fields[3])
        return self._traffic

    def _read(self, file: io.FileIO) -> bytes:
        data = os.pread(file.fileno(), 256, 0)
        self._own_reads += 1
        self._own_bytes += len(data)
        return data

    @staticmethod
    def _open(name: str) -> io.FileIO | None:
        try:
            return io.FileIO(f"/proc/thread-self/{name}")
        except OSError:
            return None
