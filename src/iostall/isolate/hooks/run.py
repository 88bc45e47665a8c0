"""One process's part in an isolated run: it counts steps and batches, and stops the job when there are enough."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...trace.loaders import TimedIterator
from .events import BATCHES, REPLAYED, STOP, IsolationEvents
from .guard import Guard
from .replay import Replay

ENOUGH = "enough steps"
_ORPHAN_SECONDS = 60.0  # a stopped process kills itself after this, in case `isolate` is gone


class IsolatedRun:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._events = IsolationEvents(plan["events"])
        self.guard = Guard(plan["allowed"], self.stop, self._events)
        self.tracing = vars(sys)["_iostall_hooks"]()
        self.has_optimizer = False
        self._batches = 0
        self._replays: dict[int, tuple[Any, Replay]] = {}  # holds each loader, so that its id is not reused

    def wrap_epochs(self, start: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        """Wraps a function that starts a loader's epoch, so that batches are counted and perhaps replayed."""

        def start_epoch(loader: Any) -> Iterator[Any]:
            if not self._plan["replayed_batches"]:
                return _CountingIterator(start(loader), loader, self._after_batch)
            _, replay = self._replays.setdefault(id(loader), (loader, Replay(self._plan["replayed_batches"])))
            self._events.report(REPLAYED)
            batches = TimedIterator(self.tracing.tracer, replay.epoch(loader, start))
            return _CountingIterator(batches, loader, self._after_batch)

        return start_epoch

    def after_step(self, number: int, _is_manual: bool) -> None:
        self.has_optimizer = True
        if number >= self._plan["steps"]:
            self.stop(ENOUGH)

    def _after_batch(self) -> None:
        self._batches += 1
        if self._batches > self._plan["steps"] and not self.has_optimizer:
            self._events.report(BATCHES)
            self.stop(ENOUGH)

    def stop(self, reason: str) -> None:
        """Waits for `isolate` to kill the process. It neither raises nor returns: a job may save in its handlers."""
        self._events.report(STOP, reason)
        deadline = time.monotonic() + _ORPHAN_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BaseException):
                time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)


class _CountingIterator:
    def __init__(self, iterator: Iterator[Any], loader: Any, count: Callable[[], None]) -> None:
        self._iterator = iterator
        self._loader = loader
        self._count = count

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> _CountingIterator:
        return self

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._count()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)
