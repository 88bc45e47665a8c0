"""Measures what a governor needs to know of each step: its duration, and its waits for gradients and for batches."""

from __future__ import annotations

import sys
import weakref
from _thread import get_ident
from time import monotonic_ns

from .wrap import Compiler, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    # A step's total seconds, its seconds in collectives if those are known, and its seconds waiting for batches.
    StepSeconds = tuple[float, float | None, float]

    class Subscriber(Protocol):
        is_paused: bool

        def add(self, step: StepSeconds, /) -> None: ...


class StepTimer:
    """The step clock owns it. ``distributed``, ``device``, ``label`` and ``record`` are what `hook_backward` uses."""

    device = None

    def __init__(self, watch_optimizers: Callable[[Any], None]) -> None:
        self.distributed = False  # whether the wait for gradients is timed
        self.subscribers: weakref.WeakSet[Subscriber] = weakref.WeakSet()
        self._watch_optimizers = watch_optimizers
        self._torch: Any = None
        self._step_start_ns = 0  # 0 while the current step is not to be reported
        self._collective_ns = 0
        self._wait_ns = 0
        self._waiting_threads: set[int] = set()

    def hook_torch(self) -> None:
        """Does nothing if the job has not imported PyTorch, or if the hooks are in place already."""
        if self._torch is not None or sys.modules.get("torch") is None:
            return
        self._torch = sys.modules["torch"]
        try:
            from .backward import hook_backward

            Compiler.watch()
            self._watch_optimizers(sys.modules["torch.optim.optimizer"])
            replace(self._torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._wrap_next)
            hook_backward(self, self._torch.autograd)
        except Exception as error:
            import logging

            logging.getLogger("iostall").warning(
                "iostall: the governor cannot time all parts of a step, because PyTorch has changed: %r", error
            )

    def skip_step(self) -> None:
        self._step_start_ns = 0

    def end_step(self, _number: int, _is_manual: bool) -> None:
        self.hook_torch()  # without `iostall run`, nothing else notices that the job has imported PyTorch since
        now = monotonic_ns()
        if self._step_start_ns:
            step = ((now - self._step_start_ns) / 1e9, self._collective_ns / 1e9 or None, self._wait_ns / 1e9)
            for subscriber in list(self.subscribers):
                if not subscriber.is_paused:
                    subscriber.add(step)
        else:
            self.distributed = self._host_waits_for_gradients()
        self._step_start_ns = now
        self._collective_ns = 0
        self._wait_ns = 0

    def next_batch(self, iterator: Any, advance: Callable[[Any], Any] = next) -> Any:
        """Times the wait for one batch. A wait inside another, as of a DataLoader in `iostall.iterate`, counts once."""
        if Compiler.is_compiling():
            return advance(iterator)
        thread = get_ident()
        if thread in self._waiting_threads:
            return advance(iterator)
        start_ns = monotonic_ns()
        try:
            self._waiting_threads.add(thread)
            batch = advance(iterator)
        finally:
            self._waiting_threads.discard(thread)
        self._wait_ns += monotonic_ns() - start_ns
        return batch

    def label(self, _name: str) -> int:
        return 0

    def record(self, _kind: int, start_ns: int, *_: object) -> None:
        self._collective_ns += monotonic_ns() - start_ns

    def _wrap_next(self, original: Any) -> Any:
        def __next__(iterator: Any) -> Any:
            return self.next_batch(iterator, original)

        return __next__

    def _host_waits_for_gradients(self) -> bool:
        """On a GPU the host does not wait for the gradients, so its times would say nothing."""
        distributed = getattr(self._torch, "distributed", None)
        if distributed is None or not distributed.is_available():
            return False
        return distributed.is_initialized() and not self._torch.cuda.is_initialized()
