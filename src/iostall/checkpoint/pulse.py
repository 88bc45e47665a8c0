"""Times the training's steps for the governor, with no marks in the user's loop. No fault here may reach the job."""

import functools
import logging
import weakref
from collections import deque
from time import monotonic_ns
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from iostall.trace import collectives
from iostall.trace.tracer import Tracer
from iostall.trace.wrap import Compiler, replace

_TAKEOVER_STEPS = 8


class Pulse:
    """One for the process. To the tracer's hook on backward, it looks like a tracer."""

    device = None

    def __init__(self) -> None:
        self.distributed = False  # whether the wait for gradients is timed
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._last_ns = self._collective_ns = self._wait_ns = self._others_steps = 0
        self._leader: int | None = None
        try:
            Compiler.watch()
            register_optimizer_step_post_hook(self._on_step)
            replace(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._timing_waits)
            collectives.hook_backward(cast(Tracer, self), torch.autograd)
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

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        if Compiler.is_compiling():
            return
        if id(optimizer) != self._leader:
            self._others_steps += 1
            if self._leader and self._others_steps <= _TAKEOVER_STEPS:
                return
            self._leader, self._last_ns = id(optimizer), 0
            # On a GPU the host does not wait for the gradients, so its times would say nothing.
            self.distributed = (
                torch.distributed.is_available()
                and torch.distributed.is_initialized()
                and not torch.cuda.is_initialized()
            )
        now = monotonic_ns()
        for listener in [one for one in self.listeners if self._last_ns and not one.is_deaf]:
            listener.steps.append(((now - self._last_ns) / 1e9, self._collective_ns / 1e9 or None, self._wait_ns / 1e9))
        self._last_ns, self._collective_ns, self._wait_ns, self._others_steps = now, 0, 0, 0

    def _timing_waits(self, original: Any) -> Any:
        def __next__(iterator: Any) -> Any:
            if Compiler.is_compiling():
                return original(iterator)
            start_ns = monotonic_ns()
            batch = original(iterator)
            self._wait_ns += monotonic_ns() - start_ns
            return batch

        return __next__


class Listener:
    def __init__(self) -> None:
        self.steps: deque[tuple[float, float | None, float]] = deque(maxlen=1000)
        self.is_deaf = False  # while the local write competes for the CPU, steps are neither baseline nor harm
        pulse().listeners.add(self)

    def take(self) -> list[tuple[float, float | None, float]]:
        return [self.steps.popleft() for _ in range(len(self.steps))]


@functools.cache
def pulse() -> Pulse:
    return Pulse()
