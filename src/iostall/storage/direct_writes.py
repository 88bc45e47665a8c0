"""Writes a file piece by piece, past the page cache where possible, with several writes in flight."""

import fcntl
import mmap
import os
import queue
import stat
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from iostall.storage.backend import Source
from iostall.system.durable import ALIGNMENT_BYTES, open_direct, write_fully

_WRITES_IN_FLIGHT = 4
_BUFFER_BYTES = 4 << 20


class DirectWriter:
    """It keeps its page-aligned buffers from one file to the next, and writes one file at a time."""

    def __init__(self) -> None:
        self._buffers: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for _ in range(_WRITES_IN_FLIGHT):
            self._buffers.put(memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)))

    def write(self, path: Path, source: Source) -> None:
        """On return, the file's content is verified and synced."""
        descriptor = open_direct(path, os.O_WRONLY | os.O_CREAT, source.mode | stat.S_IWUSR)
        try:
            self._write_pieces(descriptor, source)
            source.verify()
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _write_pieces(self, descriptor: int, source: Source) -> None:
        writes: deque[Future[None]] = deque()
        position = 0
        with ThreadPoolExecutor(_WRITES_IN_FLIGHT) as pool:
            while position < source.size_bytes:
                buffer = self._buffers.get()
                try:
                    size_bytes = source.read_piece(buffer)
                    # Direct I/O cannot write an unaligned piece, such as the last. The writes before it end first.
                    is_unaligned = size_bytes % ALIGNMENT_BYTES != 0
                    while writes and (writes[0].done() or is_unaligned):
                        writes.popleft().result()
                    if is_unaligned:
                        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT)
                except BaseException:
                    self._buffers.put(buffer)
                    raise
                if not size_bytes:
                    self._buffers.put(buffer)
                    break
                writes.append(pool.submit(self._write_piece, descriptor, buffer, size_bytes, position))
                position += size_bytes
        for write in writes:
            write.result()

    def _write_piece(self, descriptor: int, buffer: memoryview, size_bytes: int, position: int) -> None:
        try:
            write_fully(descriptor, buffer[:size_bytes], position)
            if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:  # pace the network, not the page cache
                os.fdatasync(descriptor)
        finally:
            self._buffers.put(buffer)
