"""The list of what is hooked, and the tracer's entry point.

Each function is wrapped as soon as its own module has loaded. Every later import then sees the wrapper,
and PyTorch's tables that are keyed by function stay consistent.
"""

from __future__ import annotations

import contextlib
import sys

from ..inject import backward
from ..inject.wrap import Compiler
from ..recording.schema import Flag, Kind
from . import checkpoints, collectives, loaders, steps
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

# By module: what is lost without the hook, and the hook.
_HOOKS: dict[str, tuple[str, Callable[[Tracer, Any], None]]] = {
    "torch.utils.data._utils.fetch": ("fetches", loaders.hook_fetchers),
    "torch.utils.data.dataloader": ("loader waits", loaders.hook_data_loader),
    "torchdata.stateful_dataloader.stateful_dataloader": (
        "epoch starts",
        lambda tracer, module: loaders.hook_epochs(tracer, module.StatefulDataLoader),
    ),
    "torch.optim.optimizer": ("optimizer steps", steps.hook_optimizers),
    "torch.autograd": ("waits for gradients", backward.hook_backward),
    "torch.distributed.distributed_c10d": ("collectives", collectives.hook_calls),
    "torch.distributed": ("asynchronous collectives", collectives.hook_waits),
    "torch.serialization": ("pauses in torch.save", checkpoints.hook_torch_save),
    "torch.distributed.checkpoint.state_dict_saver": ("pauses in DCP", checkpoints.hook_dcp),
    "safetensors.torch": ("pauses in safetensors", checkpoints.hook_safetensors),
    "safetensors.numpy": ("pauses in safetensors", checkpoints.hook_safetensors),
    "safetensors.flax": ("pauses in safetensors", checkpoints.hook_safetensors),
    "torch": ("compiled regions", lambda tracer, module: Compiler.watch()),
}
_PART_OF_TORCH = ("torch.utils.data._utils.fetch", "torch.utils.data.dataloader", "torch.optim.optimizer")


class Hooks:
    """``iterate``, ``span``, ``step`` and ``flushed`` are also called by other releases: keep them as they are."""

    def __init__(self, address: str) -> None:
        self.tracer = Tracer(address)

    def wants(self, module_name: str) -> bool:
        return module_name in _HOOKS

    def imported(self, module: Any) -> None:
        what, hook = _HOOKS[module.__spec__.name]
        try:
            hook(self.tracer, module)
        except Exception as error:
            self.tracer.warn(f"{what} are not traced, because {module.__name__} has changed: {error}")
        if module.__name__ == "torch":
            for name in _PART_OF_TORCH:
                if name not in sys.modules:
                    self.tracer.warn(f"{_HOOKS[name][0]} are not traced, because this PyTorch has no {name}")

    def iterate(self, iterable: Iterable[Any]) -> Iterator[Any]:
        return loaders.TimedIterator(self.tracer, iterable)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        token, flags = self.tracer.begin(Kind.CHECKPOINT if name == "checkpoint" else Kind.SPAN), Flag.FAILED
        try:
            yield
            flags = 0
        finally:
            if token:
                self.tracer.end(token, self.tracer.label(name), flags)

    def step(self) -> None:
        if not Compiler.is_compiling():
            self.tracer.step(manual=True)

    def flushed(self, start_ns: int, duration_ns: int, size_bytes: int, step: int, mode: str) -> None:
        self.tracer.relay(Kind.FLUSH, start_ns, duration_ns, self.tracer.label(mode), step, size_bytes)
