"""Reads what is dear to read only when a scrape asks for it, and on a thread, so that the scrape can give up."""

import math
import threading
import time
from collections.abc import Callable

from iostall.watch.metrics.hosts import status_samples
from iostall.watch.metrics.samples import Sample

_PATIENCE_SECONDS = 2.0


class Poller:
    """There is one thread at most, however long that is stuck."""

    def __init__(
        self, name: str, read: Callable[[], list[Sample]], *, rest_seconds: float, good_for_seconds: float
    ) -> None:
        """For ``good_for_seconds``, an earlier reading stands in for one that is late."""
        self._name, self._read = name, read
        self._rest_seconds, self._good_for_seconds = rest_seconds, good_for_seconds
        self._thread: threading.Thread | None = None
        self._started = self._ended = -math.inf
        self._samples: list[Sample] = []

    def wake(self) -> None:
        if not (self._thread and self._thread.is_alive()) and time.monotonic() - self._ended >= self._rest_seconds:
            self._started, self._thread = time.monotonic(), threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def samples(self) -> list[Sample]:
        """The patience counts from the read's start, so one that stays stuck delays only one scrape."""
        assert self._thread
        self._thread.join(max(0, self._started + _PATIENCE_SECONDS - time.monotonic()))
        if self._thread.is_alive() and time.monotonic() - self._ended > self._good_for_seconds:
            return status_samples(self._name, "failed")
        return self._samples

    def _run(self) -> None:
        try:
            self._samples = [*self._read(), *status_samples(self._name, "collected")]
        except Exception:  # one source never stops the others
            self._samples = status_samples(self._name, "failed")
        self._ended = time.monotonic()
