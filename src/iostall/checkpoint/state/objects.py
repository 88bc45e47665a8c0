"""Tells what kind of thing an entry of the state is, and looks behind the frameworks' wrappers."""

import gc
from collections.abc import Mapping
from typing import Any

import torch

from iostall.errors import CheckpointError

# These hand state_dict and load_state_dict on to their attribute `optimizer`, and keep nothing of their own.
_OPTIMIZER_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}
EXTRA_STATE = "_extra_state"  # ends the key of what a module's get_extra_state returns


def is_stateful(value: object) -> bool:
    if isinstance(value, type):
        return False
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def shard_of(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """A DTensor's offsets in its whole, and the whole's shape."""
    if not is_sharded(tensor):
        return None
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(tensor.shape)


def as_bytes(tensor: Any) -> Any:
    """The elements in order, as a flat tensor of bytes. It is a view where it can be."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def has_class(value: object, package: str, name: str) -> bool:
    """Like isinstance, without importing the package."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


def unwrap_module(module: Any) -> Any:
    """The module inside DDP and torch.compile."""
    while True:
        if "_orig_mod" in module._modules:
            module = module._orig_mod
        elif isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif type(module).__name__ == "FullyShardedDataParallel":
            raise CheckpointError(
                "the first FSDP is not supported; use fully_shard, or pass what get_state_dict returns"
            )
        else:
            return module


def unwrap_optimizer(value: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning. Anything else is returned as it is."""
    while isinstance(value, torch.optim.Optimizer) and any(
        kind.__name__ in _OPTIMIZER_WRAPPERS for kind in type(value).__mro__
    ):
        value = value.optimizer
    return value


def is_plain_optimizer(value: Any) -> bool:
    """Whether its state has PyTorch's form. One that shards or nests an optimizer is treated like any Stateful."""
    return isinstance(value, torch.optim.Optimizer) and type(value).state_dict is torch.optim.Optimizer.state_dict


def plain_name(name: str) -> str:
    """A parameter's name without what torch.compile and activation checkpointing insert."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def subclasses(base: type) -> set[type]:
    """With ``base`` itself."""
    return {base}.union(*map(subclasses, type.__subclasses__(base)))


def live_instances(classes: set[type]) -> list[Any]:
    """Those in this process. The search walks the whole heap, so it is not for every save.

    Each instance refers to its class. gc.get_objects would also hold on to tuples that other threads are still
    building, and make those threads fail.
    """
    return [referrer for referrer in gc.get_referrers(*classes) if type(referrer) in classes]


class Inventory:
    """The objects that a state holds directly, in its nested dicts and lists, by their flattened keys."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.modules: dict[str, Any] = {}
        self.statefuls: dict[str, Any] = {}  # optimizers too
        self.tensors: dict[str, Any] = {}
        self.mappings: dict[str, Mapping[Any, Any]] = {}
        for name, inner in state.items():
            self._visit(str(name), inner)

    def _visit(self, key: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[key] = value
        elif isinstance(value, torch.nn.Module):
            self.modules[key] = unwrap_module(value)
        elif is_stateful(value):
            self.statefuls[key] = unwrap_optimizer(value)
        elif isinstance(value, Mapping):
            self.mappings[key] = value
            for name, inner in value.items():
                self._visit(f"{key}.{name}", inner)
        elif is_branch(value):
            for index, inner in enumerate(value):
                self._visit(f"{key}.{index}", inner)


def is_branch(value: Any) -> bool:
    """Whether it is a list whose elements are saved one by one. A list of plain values is one value."""
    return isinstance(value, list) and any(
        isinstance(element, (Mapping, torch.Tensor)) or is_stateful(element) or is_branch(element) for element in value
    )


def cannot_save(key: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{key} cannot be saved: {reason}")


def cannot_restore(key: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{key} cannot be restored: {reason}")
