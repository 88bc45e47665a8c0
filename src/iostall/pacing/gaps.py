"""Learns when the network is quiet, from the bursts on the wire alone. It keeps no clock and does no I/O.

A step may have gaps of several lengths. So the question is always: of the gaps that lasted as long as this one has
so far, how soon did the early ones end?
"""

import bisect
from collections import deque

_FINEST_SAMPLE_SECONDS = 0.001
_JITTER_SECONDS = 0.002
_EARLY = 0.1  # the share of gaps that may end sooner than expected
_REMEMBERED, _FEWEST = 64, 3


class Gaps:
    def __init__(self) -> None:
        self._cycles: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)  # a burst and the gap after it
        self._lengths: list[float] = []
        self._burst_start: float | None = None
        self._last_busy = 0.0
        self._share = 0.0
        self.sample_seconds = _FINEST_SAMPLE_SECONDS  # how often the wire is looked at now

    @property
    def _margin_seconds(self) -> float:
        """At each end of a gap. A shorter lull is part of a burst, and a burst's start is known no better."""
        return self.sample_seconds + _JITTER_SECONDS

    def resume(self) -> None:
        """After a time without samples."""
        self._burst_start = None

    def saw_traffic(self, now: float) -> None:
        if self._burst_start is None:
            self._burst_start = now
        elif (gap := now - self._last_busy) > 2 * self._margin_seconds:
            gap -= self.sample_seconds - _FINEST_SAMPLE_SECONDS  # it may be used later, under a finer margin
            self._cycles.append((self._last_busy - self._burst_start, gap))
            self._burst_start, self._lengths = now, sorted(gap for _, gap in self._cycles)
            self._share = self._usable_seconds() / sum(map(sum, self._cycles))
        self._last_busy = now

    def usable_share(self, now: float) -> float:
        """Of the time. None of it once the rhythm is lost: the bursts have ceased, or one does not end."""
        longest = 2 * max(map(sum, list(self._cycles)), default=0)
        return self._share if self._burst_start is not None and now - self._burst_start < longest else 0.0

    def room_seconds(self, now: float) -> float:
        """How long the wire can be counted on to stay quiet."""
        quiet, lengths = now - self._last_busy, self._lengths
        if self._burst_start is None or quiet < self._margin_seconds:
            return 0.0
        return max(0.0, self._safe_until(lengths, bisect.bisect_right(lengths, quiet)) - quiet)

    def _usable_seconds(self) -> float:
        lengths, total = self._lengths, 0.0
        for index, (since, until) in enumerate(zip([self._margin_seconds, *lengths], lengths, strict=False)):
            total += (len(lengths) - index) * max(0.0, min(until, self._safe_until(lengths, index)) - since)
        return total

    def _safe_until(self, lengths: list[float], first: int) -> float:
        """For a gap that has outlasted those before ``first``."""
        left = len(lengths) - first
        return lengths[first + int(_EARLY * left)] - self._margin_seconds if left >= _FEWEST else 0.0
