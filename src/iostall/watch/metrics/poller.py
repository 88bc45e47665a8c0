"""Reads an expensive source only when a scrape asks for it, and on a thread, so that the scrape can time out."""

import math
import threading
import time
from collections.abc import Callable

from iostall.watch.metrics.hosts import status_samples
from iostall.watch.metrics.samples import Sample

_TIMEOUT_SECONDS = 2.0


class Poller:
    """Runs at most one thread, however long a read is stuck."""

    def __init__(
        self, name: str, read: Callable[[], list[Sample]], *, rest_seconds: float, good_for_seconds: float
    ) -> None:
        """For ``good_for_seconds``, an earlier reading stands in for one that is late."""
        self._name = name
        self._read = read
        self._rest_seconds = rest_seconds
        self._good_for_seconds = good_for_seconds
        self._thread: threading.Thread | None = None
        self._started = -math.inf
        self._ended = -math.inf
        self._samples: list[Sample] = []

    def wake(self) -> None:
        if not (self._thread and self._thread.is_alive()) and time.monotonic() - self._ended >= self._rest_seconds:
            self._started = time.monotonic()
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def samples(self) -> list[Sample]:
        """The timeout counts from the read's start, so a read that stays stuck delays only one scrape."""
        assert self._thread
        self._thread.join(max(0, self._started + _TIMEOUT_SECONDS - time.monotonic()))
        if self._thread.is_alive() and time.monotonic() - self._ended > self._good_for_seconds:
            return status_samples(self._name, "failed")
        return self._samples

    def _run(self) -> None:
        try:
            self._samples = [*self._read(), *status_samples(self._name, "collected")]
        except Exception:  # one source never stops the others
            self._samples = status_samples(self._name, "failed")
        self._ended = time.monotonic()
