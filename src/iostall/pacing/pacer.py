"""Spaces requests out in time."""

import threading
import time

_CATCH_UP_SECONDS = 0.005  # makes up for a sleep that overran, but not for a stall
_PIECE_SECONDS = 0.01
_SMALLEST_PIECE_BYTES = 64 * 1024


class Pacer:
    """Threads may share one. A request waits for its own cost before it goes, so the rate holds from the start."""

    def __init__(self, bytes_per_second: float | None, requests_per_second: float | None = None) -> None:
        self.set_rate(bytes_per_second)
        self._seconds_per_request = 1 / requests_per_second if requests_per_second else 0.0
        self.is_limited = bool(bytes_per_second or requests_per_second)
        self._lock = threading.Lock()
        self._due = time.monotonic()

    def set_rate(self, bytes_per_second: float | None) -> None:
        self._seconds_per_byte = 1 / bytes_per_second if bytes_per_second else 0.0

    def delay_seconds(self, size_bytes: int) -> float:
        """Books a request, and says how long it must wait."""
        with self._lock:
            now = time.monotonic()
            cost = max(size_bytes * self._seconds_per_byte, self._seconds_per_request)
            self._due = max(self._due, now - _CATCH_UP_SECONDS) + cost
            return max(0.0, self._due - now)


def piece_bytes(bytes_per_second: float, largest_bytes: int) -> int:
    """The size of a paced write. Each goes out at line rate, so a large one is a burst whatever the mean."""
    fitting = 1 << max(0, int(bytes_per_second * _PIECE_SECONDS).bit_length() - 1)
    return min(largest_bytes, max(_SMALLEST_PIECE_BYTES, fitting))
