"""How many background reads may be in flight, so that one which the job waits for does not queue behind them.

More are added while each takes about as long as a read does alone. On a full path they only lengthen its queue.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from iostall.stage.counters import FILLS_IN_FLIGHT, SharedCounters

MOST = 16
_FIRST, _SLOWER = 2, 1.75  # times as long as the quickest of its size


class Window:
    def __init__(self, board: SharedCounters, yields: bool) -> None:
        """Unless it ``yields``, there is no job to give way to, and it stays wide open."""
        self._words, self._yields, self._changed = board.words, yields, threading.Condition()
        self._limit = _FIRST if yields else MOST
        self._quickest: dict[int, float] = {}  # seconds, by the magnitude of the size

    @contextlib.contextmanager
    def place(self) -> Iterator[list[int]]:
        """Add to the list the bytes that were read from the source."""
        with self._changed:
            self._changed.wait_for(lambda: self._words[FILLS_IN_FLIGHT] < self._limit)
            self._words[FILLS_IN_FLIGHT] += 1
        sizes: list[int] = []
        started = time.monotonic()
        try:
            yield sizes
        finally:
            with self._changed:
                self._words[FILLS_IN_FLIGHT] -= 1
                if self._yields and any(sizes):
                    self._adjust(sum(sizes), time.monotonic() - started)
                self._changed.notify(2)

    def _adjust(self, size_bytes: int, seconds: float) -> None:
        magnitude = (size_bytes**4).bit_length()  # quarters of an octave
        # It creeps up, so that one lucky read does not close the window for good.
        quickest = self._quickest[magnitude] = min(seconds, 1.002 * self._quickest.get(magnitude, seconds))
        self._limit = max(_FIRST, self._limit - 1) if seconds > _SLOWER * quickest else min(MOST, self._limit + 1)
