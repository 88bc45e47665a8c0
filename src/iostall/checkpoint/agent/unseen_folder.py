"""The hidden folder in which a push is assembled. Any call here may hang.

Nobody reads it before it is renamed. So a small file, for which a rename costs about as much as the write, is written
under its own name. That name therefore proves nothing to a later attempt.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import Attributes, Entry
from iostall.storage.attributes import opened_folder, set_time
from iostall.storage.backend import Source
from iostall.storage.direct_writes import SMALL_BYTES
from iostall.storage.files import FileBackend
from iostall.system.durable import write_fully


class UnseenFolder(FileBackend):
    """It gives a small file its time as it writes it, which spares the storage a look-up."""

    def __init__(self, path: Path, attributes: dict[str, Attributes]) -> None:
        super().__init__(path)
        self.dated: set[str] = set()  # the files that have their times
        self._attributes = attributes
        self._descriptor = -1

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Small files can be written only inside this block."""
        with opened_folder(self.path) as self._descriptor:
            yield

    def write(self, key: str, source: Source) -> None:
        """A stuck attempt that wakes up does no harm: it writes the same verified bytes, and removes nothing."""
        if source.size_bytes > SMALL_BYTES:
            super().write(key, source)
            return
        content = memoryview(bytearray(source.size_bytes))
        source.read_at(content, 0)
        source.verify()
        source.before_publish()
        descriptor = self._open_to_write(key, source.mode | stat.S_IWUSR)
        try:
            position = 0
            while position < len(content):
                if position:
                    os.fdatasync(descriptor)  # pace the network, not the page cache
                size_bytes = source.admit(len(content) - position)
                write_fully(descriptor, content[position : position + size_bytes], position)
                position += size_bytes
            os.fsync(descriptor)
            if key in self._attributes:
                set_time(descriptor, self._attributes[key].mtime_ns)
                self.dated.add(key)
        finally:
            os.close(descriptor)

    def holds(self, key: str, entry: Entry) -> bool:
        """Whether an earlier attempt has left this file whole. If so, its content is durable."""
        found = self.find(key)
        if found is None or found.size_bytes != entry.size_bytes:
            return False
        if entry.size_bytes > SMALL_BYTES:
            return True
        with open(self.path / key, "rb") as file:
            os.fsync(file.fileno())
            # After a failed sync, the page cache may show bytes that the storage never got.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return digest.of_bytes(file.read()) == entry.digest

    def _open_to_write(self, key: str, mode: int) -> int:
        flags = os.O_WRONLY | os.O_CREAT
        try:
            return os.open(key, flags, mode, dir_fd=self._descriptor)
        except FileNotFoundError:
            if "/" not in key or not self.path.exists():
                raise
            (self.path / key).parent.mkdir(parents=True, exist_ok=True)
            return os.open(key, flags, mode, dir_fd=self._descriptor)
