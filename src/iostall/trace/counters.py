"""The calling thread's own CPU time, run-queue delay and I/O, read in a few microseconds."""

from __future__ import annotations

import io
import os
import threading
from time import thread_time_ns


class ThreadCounters:
    """Must be made and read in the thread that it describes."""

    def __init__(self) -> None:
        self.tid = threading.get_native_id()
        self._schedstat = self._open("schedstat")
        self._io = self._open("io")
        self._own_reads = self._own_bytes = 0  # reading these files counts as I/O too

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

    def times(self) -> tuple[int, int]:
        """Nanoseconds on a CPU, and runnable but waiting for one."""
        delay = int(self._read(self._schedstat).split()[1]) if self._schedstat else 0
        return thread_time_ns(), delay

    def traffic(self) -> tuple[int, int, int]:
        """Bytes read, read calls and bytes written, cached or not. Mapped files are not counted."""
        if not self._io:
            return 0, 0, 0
        own_bytes, own_reads = self._own_bytes, self._own_reads
        fields = self._read(self._io).split(None, 6)
        return int(fields[1]) - own_bytes, int(fields[5]) - own_reads, int(fields[3])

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
