"""Connects the step clock to PyTorch, and starts GPU timing when the primary optimizer turns out to be on a GPU."""

from __future__ import annotations

import functools
import sys

from ..inject.steps import step_clock
from ..inject.wrap import Compiler
from .cuda import DeviceTimer
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def hook_optimizers(tracer: Tracer, module: Any) -> None:
    clock = step_clock()
    clock.subscribe_to_optimizer(functools.partial(_find_device, tracer))
    clock.watch_optimizers(module)


def hook_torch(_tracer: Tracer, _torch: Any) -> None:
    Compiler.watch()  # the clock may belong to another copy of this package, which has its own Compiler
    step_clock().watch_torch()


def _find_device(tracer: Tracer, optimizer: Any) -> None:
    try:
        device = optimizer.param_groups[0]["params"][0].device
    except (AttributeError, LookupError):
        return
    if device.type == "cuda" and tracer.device is None:
        tracer.device = DeviceTimer(sys.modules["torch"], device, tracer.warn)
        tracer.note("gpu", device=str(device))
