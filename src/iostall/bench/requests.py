"""A benchmark's storage requests, as counts by window and by latency."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iostall.analysis.arrays import Floats, Mask
from iostall.recording.reader import Record
from iostall.recording.schema import BUCKETS_PER_OCTAVE, LOAD_WINDOW_NS

WINDOW_SECONDS = LOAD_WINDOW_NS / 1e9
MOST_CACHED = 0.2  # of the reads. With more from the page cache, a measurement does not count
_FIRST_BUCKET, _BUCKETS = 9 * BUCKETS_PER_OCTAVE, 32 * BUCKETS_PER_OCTAVE  # from 0.5 µs to 36 minutes
# Of a core, which is all that the threads of one Python process get. Above this, fio is measurably faster.
_BUSY_PROCESS = 0.45


@dataclass(frozen=True)
class Requests:
    """All three have a row for each window."""

    latencies: NDArray[np.float32]  # a column for each bucket
    counts: Floats
    sizes: Floats

    @classmethod
    def of(cls, windows: NDArray[np.int64], rows: NDArray[np.void]) -> "Requests":
        """From rows of the table ``load``, and the number of each one's window."""
        latencies = np.zeros((int(windows.max(initial=-1)) + 1, _BUCKETS), np.float32)
        columns = np.clip(rows["bucket"].astype(np.intp) - _FIRST_BUCKET, 0, _BUCKETS - 1)
        np.add.at(latencies, (windows, columns), rows["count"])
        counts, sizes = (
            np.bincount(windows, rows[name].astype(np.float64)).astype(np.float64) for name in ("count", "bytes")
        )
        return cls(latencies, counts, sizes)

    def during(self, chosen: Mask) -> "Requests":
        """A window after the last request is an empty one."""
        padding, kept = (0, max(0, len(chosen) - len(self.sizes))), np.flatnonzero(chosen)
        return Requests(
            np.pad(self.latencies, (padding, (0, 0)))[kept],
            np.pad(self.counts, padding)[kept],
            np.pad(self.sizes, padding)[kept],
        )

    @property
    def histogram(self) -> Floats:
        return np.asarray(self.latencies.sum(axis=0, dtype=np.float64))


def latency_seconds(histogram: Floats, fraction: float) -> float:
    """A quantile, to within the 2% that a bucket is wide."""
    totals = np.cumsum(histogram)
    if not totals[-1]:
        return 0.0
    return _seconds(int(np.searchsorted(totals, max(fraction * totals[-1], 0.5))) + 0.5)


def share_over(histogram: Floats, seconds: float) -> float:
    first = round(np.log2(seconds * 1e9) * BUCKETS_PER_OCTAVE) - _FIRST_BUCKET
    return float(histogram[first:].sum() / max(1, histogram.sum()))


def by_octave(histogram: Floats) -> list[tuple[float, int]]:
    """Upper bounds in seconds, each with the requests between it and half of it."""
    counts = histogram.reshape(-1, BUCKETS_PER_OCTAVE).sum(axis=1)
    return [(_seconds((octave + 1) * BUCKETS_PER_OCTAVE), int(count)) for octave, count in enumerate(counts) if count]


def cached_fraction(loads: list[tuple[Record, Record]]) -> float:
    """Of some ranks' reads, given as each one's ``load`` record and topology."""
    cached = 0.0
    for load, topology in loads:
        # What a local file system did not fetch from its device, it had in memory. Network ones do not all count that.
        unfetched = (
            0 if topology["remote"] or load.get("device_bytes") is None else load["bytes"] - load["device_bytes"]
        )
        cached += load["bytes"] if topology["in_memory"] else min(load["bytes"], max(load["cached_bytes"], unfetched))
    return cached / max(1, sum(load["bytes"] for load, _ in loads))


def is_engine_limited(loads: list[Record], cpus: int) -> bool:
    """Whether the clients of one node were short of CPU time, so that the storage may do more than they show."""
    shares = [
        seconds / load["seconds"] for load in loads if load["seconds"] > 0.2 for seconds in load.get("cpu_seconds", [])
    ]
    return max(shares, default=0) > _BUSY_PROCESS or sum(shares) > 0.6 * cpus


def _seconds(column: float) -> float:
    return float(2 ** ((column + _FIRST_BUCKET) / BUCKETS_PER_OCTAVE) / 1e9)
