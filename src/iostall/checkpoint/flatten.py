"""From nested state to its leaves, under the keys that DCP and its get_state_dict would give them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from iostall.errors import CheckpointError

# A key of a dict stands for itself, and an index into a list is a list of one number.
KeyPath = tuple[Any, ...]
_COMPILED = "_orig_mod."


class Leaf(NamedTuple):
    key: str
    path: KeyPath
    value: Any
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # its offsets in a whole of this shape


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def unwrapped(module: Any) -> Any:
    while isinstance(module, torch.nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) if hasattr(module, "_orig_mod") else module.module
    if type(module).__name__ == "FullyShardedDataParallel":
        raise CheckpointError("the first FSDP is not supported; use fully_shard, or pass what get_state_dict returns")
    return module


def plain_name(name: str) -> str:
    return name.replace(_COMPILED, "").replace("_checkpoint_wrapped_module.", "")


class Names:
    """The names of an optimizer's parameters, found in the modules beside it. They hold at any world size."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._state = state
        self._names: dict[int, str] | None = None

    def of(self, optimizer: Any) -> list[str] | list[int]:
        """Or their numbers, as the optimizer has them, if some have no name or two have the same."""
        if self._names is None:
            found = (pair for module in _modules(self._state) for pair in unwrapped(module).named_parameters())
            self._names = {id(parameter): plain_name(name) for name, parameter in reversed(list(found))}
        names = [self._names.get(id(one), "") for group in optimizer.param_groups for one in group["params"]]
        return names if all(names) and len(set(names)) == len(names) else list(range(len(names)))


def flatten(state: Mapping[Any, Any]) -> list[Leaf]:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"the state must be a dict, such as {{'model': model}}, and not a {type(state).__name__}")
    leaves: list[Leaf] = []
    names = Names(state)

    def visit(key: str, path: KeyPath, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            leaves.append(Leaf(key, path, value))
            return
        value = _contents(value, names)
        if isinstance(value, Mapping) and (value or not path):
            for name, inner in value.items():
                visit(f"{key}.{name}" if path else str(name), (*path, name), inner)
        elif is_branch(value):
            for index, inner in enumerate(value):
                visit(f"{key}.{index}", (*path, [index]), inner)
        elif _hides_objects(value):
            raise CheckpointError(f"{key} is a tuple of things that must be restored in place; make it a list")
        else:
            leaves.append(Leaf(key, path, value))

    visit("", (), state)
    if len({leaf.key for leaf in leaves}) < len(leaves):
        keys = sorted(leaf.key for leaf in leaves)
        twice = next(one for one, other in itertools.pairwise(keys) if one == other)
        raise CheckpointError(f"two entries of the state have the key {twice} once it is flattened; rename one")
    return leaves


def is_branch(value: Any) -> bool:
    """A list of plain values is one value."""
    return isinstance(value, list) and any(
        isinstance(one, (Mapping, torch.Tensor)) or is_stateful(one) or is_branch(one) for one in value
    )


def has_parameter_state(value: Any) -> bool:
    """Wrappers that shard or nest an optimizer have a state of another form, and are treated like any Stateful."""
    return isinstance(value, torch.optim.Optimizer) and type(value).state_dict is torch.optim.Optimizer.state_dict


def _hides_objects(value: Any) -> bool:
    """To DCP a tuple is one value, which comes back as a copy."""
    return isinstance(value, (tuple, list)) and any(
        is_stateful(one) or isinstance(one, torch.nn.Parameter) or _hides_objects(one) for one in value
    )


def _contents(value: Any, names: Names) -> Any:
    if isinstance(value, torch.nn.Module):
        return {plain_name(name): inner for name, inner in unwrapped(value).state_dict().items()}
    if has_parameter_state(value):
        own, content = names.of(value), value.state_dict()
        groups = [{**group, "params": [own[number] for number in group["params"]]} for group in content["param_groups"]]
        state = {own[key] if isinstance(key, int) else key: inner for key, inner in content["state"].items()}
        return {**content, "state": state, "param_groups": groups}
    return value.state_dict() if is_stateful(value) else value


def _modules(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.nn.Module):
        yield value
    elif isinstance(value, (Mapping, list)):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _modules(inner)
