"""Writes files and syncs them: a checkpoint, the dataset before the trials, or many small ones."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable

from iostall.bench.load import page_cache
from iostall.bench.load.client import Worker
from iostall.bench.load.layout import Extent, file_path
from iostall.recording.schema import Operation
from iostall.system.durable import sync_folder, write_fully

_UNSYNCED_BYTES = 64 << 20
SMALL_FILES_KEPT = 16
_CYCLES_PER_LISTING = 16


class Writer:
    """Writes and syncs files. The threads of one client share it."""

    def __init__(self, folder: str, request_bytes: int, direct: bool) -> None:
        self._folder = folder
        self._request_bytes = request_bytes
        self._direct = direct
        self.sizes: dict[int, int] = {}  # of the files that one worker wrote whole, or until it was stopped

    def write(self, extents: list[Extent], worker: Worker) -> None:
        folders: set[str] = set()
        for extent in extents:
            if not worker.client.stopping.is_set():
                self._write_extent(extent, worker, folders)
        for folder in folders:
            worker.begin(Operation.SYNC, folder)
            sync_folder(folder)
            worker.end()

    def _write_extent(self, extent: Extent, worker: Worker, folders: set[str]) -> None:
        path = file_path(self._folder, extent.file)
        end = extent.offset + extent.size_bytes
        descriptor = -1
        unsynced = 0
        for position in range(extent.offset, end, self._request_bytes):
            length = min(self._request_bytes, end - position)
            data = worker.fresh_data(length)
            if not worker.wait_for_turn(length):
                break
            worker.begin(Operation.WRITE, path)
            if descriptor < 0:
                descriptor = self._create(path, folders)
            write_fully(descriptor, data, position)
            unsynced += length
            # A rate limit must apply to what reaches the network, not to what enters the page cache.
            if not self._direct and (worker.client.pacer.is_limited or unsynced >= _UNSYNCED_BYTES):
                os.fdatasync(descriptor)
                unsynced = 0
            worker.end(length)
            self.sizes[extent.file] = position + length
        if descriptor >= 0:
            worker.begin(Operation.SYNC, path)
            os.fsync(descriptor)
            page_cache.evict(descriptor)
            os.close(descriptor)
            worker.end()

    def _create(self, path: str, folders: set[str]) -> int:
        parent = os.path.dirname(path)
        if parent not in folders:
            _make_folders(self._folder, parent)
            folders.add(parent)
        return os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if self._direct else 0), 0o600)


def churn_small_files(folder: str, name: str, size_bytes: int, worker: Worker) -> None:
    """Each of creating, looking up, reading, removing and listing counts as one operation."""

    def create(path: str) -> None:
        with open(path, "xb", buffering=0) as file:
            write_fully(file.fileno(), worker.fresh_data(size_bytes), 0)
            os.fsync(file.fileno())

    def read(path: str) -> None:
        with open(path, "rb", buffering=0) as file:
            page_cache.evict(file.fileno())
            file.readinto(worker.buffer)

    living: deque[str] = deque()
    for cycle in itertools.count():
        living.append(f"{folder}/{name}-{cycle}")
        steps: list[tuple[Callable[[str], object], str]] = []
        if cycle == 0:
            steps.append((_make_folders, folder))
        steps += [(create, living[-1]), (os.stat, living[0]), (read, living[0])]
        if len(living) > SMALL_FILES_KEPT:
            steps.append((os.unlink, living.popleft()))
        if cycle % _CYCLES_PER_LISTING == 1:
            steps.append((os.listdir, folder))
        for step, path in steps:
            if not worker.wait_for_turn(size_bytes):
                return
            worker.begin(Operation.METADATA, path)
            step(path)
            worker.end(size_bytes if step in (create, read) else 0)


def _make_folders(*folders: str) -> None:
    """Create the folders but never their parents, so that a scratch folder stays removed after the cleanup."""
    for folder in folders:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
