"""The entry point of an isolated run in each Python of the job."""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...inject.wrap import replace
from ...trace.loaders import TimedIterator
from .events import BATCHES, REPLAYED, STOP, IsolationEvents
from .guard import Guard
from .replay import Replay

ENOUGH = "enough steps"
_ORPHAN_SECONDS = 60.0
# By module: a function that saves from C, and the position and the name of its path.
_SAVES = {
    "torch.serialization": ("save", 1, "f"),
    "torch.jit._serialization": ("save", 1, "f"),  # PyTorch 2.16 no longer has it as torch.jit.save
    "torch.export": ("save", 1, "f"),
    "safetensors": ("serialize_file", 1, "filename"),
}
_LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}


class Hooks:
    def __init__(self, setting: str) -> None:
        self._plan = json.loads(setting)
        self._news = IsolationEvents(self._plan["news"])
        self._guard = Guard(self._plan["allowed"], self._stop, self._news)
        self._tracing = vars(sys)["_iostall_hooks"]()
        self._batches, self._has_optimizer = 0, False
        self._replays: dict[int, tuple[Any, Replay]] = {}
        self._tracing.tracer.after_step = self._after_step
        replace(self._tracing, "iterate", lambda original: lambda loader: self._epoch(loader, original))
        random.seed(0)  # so that each run reads the same samples

    def wants(self, name: str) -> bool:
        return name in (*_SAVES, *_LOADERS, "torch", "h5py")

    def imported(self, module: Any) -> None:
        name = module.__spec__.name
        try:
            if name in _SAVES:
                self._guard.watch(module, *_SAVES[name])
            elif name in _LOADERS:
                loader_class = getattr(module, _LOADERS[name])
                replace(loader_class, "__iter__", lambda original: lambda loader: self._epoch(loader, original))
            elif name == "h5py":
                self._guard.watch_h5py(module)
            else:
                self._hook_torch(module)
        except Exception as error:
            self._stop(f"{name} has changed, so its saves could not be guarded: {error!r}")

    def _hook_torch(self, torch: Any) -> None:
        def wrapper(original: Any) -> Any:
            def __init__(*args: Any, **kwargs: Any) -> None:
                self._has_optimizer = True
                original(*args, **kwargs)

            return __init__

        replace(torch.optim.Optimizer, "__init__", wrapper)
        for scripted in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
            for name in {"save", "_save_for_lite_interpreter"} & vars(scripted).keys():
                self._guard.watch(scripted, name, 1, "f")
        torch.default_generator.manual_seed(0)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(0)

    def _epoch(self, loader: Any, start: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        if self._plan["replayed_batches"]:
            _, replay = self._replays.setdefault(id(loader), (loader, Replay(self._plan["replayed_batches"])))
            self._news.tell(REPLAYED)
            batches = TimedIterator(self._tracing.tracer, replay.epoch(loader, start))
            return _Counted(batches, loader, self._after_batch)
        return _Counted(start(loader), loader, self._after_batch)

    def _after_step(self, count: int) -> None:
        self._has_optimizer = True
        if count >= self._plan["steps"]:
            self._stop(ENOUGH)

    def _after_batch(self) -> None:
        self._batches += 1
        if self._batches > self._plan["steps"] and not self._has_optimizer:
            self._news.tell(BATCHES)
            self._stop(ENOUGH)

    def _stop(self, reason: str) -> None:
        """It neither raises nor returns, since a job may save in its handlers. `isolate` kills it."""
        self._news.tell(STOP, reason)
        deadline = time.monotonic() + _ORPHAN_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BaseException):
                time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)


class _Counted:
    def __init__(self, iterator: Iterator[Any], loader: Any, count: Callable[[], None]) -> None:
        self._iterator, self._loader, self._count = iterator, loader, count

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> _Counted:
        return self

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._count()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)
