"""Copies local files to a back end, several at once, as the throttle admits their bytes, and checks them on the way."""

import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from iostall.checkpoint.agent.throttle import Throttle
from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import Entry
from iostall.errors import DamageError
from iostall.storage.backend import Backend

# A failure loses every file that is half copied. So a further file begins only when those under way have at most
# this much sending left: large files that are slowly paced go one after another.
_BEGUN_SECONDS = 10.0
_POLL_SECONDS = 0.01


def copy_files(
    data: Path,
    files: dict[str, Entry],
    folder: Backend,
    throttle: Throttle,
    keep_alive: Callable[[], None],
    on_copied: Callable[[], None],
) -> None:
    """Copies the named files from ``data``. A name appears in ``folder`` only once its bytes match and are synced.

    The first failure ends the other copies too, and is raised when they have ended. ``keep_alive`` is called from
    the copying threads, one at a time, and may raise to abandon the copy.
    """
    _Copy(data, files, folder, throttle, keep_alive, on_copied).run()


class _AbandonedError(Exception):
    """The copy of another file has failed."""


class _Copy:
    def __init__(
        self,
        data: Path,
        files: dict[str, Entry],
        folder: Backend,
        throttle: Throttle,
        keep_alive: Callable[[], None],
        on_copied: Callable[[], None],
    ) -> None:
        self._data = data
        self._waiting = deque(files.items())
        self._folder = folder
        self._throttle = throttle
        self._keep_alive = keep_alive
        self._on_copied = on_copied
        self._begun: set[_PacedFile] = set()
        self._failures: list[BaseException] = []
        self._beginning = threading.Lock()
        self._reporting = threading.Lock()

    def run(self) -> None:
        with ThreadPoolExecutor(self._folder.files_at_once, "copy") as pool:
            for _ in range(min(self._folder.files_at_once, len(self._waiting))):
                pool.submit(self._copy_one_after_another)
        if self._failures:
            raise self._failures[0]

    def _copy_one_after_another(self) -> None:
        try:
            while begun := self._begin_next():
                name, file = begun
                try:
                    self._folder.write(name, file)
                finally:
                    self._begun.remove(file)
                    file.close()
                self._on_copied()
        except BaseException as error:
            self._failures.append(error)

    def _begin_next(self) -> "tuple[str, _PacedFile] | None":
        with self._beginning:
            while self._waiting and not self._failures:
                unsent_bytes = sum(file.unsent_bytes for file in list(self._begun))
                if unsent_bytes <= _BEGUN_SECONDS * self._throttle.granted_bytes_per_second:
                    name, entry = self._waiting.popleft()
                    file = _PacedFile(f"{self._data}/{name}", entry, self._throttle, self._report)
                    self._begun.add(file)
                    return name, file
                time.sleep(_POLL_SECONDS)
        return None

    def _report(self) -> None:
        if self._failures:
            raise _AbandonedError
        with self._reporting:
            self._keep_alive()


class _PacedFile:
    """A local file as a ``storage.backend.Source``."""

    def __init__(self, path: str, entry: Entry, throttle: Throttle, keep_alive: Callable[[], None]) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise DamageError(f"{path} is missing") from None
        self.size_bytes = entry.size_bytes
        self.mode = stat.S_IMODE(os.fstat(self._descriptor).st_mode)
        self._path = path
        self._expected_digest = entry.digest
        self._throttle = throttle
        self._keep_alive = keep_alive
        self._digests: dict[int, bytes] = {}  # by position
        self._counting = threading.Lock()
        self.unsent_bytes = entry.size_bytes

    def read_at(self, buffer: memoryview, position: int) -> None:
        for start in range(0, len(buffer), digest.PIECE_BYTES):
            block = buffer[start : start + digest.PIECE_BYTES]
            if os.preadv(self._descriptor, [block], position + start) != len(block):
                raise self._damage()
            found = digest.of_piece(block)
            if self._digests.setdefault(position + start, found) != found:  # either reading may have been sent
                raise self._damage()

    def admit(self, most_bytes: int) -> int:
        size_bytes = self._throttle.admit(most_bytes, self._keep_alive)
        with self._counting:
            self.unsent_bytes = max(0, self.unsent_bytes - size_bytes)
        return size_bytes

    def slow_down(self) -> None:
        self._throttle.slow_down()

    def verify(self) -> None:
        if digest.combined(found for _, found in sorted(self._digests.items())) != self._expected_digest:
            raise self._damage()

    def before_publish(self) -> None:
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self._keep_alive()  # raises in a flush that was stuck and has been replaced

    def close(self) -> None:
        os.close(self._descriptor)

    def _damage(self) -> DamageError:
        return DamageError(f"{self._path} has changed or is damaged")
