"""The dataset's load: whole files in shuffled order, or requests at random."""

import bisect
import errno
import itertools
import os
import time

from iostall.bench.config import Dataset
from iostall.bench.load import page_cache
from iostall.bench.load.client import Lane, aligned
from iostall.bench.load.layout import Extent, file_path
from iostall.recording.schema import Operation
from iostall.system.durable import write_fully

_MOST_OPEN_FILES = 512
_CACHE_SAMPLE = 16  # of random requests, one in so many is looked up in the page cache


class Reader:
    """The threads of one client share it."""

    def __init__(self, folder: str, sizes: list[int], dataset: Dataset) -> None:
        self._folder, self._sizes, self._dataset = folder, sizes, dataset
        self._request_bytes = aligned(dataset.request_bytes)
        self._buffered = dataset.cache != "direct"
        self._flags = (os.O_RDWR if dataset.write_share else os.O_RDONLY) | (0 if self._buffered else os.O_DIRECT)
        self._ends = list(itertools.accumulate(-(-size // self._request_bytes) for size in sizes))
        self._open: dict[int, int] = {}

    def set_cache(self, extents: list[Extent], lane: Lane) -> None:
        """Before a trial, so that each starts from the same state."""
        for file, offset, size in extents:
            lane.begin(Operation.METADATA, file_path(self._folder, file))
            descriptor = os.open(lane.path, os.O_RDONLY)
            page_cache.evict(descriptor, offset, size)
            lane.end()
            for position in range(offset, offset + size, self._request_bytes) if self._dataset.cache == "warm" else ():
                if lane.may_go(self._request_bytes):
                    lane.begin(Operation.READ, lane.path)
                    lane.end(os.preadv(descriptor, [lane.buffer], position))
            os.close(descriptor)

    def read_files(self, extents: list[Extent], lane: Lane) -> None:
        """A file's first request includes its opening, as a loader's would."""
        extents, served = extents[:], itertools.count()
        while True:
            lane.random.shuffle(extents)
            for file, offset, size in extents:
                path, descriptor, cached = file_path(self._folder, file), -1, 0.0
                for position in range(offset, offset + size, self._request_bytes):
                    length = min(self._request_bytes, offset + size - position)
                    if not self._begin(lane, path, length, next(served)):
                        return
                    if descriptor < 0:
                        descriptor = os.open(path, self._flags)
                        if self._dataset.cache == "cold":  # the dataset stands for one too large to be cached
                            page_cache.evict(descriptor, offset, size)
                        cached = page_cache.cached_bytes(descriptor, offset, size) / size if self._buffered else 0
                    lane.cached_bytes += int(cached * length)
                    self._move(lane, descriptor, position, length)
                lane.since_ns = time.monotonic_ns()  # not a request, but it can hang like one
                os.close(descriptor)
                lane.since_ns = 0

    def read_at_random(self, lane: Lane) -> None:
        ends, request_bytes, draw = self._ends, self._request_bytes, lane.random.random
        paths: dict[int, str] = {}
        for served in itertools.count():
            slot = int(draw() * ends[-1])
            file = bisect.bisect_right(ends, slot)
            position = (slot - (ends[file - 1] if file else 0)) * request_bytes
            length, path = (
                min(request_bytes, self._sizes[file] - position),
                paths.get(file) or file_path(self._folder, file),
            )
            if not self._begin(lane, path, length, served):
                return
            descriptor = self._open.get(file) or self._open_at_random(path)
            if self._buffered and not served % _CACHE_SAMPLE:
                lane.cached_bytes += _CACHE_SAMPLE * page_cache.cached_bytes(descriptor, position, length)
            self._move(lane, descriptor, position, length)
            if file < _MOST_OPEN_FILES and self._open.setdefault(file, descriptor) == descriptor:
                paths[file] = path
            else:
                os.close(descriptor)

    def _open_at_random(self, path: str) -> int:
        descriptor = os.open(path, self._flags)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor

    def _begin(self, lane: Lane, path: str, length: int, served: int) -> bool:
        dataset = self._dataset
        if dataset.burst_requests and served and not served % -(-dataset.burst_requests // dataset.queue_depth):
            elapsed = (time.monotonic_ns() - lane.client.terms.start_ns) / 1e9  # so all clients burst together
            lane.client.stopping.wait(-elapsed % dataset.burst_interval_seconds)
        if not lane.may_go(length):
            return False
        updating = dataset.write_share and lane.random.random() < dataset.write_share
        lane.begin(Operation.UPDATE if updating else Operation.READ, path)
        return True

    def _move(self, lane: Lane, descriptor: int, position: int, length: int) -> None:
        if lane.operation == Operation.UPDATE:
            write_fully(descriptor, lane.fresh_data(length), position)
            os.fdatasync(descriptor)
        elif os.preadv(descriptor, [lane.buffer[:length]], position) != length:
            raise OSError(errno.EIO, "the file is shorter than it was written")
        lane.end(length)
