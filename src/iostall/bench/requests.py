"""A benchmark's storage requests, as counts by window and by latency."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iostall.analysis.arrays import Floats, Mask
from iostall.recording.reader import Record
from iostall.recording.schema import BUCKETS_PER_OCTAVE, LOAD_WINDOW_NS

WINDOW_SECONDS = LOAD_WINDOW_NS / 1e9
MAX_CACHED_FRACTION = 0.2  # a measurement is invalid if the page cache served more of its reads
# The histograms reach from 0.5 µs to 36 minutes.
_FIRST_BUCKET = 9 * BUCKETS_PER_OCTAVE
_BUCKETS = 32 * BUCKETS_PER_OCTAVE
# The share of a core above which fio is measurably faster. The threads of one Python process share one core.
_BUSY_PROCESS = 0.45


@dataclass(frozen=True)
class Requests:
    """Each array has a row for each time window."""

    latencies: NDArray[np.float32]  # a column for each bucket
    counts: Floats
    sizes: Floats

    @classmethod
    def of(cls, windows: NDArray[np.int64], rows: NDArray[np.void]) -> "Requests":
        """From rows of the table ``load``, and the number of each one's window."""
        latencies = np.zeros((int(windows.max(initial=-1)) + 1, _BUCKETS), np.float32)
        columns = np.clip(rows["bucket"].astype(np.intp) - _FIRST_BUCKET, 0, _BUCKETS - 1)
        np.add.at(latencies, (windows, columns), rows["count"])
        counts = np.bincount(windows, rows["count"].astype(np.float64)).astype(np.float64)
        sizes = np.bincount(windows, rows["bytes"].astype(np.float64)).astype(np.float64)
        return cls(latencies, counts, sizes)

    def during(self, chosen: Mask) -> "Requests":
        """Only the chosen windows. Those after the last request are empty."""
        padding = (0, max(0, len(chosen) - len(self.sizes)))
        kept = np.flatnonzero(chosen)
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
    """The share of some ranks' reads that memory served, from each rank's ``load`` record and topology."""
    cached = 0.0
    for load, topology in loads:
        if topology["in_memory"]:
            cached += load["bytes"]
            continue
        # What a local file system did not fetch from its device, it had in memory. Network ones do not all count that.
        unfetched = 0
        if not topology["remote"] and load.get("device_bytes") is not None:
            unfetched = load["bytes"] - load["device_bytes"]
        cached += min(load["bytes"], max(load["cached_bytes"], unfetched))
    return cached / max(1, sum(load["bytes"] for load, _ in loads))


def is_engine_limited(loads: list[Record], cpus: int) -> bool:
    """Whether the clients of one node were short of CPU time, so that the storage may do more than they show."""
    shares = []
    for load in loads:
        if load["seconds"] > 0.2:
            shares += [seconds / load["seconds"] for seconds in load.get("cpu_seconds", [])]
    return max(shares, default=0) > _BUSY_PROCESS or sum(shares) > 0.6 * cpus


def _seconds(column: float) -> float:
    return float(2 ** ((column + _FIRST_BUCKET) / BUCKETS_PER_OCTAVE) / 1e9)
