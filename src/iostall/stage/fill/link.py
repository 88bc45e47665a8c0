"""Measures the path to a source, by copying the last holes of a large file. Any function here may raise OSError."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from iostall.stage import ranges
from iostall.stage.dataset import Dataset
from iostall.stage.fill.copying import Copier
from iostall.stage.found import Found
from iostall.stage.parallel import SMALLEST_PIECE_BYTES, THREADS
from iostall.stage.store.blocks import SCANNED_BYTES

_LONE_READS = 2
_TIMED_SECONDS = 0.02  # a shorter round would time the threads more than the link


class Link(NamedTuple):
    request_seconds: float  # of one read alone, about as large as that of a page fault
    bytes_per_second: float  # of many reads at once


def measure_link(copier: Copier, found: Found) -> Link | None:
    """None if too little of the file is missing. The job is least likely to have its end in the page cache."""
    copier.dataset.hold_source(found)

    def time_pieces(count: int, piece_bytes: int) -> tuple[int, float]:
        pieces = _last_missing_pieces(copier.dataset, found, count, piece_bytes)
        size_bytes = sum(stop - start for start, stop in pieces)
        copier.pace.admit(size_bytes, is_next=True)
        started = time.monotonic()
        list(pool.map(lambda piece: ranges.fill(copier.dataset, found, *piece), pieces))
        return size_bytes, time.monotonic() - started

    with ThreadPoolExecutor(THREADS) as pool:
        request_seconds = max(time_pieces(1, SMALLEST_PIECE_BYTES)[1] for _ in range(_LONE_READS))
        rates = []
        for piece_bytes in (SMALLEST_PIECE_BYTES, ranges.PIECE_BYTES // 4, ranges.PIECE_BYTES):
            size_bytes, seconds = time_pieces(THREADS, piece_bytes)
            rates.append(size_bytes / seconds)
            if seconds > _TIMED_SECONDS:
                break
    return Link(request_seconds, max(rates)) if max(rates) else None


def _last_missing_pieces(dataset: Dataset, found: Found, count: int, piece_bytes: int) -> list[tuple[int, int]]:
    """Earlier jobs may have copied any amount of the file's end."""
    pieces: list[tuple[int, int]] = []
    size_bytes = found.record.size_bytes
    for start in reversed(range(0, size_bytes, SCANNED_BYTES)):
        end = min(start + SCANNED_BYTES, size_bytes)
        pieces = [*ranges.missing_pieces(dataset, found, start, end, piece_bytes), *pieces]
        if len(pieces) >= count:
            break
    return pieces[-count:]
