"""The dataset's load: whole files in shuffled order, or requests at random."""

import bisect
import errno
import itertools
import os
import time

from iostall.bench.config import Dataset
from iostall.bench.load import page_cache
from iostall.bench.load.client import Worker, aligned
from iostall.bench.load.layout import Extent, file_path
from iostall.recording.schema import Operation
from iostall.system.durable import write_fully

_MAX_OPEN_FILES = 512
_CACHE_SAMPLE = 16  # of random requests, one in so many is looked up in the page cache


class Reader:
    """Reads the dataset. The threads of one client share it."""

    def __init__(self, folder: str, sizes: list[int], dataset: Dataset) -> None:
        self._folder = folder
        self._sizes = sizes
        self._dataset = dataset
        self._request_bytes = aligned(dataset.request_bytes)
        self._buffered = dataset.cache != "direct"
        self._flags = os.O_RDWR if dataset.write_share else os.O_RDONLY
        if not self._buffered:
            self._flags |= os.O_DIRECT
        self._ends = list(itertools.accumulate(-(-size // self._request_bytes) for size in sizes))
        self._open: dict[int, int] = {}

    def set_cache(self, extents: list[Extent], worker: Worker) -> None:
        """Evict the extents, and for a warm cache read them again, so that each trial starts from the same state."""
        for file, offset, size in extents:
            worker.begin(Operation.METADATA, file_path(self._folder, file))
            descriptor = os.open(worker.path, os.O_RDONLY)
            page_cache.evict(descriptor, offset, size)
            worker.end()
            if self._dataset.cache == "warm":
                for position in range(offset, offset + size, self._request_bytes):
                    if worker.wait_for_turn(self._request_bytes):
                        worker.begin(Operation.READ, worker.path)
                        worker.end(os.preadv(descriptor, [worker.buffer], position))
            os.close(descriptor)

    def read_files(self, extents: list[Extent], worker: Worker) -> None:
        """A file's first request includes its opening, as a loader's would."""
        extents = extents[:]
        served = itertools.count()
        while True:
            worker.random.shuffle(extents)
            for file, offset, size in extents:
                path = file_path(self._folder, file)
                descriptor = -1
                cached = 0.0
                for position in range(offset, offset + size, self._request_bytes):
                    length = min(self._request_bytes, offset + size - position)
                    if not self._begin(worker, path, length, next(served)):
                        return
                    if descriptor < 0:
                        descriptor = os.open(path, self._flags)
                        if self._dataset.cache == "cold":  # the dataset stands for one too large to be cached
                            page_cache.evict(descriptor, offset, size)
                        cached = page_cache.cached_bytes(descriptor, offset, size) / size if self._buffered else 0
                    worker.cached_bytes += int(cached * length)
                    self._move(worker, descriptor, position, length)
                worker.since_ns = time.monotonic_ns()  # not a request, but it can hang like one
                os.close(descriptor)
                worker.since_ns = 0

    def read_at_random(self, worker: Worker) -> None:
        ends = self._ends
        request_bytes = self._request_bytes
        draw = worker.random.random
        paths: dict[int, str] = {}
        for served in itertools.count():
            slot = int(draw() * ends[-1])
            file = bisect.bisect_right(ends, slot)
            position = (slot - (ends[file - 1] if file else 0)) * request_bytes
            length = min(request_bytes, self._sizes[file] - position)
            path = paths.get(file) or file_path(self._folder, file)
            if not self._begin(worker, path, length, served):
                return
            descriptor = self._open.get(file) or self._open_at_random(path)
            if self._buffered and not served % _CACHE_SAMPLE:
                worker.cached_bytes += _CACHE_SAMPLE * page_cache.cached_bytes(descriptor, position, length)
            self._move(worker, descriptor, position, length)
            if file < _MAX_OPEN_FILES and self._open.setdefault(file, descriptor) == descriptor:
                paths[file] = path
            else:
                os.close(descriptor)

    def _open_at_random(self, path: str) -> int:
        descriptor = os.open(path, self._flags)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor

    def _begin(self, worker: Worker, path: str, length: int, served: int) -> bool:
        dataset = self._dataset
        if dataset.burst_requests and served:
            burst_per_worker = -(-dataset.burst_requests // dataset.queue_depth)
            if served % burst_per_worker == 0:
                # Intervals count from the trial's start, so that all clients burst together.
                elapsed = (time.monotonic_ns() - worker.client.limits.start_ns) / 1e9
                worker.client.stopping.wait(-elapsed % dataset.burst_interval_seconds)
        if not worker.wait_for_turn(length):
            return False
        if dataset.write_share and worker.random.random() < dataset.write_share:
            worker.begin(Operation.UPDATE, path)
        else:
            worker.begin(Operation.READ, path)
        return True

    def _move(self, worker: Worker, descriptor: int, position: int, length: int) -> None:
        if worker.operation == Operation.UPDATE:
            write_fully(descriptor, worker.fresh_data(length), position)
            os.fdatasync(descriptor)
        elif os.preadv(descriptor, [worker.buffer[:length]], position) != length:
            raise OSError(errno.EIO, "the file is shorter than it was written")
        worker.end(length)
