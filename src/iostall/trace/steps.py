"""Counts steps by the optimizer, since a batch is not a step: frameworks read ahead and accumulate."""

from __future__ import annotations

import sys
import weakref

from .cuda import DeviceTimer
from .tracer import Tracer
from .wrap import Compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


# Another optimizer takes over from a leader that is still alive after this many steps in a row. Until then
# its steps cannot be told from those of a critic, which steps several times for each of the generator's.
_TAKEOVER_STEPS = 8


class Leader:
    """With several optimizers (a GAN, one wrapping another, one per parameter) only the leader's steps count."""

    def __init__(self, on_change: Callable[[Any], None]) -> None:
        self._on_change = on_change
        self._leader: weakref.ref[Any] | None = None
        self._steps_since_leader: dict[int, int] = {}

    def counts(self, optimizer: Any) -> bool:
        leader = self._leader() if self._leader else None
        if leader is not optimizer:
            steps = self._steps_since_leader[id(optimizer)] = self._steps_since_leader.get(id(optimizer), 0) + 1
            if leader is not None and steps <= _TAKEOVER_STEPS:
                return False
            self._leader = weakref.ref(optimizer)
            self._on_change(optimizer)
        if self._steps_since_leader:
            self._steps_since_leader.clear()
        return True


class StepCounter:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._leader = tracer, Leader(self._find_device)

    def __call__(self, optimizer: Any, *_: Any) -> None:
        if not Compiler.is_compiling() and self._leader.counts(optimizer) and not self._tracer.manual_steps:
            self._tracer.step()

    def _find_device(self, optimizer: Any) -> None:
        try:
            device = optimizer.param_groups[0]["params"][0].device
        except (AttributeError, LookupError):
            return
        if device.type == "cuda" and self._tracer.device is None:
            self._tracer.device = DeviceTimer(sys.modules["torch"], device, self._tracer.warn)
            self._tracer.note("gpu", device=str(device))


def hook_optimizers(tracer: Tracer, module: Any) -> None:
    module.register_optimizer_step_post_hook(StepCounter(tracer))
