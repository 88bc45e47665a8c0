"""Tells which saved parameter and group of an optimizer is which of the present ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from iostall.checkpoint.state.objects import Inventory, cannot_restore, local_part, plain_name

# A parameter's key in the whole state, or "" if the state does not hold it, and its shape.
Identity = tuple[str, tuple[int, ...]]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterNames:
    """The names of an optimizer's parameters, found in the rest of the state. They hold at any world size."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def of(self, optimizer: Any) -> list[str] | list[int]:
        """As get_state_dict has them. Or their numbers, if some have no name or two have the same."""
        names = [self._in_modules.get(id(parameter), ("", ""))[1] for parameter in parameters_of(optimizer)]
        if _are_distinct(names):
            return names
        return list(range(len(names)))

    def identities(self, optimizer: Any) -> list[Identity]:
        """These also tell apart the parameters of two modules, and those that the state holds as tensors."""
        identities = []
        for group in optimizer.param_groups:
            for number, parameter in enumerate(group["params"]):
                if id(parameter) in self._in_modules:
                    key = ".".join(self._in_modules[id(parameter)])
                elif "param_names" in group:
                    key = group["param_names"][number]
                else:
                    key = self._in_tensors.get(_memory(parameter), "")
                identities.append((key, tuple(parameter.shape)))
        return identities

    @cached_property
    def _in_modules(self) -> dict[int, tuple[str, str]]:
        found: dict[int, tuple[str, str]] = {}
        for key, module in self._inventory.modules.items():
            for name, parameter in module.named_parameters():
                found.setdefault(id(parameter), (key, plain_name(name)))
        return found

    @cached_property
    def _in_tensors(self) -> dict[Any, str]:
        found: dict[Any, str] = {}
        for key, tensor in self._inventory.tensors.items():
            if tensor.layout == torch.strided and not tensor.is_nested:
                found.setdefault(_memory(tensor), key)
        return found


@dataclass(frozen=True)
class Matching:
    parameters: list[int]  # for each present parameter, its place among the saved ones
    groups: list[int]  # likewise


def match(
    key: str,
    optimizer: Any,
    names: ParameterNames,
    saved_groups: list[list[Any]],
    saved_identities: list[Identity] | None,
) -> Matching:
    """``saved_groups`` has the saved names or numbers. Without any names, only the order can tell."""
    saved_names = [name for group in saved_groups for name in group]
    identities = names.identities(optimizer)
    if len(identities) != len(saved_names):
        raise cannot_restore(key, f"it has {len(identities)} parameters here, and had {len(saved_names)}")
    places = _places(key, names.of(optimizer), saved_names, identities, saved_identities)
    for (name, shape), place in zip(identities, places, strict=True):
        if saved_identities and saved_identities[place][1] != shape:
            shapes = f"has the shape {list(shape)} here, and had {list(saved_identities[place][1])}"
            raise cannot_restore(key, f"its parameter {name or place} {shapes}; list the parameters in the saved order")
    return Matching(places, _match_groups(key, optimizer, places, saved_groups))


def _places(
    key: str, names: list[Any], saved_names: list[Any], identities: list[Identity], saved: list[Identity] | None
) -> list[int]:
    if not all(isinstance(name, str) for name in (*names, *saved_names)):
        names = [name for name, _ in identities]
        saved_names = [name for name, _ in saved or []]
        if not _are_distinct(names) or set(names) != set(saved_names):
            return list(range(len(names)))
    place_of = {name: place for place, name in enumerate(saved_names)}
    for name in names:
        if name not in place_of:
            raise cannot_restore(f"{key}.state.{name}", "the saved optimizer did not have that parameter")
    return [place_of[name] for name in names]


def _match_groups(key: str, optimizer: Any, places: list[int], saved_groups: list[list[Any]]) -> list[int]:
    saved_places = iter(range(len(places)))
    unmatched = {number: {next(saved_places) for _ in group} for number, group in enumerate(saved_groups)}
    present_places = iter(places)
    matched = []
    for group in optimizer.param_groups:
        members = {next(present_places) for _ in group["params"]}
        number = next((number for number, saved in unmatched.items() if saved == members), None)
        if number is not None:
            matched.append(number)
            del unmatched[number]
    if unmatched or len(matched) != len(optimizer.param_groups):
        raise cannot_restore(key, "its parameters are divided into other groups than in the checkpoint")
    return matched


def load_exactly(optimizer: Any, content: dict[str, Any]) -> None:
    """PyTorch's loader casts each tensor to its parameter's type, and garbles text. This undoes both."""
    groups_before = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(content)
    _keep_tensor_options(groups_before, optimizer.param_groups)
    parameters = parameters_of(optimizer)
    for number, saved in content["state"].items():
        if isinstance(number, int) and number < len(parameters):
            optimizer.state[parameters[number]] = _uncast(optimizer.state[parameters[number]], saved)


def _keep_tensor_options(groups_before: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """A rate that is a tensor stays the same tensor, on its device, since the job or a CUDA graph may hold it."""
    filled = set()
    for before, group in zip(groups_before, groups, strict=True):
        for name, own in before.items():
            saved = group.get(name)
            if not isinstance(own, torch.Tensor) or not isinstance(saved, torch.Tensor):
                continue
            saved = saved.to(own.device)
            has_same_form = (own.dtype, own.shape) == (saved.dtype, saved.shape)
            if has_same_form and id(own) not in filled:
                filled.add(id(own))
                own.detach().copy_(saved)
            group[name] = own if has_same_form and torch.equal(own, saved) else saved


def _uncast(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor) and loaded.dtype != saved.dtype:
        return saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({name: _uncast(loaded[name], inner) for name, inner in saved.items() if name in loaded})
    elif isinstance(loaded, list) and isinstance(saved, list):
        loaded[:] = map(_uncast, loaded, saved)
    elif isinstance(saved, str):
        return saved
    return loaded


def _are_distinct(names: list[str]) -> bool:
    return all(names) and len(set(names)) == len(names)


def _memory(tensor: Any) -> tuple[int, Any]:
    return local_part(tensor).data_ptr(), tensor.shape
