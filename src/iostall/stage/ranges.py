"""Reads and fills a large file by block. Any function here may raise OSError."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from . import counters
from .dataset import PATIENCE_SECONDS, Dataset
from .found import Found
from .store.blocks import BLOCK_BYTES, Claim, blocks_in
from .store.records import BLOCKS, WHOLE

_PIECE_BYTES = 4 << 20


def look_again(dataset: Dataset, found: Found) -> None:
    """Reopens the copy, since another process may have made it whole or replaced a damaged one."""
    record = dataset.source_cache.read_record(found.key)
    if not record or not record.describes(found.record):
        return
    copy = dataset.source_cache.open_copy(found.key, record)
    if copy is None:
        return
    earlier = found.copy
    found.copy = copy
    found.record = record
    if earlier is not None:
        os.close(earlier)


def piece_end(dataset: Dataset, start: int, end: int) -> int:
    """The end of a range's first piece. A piece has one holder, and takes one request."""
    step = dataset.peers.stripe_bytes if dataset.peers else _PIECE_BYTES
    return min(end, (start // step + 1) * step)


def fill(dataset: Dataset, found: Found, start: int, end: int) -> bool:
    """Fills a range that lies within one piece. Returns whether the range is in the copy afterwards."""
    if found.is_changed:
        return False
    if found.record.kind != BLOCKS:
        return found.record.kind == WHOLE
    path = dataset.source_cache.copy_path(found.key, found.record)
    dataset.went_to_source()
    with Claim(path, found.record.size_bytes, start, end, PATIENCE_SECONDS) as claim:
        dataset.count_wait(claim.lock)
        while claim.is_intact():
            run = claim.missing(start, end)
            if run is None:
                return True
            needed_bytes = blocks_in(run[1] - run[0]) * BLOCK_BYTES
            if not dataset.has_room(needed_bytes):
                break
            started_ns = time.monotonic_ns()
            data = dataset.read_peer(found, *run) or dataset.read_source(found, *run)
            dataset.count_time(len(data), time.monotonic_ns() - started_ns)
            if len(data) != run[1] - run[0] or found.is_changed or not dataset.allocate(needed_bytes):
                break
            try:
                claim.fill(data, run[0])
            except OSError:
                dataset.source_cache.add_usage(-needed_bytes)
                raise
    return False


def missing_pieces(
    dataset: Dataset, found: Found, start: int, end: int, piece_bytes: int = _PIECE_BYTES
) -> Iterator[tuple[int, int]]:
    """Yields the pieces that the copy lacks. Each is looked up only after the caller has dealt with the one before."""
    copy = found.view_copy()
    while copy and start < end:
        stop = min(piece_end(dataset, start, end), (start // piece_bytes + 1) * piece_bytes)
        if run := copy.missing(start, stop):
            yield run[0], stop
        start = stop


def complete(dataset: Dataset, found: Found, at_once_bytes: int) -> bool:
    """Whether the copy is whole afterwards. If it lacks more than ``at_once_bytes``, the filler is asked to finish."""
    if found.is_changed:
        return False
    look_again(dataset, found)
    copy = found.view_copy()
    if copy is None or copy.is_whole:
        return copy is not None
    lacking = found.record.size_bytes - copy.filled_bytes()
    if lacking > 0 and not dataset.cache.make_room(lacking + BLOCK_BYTES):  # a part would be of no use
        dataset.counts.add(counters.REFUSALS, 1)
        return False
    if lacking > at_once_bytes:
        if not dataset.in_background:
            dataset.shared.send("whole", dataset.names.prefix + found.name)
        return False
    if lacking > 0:
        found.counter = counters.MISSED
    if all(fill(dataset, found, *piece) for piece in missing_pieces(dataset, found, 0, found.record.size_bytes)):
        with dataset.source_cache.claim(found.key, PATIENCE_SECONDS):
            record = dataset.source_cache.read_record(found.key)
            if record and record.kind == BLOCKS and record.describes(found.record):
                dataset.source_cache.make_whole(found.key, record, PATIENCE_SECONDS)
    look_again(dataset, found)
    return found.record.kind == WHOLE and not found.is_changed
