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
    """Another process may have made the copy whole, or replaced one that was damaged."""
    record = dataset.shelf.look(found.key)
    if record and record.describes(found.record) and (copy := dataset.shelf.open_copy(found.key, record)) is not None:
        earlier, found.copy, found.record = found.copy, copy, record
        if earlier is not None:
            os.close(earlier)


def piece_end(dataset: Dataset, start: int, end: int) -> int:
    """As far as one holder, and one request, reach."""
    step = dataset.peers.stripe_bytes if dataset.peers else _PIECE_BYTES
    return min(end, (start // step + 1) * step)


def fill(dataset: Dataset, found: Found, start: int, end: int) -> bool:
    """Whether a range, within one piece, is in the copy afterwards."""
    if found.is_changed:
        return False
    if found.record.kind != BLOCKS:
        return found.record.kind == WHOLE
    path = dataset.shelf.copy_path(found.key, found.record)
    dataset.went_to_source()
    with Claim(path, found.record.size_bytes, start, end, PATIENCE_SECONDS) as claim:
        dataset.count_wait(claim.lock)
        while claim.is_intact():
            if (run := claim.missing(start, end)) is None:
                return True
            charge = blocks_in(run[1] - run[0]) * BLOCK_BYTES
            if not dataset.has_room(charge):
                break
            started_ns = time.monotonic_ns()
            data = dataset.read_peer(found, *run) or dataset.read_source(found, *run)
            dataset.count_time(len(data), time.monotonic_ns() - started_ns)
            if len(data) != run[1] - run[0] or found.is_changed or not dataset.charge(charge):
                break
            try:
                claim.fill(data, run[0])
            except OSError:
                dataset.shelf.book(-charge)
                raise
    return False


def missing_pieces(
    dataset: Dataset, found: Found, start: int, end: int, piece_bytes: int = _PIECE_BYTES
) -> Iterator[tuple[int, int]]:
    """Each is looked for only when the last has been dealt with."""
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
    if (copy := found.view_copy()) is None or copy.is_whole:
        return copy is not None
    lacking = found.record.size_bytes - copy.filled_bytes()
    if lacking > 0 and not dataset.cache.make_room(lacking + BLOCK_BYTES):  # a part would be of no use
        dataset.tally.add(counters.REFUSALS, 1)
        return False
    if lacking > at_once_bytes:
        if not dataset.in_background:
            dataset.board.send("whole", dataset.names.prefix + found.name)
        return False
    if lacking > 0:
        found.counter = counters.MISSED
    if all(fill(dataset, found, *piece) for piece in missing_pieces(dataset, found, 0, found.record.size_bytes)):
        with dataset.shelf.claim(found.key, PATIENCE_SECONDS):
            record = dataset.shelf.look(found.key)
            if record and record.kind == BLOCKS and record.describes(found.record):
                dataset.shelf.make_whole(found.key, record, PATIENCE_SECONDS)
    look_again(dataset, found)
    return found.record.kind == WHOLE and not found.is_changed
