"""Writes files and syncs them: a checkpoint, the dataset before the trials, or many small ones."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable

from iostall.bench.load import page_cache
from iostall.bench.load.client import Lane
from iostall.bench.load.layout import Extent, file_path
from iostall.recording.schema import Operation
from iostall.system.durable import sync_folder, write_fully

_UNSYNCED_BYTES = 64 << 20
SMALL_FILES_KEPT, _CYCLES_PER_LISTING = 16, 16


class Writer:
    """The threads of one client share it."""

    def __init__(self, folder: str, request_bytes: int, direct: bool) -> None:
        self._folder, self._request_bytes, self._direct = folder, request_bytes, direct
        self.sizes: dict[int, int] = {}  # of the files that one lane wrote whole, or until it was stopped

    def write(self, extents: list[Extent], lane: Lane) -> None:
        folders: set[str] = set()
        for extent in extents:
            if not lane.client.stopping.is_set():
                self._write_extent(extent, lane, folders)
        for folder in folders:
            lane.begin(Operation.SYNC, folder)
            sync_folder(folder)
            lane.end()

    def _write_extent(self, extent: Extent, lane: Lane, folders: set[str]) -> None:
        path, end, descriptor, unsynced = file_path(self._folder, extent.file), extent.offset + extent.size_bytes, -1, 0
        for position in range(extent.offset, end, self._request_bytes):
            length = min(self._request_bytes, end - position)
            data = lane.fresh_data(length)
            if not lane.may_go(length):
                break
            lane.begin(Operation.WRITE, path)
            if descriptor < 0:
                descriptor = self._create(path, folders)
            write_fully(descriptor, data, position)
            unsynced += length
            # A pace is for what reaches the network, not for what enters the page cache.
            if not self._direct and (lane.client.pacer.is_limited or unsynced >= _UNSYNCED_BYTES):
                os.fdatasync(descriptor)
                unsynced = 0
            lane.end(length)
            self.sizes[extent.file] = position + length
        if descriptor >= 0:
            lane.begin(Operation.SYNC, path)
            os.fsync(descriptor)
            page_cache.evict(descriptor)
            os.close(descriptor)
            lane.end()

    def _create(self, path: str, folders: set[str]) -> int:
        if (parent := os.path.dirname(path)) not in folders:
            _make_folders(self._folder, parent)
            folders.add(parent)
        return os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if self._direct else 0), 0o600)


def churn_small_files(folder: str, name: str, size_bytes: int, lane: Lane) -> None:
    """Each of creating, looking up, reading, removing and listing counts as one operation."""

    def create(path: str) -> None:
        with open(path, "xb", buffering=0) as file:
            write_fully(file.fileno(), lane.fresh_data(size_bytes), 0)
            os.fsync(file.fileno())

    def read(path: str) -> None:
        with open(path, "rb", buffering=0) as file:
            page_cache.evict(file.fileno())
            file.readinto(lane.buffer)

    living: deque[str] = deque()
    for cycle in itertools.count():
        living.append(f"{folder}/{name}-{cycle}")
        steps: list[tuple[Callable[[str], object], str]] = [(_make_folders, folder)] * (cycle == 0) + [
            (create, living[-1]),
            (os.stat, living[0]),
            (read, living[0]),
        ]
        steps += [(os.unlink, living.popleft())] if len(living) > SMALL_FILES_KEPT else []
        steps += [(os.listdir, folder)] * (cycle % _CYCLES_PER_LISTING == 1)
        for step, path in steps:
            if not lane.may_go(size_bytes):
                return
            lane.begin(Operation.METADATA, path)
            step(path)
            lane.end(size_bytes if step in (create, read) else 0)


def _make_folders(*folders: str) -> None:
    """Never their parents: a scratch folder that has been swept away must not come back."""
    for folder in folders:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
