"""Times the training's steps for a governor, with no marks in the user's loop. No fault here may reach the job."""

from __future__ import annotations

import functools
import logging
import sys
import weakref
from collections import deque
from time import monotonic_ns
from typing import Any

from .backward import hook_backward
from .optimizers import PrimaryOptimizer
from .wrap import Compiler, replace


class StepClock:
    """One for the process, which has imported PyTorch. To the tracer's hook on backward, it looks like a tracer."""

    device = None

    def __init__(self) -> None:
        self.distributed = False  # whether the wait for gradients is timed
        self.listeners: weakref.WeakSet[StepSubscriber] = weakref.WeakSet()
        self._last_ns = self._collective_ns = self._wait_ns = 0
        self._leader = PrimaryOptimizer(self._on_new_leader)
        try:
            self._torch = torch = sys.modules["torch"]
            Compiler.watch()
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._on_step)
            replace(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._timing_waits)
            hook_backward(self, torch.autograd)
        except Exception as error:
            logging.getLogger("iostall").warning(
                "iostall: the governor sees less, since PyTorch has changed: %r", error
            )

    def skip_step(self) -> None:
        """The one in progress holds a save, so it says nothing about the network."""
        self._last_ns = 0

    def label(self, _: str) -> int:
        return 0

    def record(self, _: int, start_ns: int, *__: object) -> None:
        self._collective_ns += monotonic_ns() - start_ns

    def _on_new_leader(self, _: Any) -> None:
        group, self._last_ns = self._torch.distributed, 0
        # On a GPU the host does not wait for the gradients, so its times would say nothing.
        self.distributed = group.is_available() and group.is_initialized() and not self._torch.cuda.is_initialized()

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        if Compiler.is_compiling() or not self._leader.counts(optimizer):
            return
        now = monotonic_ns()
        for listener in [one for one in self.listeners if self._last_ns and not one.is_deaf]:
            listener.hear(((now - self._last_ns) / 1e9, self._collective_ns / 1e9 or None, self._wait_ns / 1e9))
        self._last_ns, self._collective_ns, self._wait_ns = now, 0, 0

    def _timing_waits(self, original: Any) -> Any:
        def __next__(iterator: Any) -> Any:
            if Compiler.is_compiling():
                return original(iterator)
            start_ns = monotonic_ns()
            batch = original(iterator)
            self._wait_ns += monotonic_ns() - start_ns
            return batch

        return __next__


class StepSubscriber:
    def __init__(self) -> None:
        self.steps: deque[tuple[float, float | None, float]] = deque(maxlen=1000)
        self.is_deaf = False  # while the local write competes for the CPU, steps are neither baseline nor harm
        pulse().listeners.add(self)

    def hear(self, step: tuple[float, float | None, float]) -> None:
        """Its seconds: in all, in collectives, and waiting for the loader."""
        self.steps.append(step)

    def take(self) -> list[tuple[float, float | None, float]]:
        return [self.steps.popleft() for _ in range(len(self.steps))]


@functools.cache
def pulse() -> StepClock:
    return StepClock()
