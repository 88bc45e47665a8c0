"""Copies one file to shared storage, piece by piece as the throttle admits them, and checks it on the way."""

import fcntl
import mmap
import os
import queue
import stat
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from iostall.checkpoint.agent.throttle import Throttle
from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import Entry
from iostall.checkpoint.store.shared import OURS
from iostall.errors import DamageError
from iostall.system.durable import ALIGNMENT_BYTES, open_direct, write_fully

_DEPTH = 4


class Copier:
    def __init__(self, throttle: Throttle, folder: Path, keep_alive: Callable[[], None]) -> None:
        self._throttle, self._folder, self._keep_alive = throttle, folder, keep_alive
        self._buffers: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for _ in range(_DEPTH):
            self._buffers.put(memoryview(mmap.mmap(-1, digest.PIECE_BYTES, mmap.MAP_PRIVATE)))

    def copy(self, source: Path, name: str, entry: Entry) -> None:
        """The name appears only once the bytes are right and synced. Each try has a file of its own."""
        temporary, target = self._folder / f"{OURS}part-{os.urandom(6).hex()}", self._folder / name
        try:
            reading = os.open(source, os.O_RDONLY)
        except FileNotFoundError:
            raise DamageError(f"{source} is missing") from None
        try:
            self._fill(reading, temporary, source, entry)
            self._keep_alive()
            if target.parent != self._folder:
                target.parent.mkdir(parents=True, exist_ok=True)
            os.rename(temporary, target)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        finally:
            os.close(reading)

    def _fill(self, reading: int, temporary: Path, source: Path, entry: Entry) -> None:
        flags, mode = os.O_WRONLY | os.O_CREAT, stat.S_IMODE(os.fstat(reading).st_mode) | stat.S_IWUSR
        writing, running, position = open_direct(temporary, flags, mode), digest.Running(), 0
        writes: deque[Future[None]] = deque()
        try:
            with ThreadPoolExecutor(_DEPTH) as pool:
                while position < entry.size_bytes:
                    wanted, buffer = min(self._throttle.piece_bytes(), entry.size_bytes - position), self._buffers.get()
                    piece = buffer[:wanted]
                    if os.preadv(reading, [piece], position) != wanted:
                        break
                    running.add(piece)
                    self._throttle.admit(wanted, self._keep_alive)
                    while writes and (writes[0].done() or wanted % ALIGNMENT_BYTES):
                        writes.popleft().result()
                    if wanted % ALIGNMENT_BYTES:  # the last piece
                        fcntl.fcntl(writing, fcntl.F_SETFL, fcntl.fcntl(writing, fcntl.F_GETFL) & ~os.O_DIRECT)
                    writes.append(pool.submit(self._write, writing, piece, position, buffer))
                    position += wanted
            for write in writes:
                write.result()
            if running.digest() != entry.digest:
                raise DamageError(f"{source} has changed or is damaged")
            os.fsync(writing)
            os.posix_fadvise(reading, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(writing)

    def _write(self, descriptor: int, piece: memoryview, position: int, buffer: memoryview) -> None:
        try:
            write_fully(descriptor, piece, position)
            if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:  # pace the network, not the page cache
                os.fdatasync(descriptor)
        finally:
            self._buffers.put(buffer)
