"""Counts steps by the optimizer, since a batch is not a step: frameworks read ahead and accumulate."""

from __future__ import annotations

import sys

from ..inject.optimizers import PrimaryOptimizer
from ..inject.wrap import Compiler
from .cuda import DeviceTimer
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class StepCounter:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._leader = tracer, PrimaryOptimizer(self._find_device)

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
