"""Hooks PyTorch's loaders and optimizers for an isolated run, and seeds its random numbers."""

from __future__ import annotations

import sys
from typing import Any

from ...inject.wrap import replace
from .run import IsolatedRun


def hook_data_loader(run: IsolatedRun, module: Any) -> None:
    replace(module.DataLoader, "__iter__", run.wrap_epochs)


def hook_stateful_loader(run: IsolatedRun, module: Any) -> None:
    replace(module.StatefulDataLoader, "__iter__", run.wrap_epochs)


def hook_torch(run: IsolatedRun, torch: Any) -> None:
    def wrapper(original: Any) -> Any:
        def __init__(*args: Any, **kwargs: Any) -> None:
            run.has_optimizer = True
            original(*args, **kwargs)

        return __init__

    replace(torch.optim.Optimizer, "__init__", wrapper)
    torch.default_generator.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
