"""Copies one local file to shared storage, piece by piece as the throttle admits them, and checks it on the way."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from iostall.checkpoint.agent.throttle import Throttle
from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import Entry
from iostall.errors import DamageError
from iostall.storage.backend import Backend


def copy_file(
    path: Path, entry: Entry, folder: Backend, name: str, throttle: Throttle, keep_alive: Callable[[], None]
) -> None:
    """The name appears in ``folder`` only once the bytes match ``entry`` and are synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    try:
        folder.write(name, _PacedFile(path, descriptor, entry, throttle, keep_alive))
    finally:
        os.close(descriptor)


class _PacedFile:
    """A local file as a ``storage.backend.Source``."""

    def __init__(
        self, path: Path, descriptor: int, entry: Entry, throttle: Throttle, keep_alive: Callable[[], None]
    ) -> None:
        self.size_bytes = entry.size_bytes
        self.mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
        self._path = path
        self._descriptor = descriptor
        self._expected_digest = entry.digest
        self._throttle = throttle
        self._keep_alive = keep_alive
        self._running = digest.Running()
        self._position = 0

    def read_piece(self, buffer: memoryview) -> int:
        piece = buffer[: min(self._throttle.piece_bytes(), self.size_bytes - self._position)]
        if os.preadv(self._descriptor, [piece], self._position) != len(piece):
            return 0
        self._running.add(piece)
        self._throttle.admit(len(piece), self._keep_alive)
        self._position += len(piece)
        return len(piece)

    def verify(self) -> None:
        if self._running.digest() != self._expected_digest:
            raise DamageError(f"{self._path} has changed or is damaged")

    def before_publish(self) -> None:
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self._keep_alive()  # raises in a thread that was stuck and has been replaced
