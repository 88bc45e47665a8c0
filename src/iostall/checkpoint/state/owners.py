"""Finds the object whose state_dict() an entry of the state is.

``{"optimizer": optimizer.state_dict()}`` is a copy. Filling it would leave the optimizer with its fresh values, so a
restore looks for the live object that has exactly this state, and loads into that as well.
"""

import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from iostall.checkpoint.state import frameworks
from iostall.checkpoint.state.objects import (
    EXTRA_STATE,
    Inventory,
    cannot_restore,
    cannot_save,
    is_plain_optimizer,
    live_instances,
    local_part,
    subclasses,
)

_PASS_THE_OBJECT = "put the object itself into the state, and not its state_dict()"
# Optimizers that were seen to have no state, such as plain SGD. They spare later saves the search.
_stateless_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def is_optimizer_state(entry: Mapping[Any, Any]) -> bool:
    groups = entry.get("param_groups")
    if not isinstance(entry.get("state"), Mapping) or not isinstance(groups, list):
        return False
    return all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups)


def is_scheduler_state(entry: Mapping[Any, Any]) -> bool:
    return "last_epoch" in entry or "_schedulers" in entry


def find_owner(key: str, entry: Mapping[Any, Any], inventory: Inventory) -> Any:
    """The optimizer, scheduler or gradient scaler that the entry was taken from, or None."""
    owners = _matching_objects(entry, inventory)
    if len(owners) > 1:
        del owners
        gc.collect()
        owners = _matching_objects(entry, inventory)
    if len(owners) > 1:
        owners = [owner for owner in owners if _is_connected(owner, entry, inventory)] or owners
    if len(owners) > 1:
        raise cannot_restore(key, f"it fits {len(owners)} {type(owners[0]).__name__} objects; {_PASS_THE_OBJECT}")
    return owners[0] if owners else None


def find_extra_state_owners(key: str, entry: Mapping[Any, Any], inventory: Inventory) -> dict[str, Any]:
    """For a module's state_dict: by the name of each extra state in it, the live module that it was taken from."""
    names = [name for name in entry if isinstance(name, str) and name.endswith(EXTRA_STATE)]
    if not names or not hasattr(entry, "_metadata"):
        return {}
    stock = torch.nn.Module.get_extra_state
    classes = {kind for kind in subclasses(torch.nn.Module) if getattr(kind, "get_extra_state", stock) is not stock}
    in_state = {id(part) for module in inventory.modules.values() for part in module.modules()}
    gc.collect()
    by_memory: dict[frozenset[Any], list[Any]] = {}
    for module in live_instances(classes):
        by_memory.setdefault(_memory_of(module.state_dict(), ""), []).append(module)
    owners = {}
    for name in names:
        modules = by_memory.get(_memory_of(entry, name.removesuffix(EXTRA_STATE)), [])
        modules = [module for module in modules if id(module) not in in_state]
        if len(modules) > 1:
            raise cannot_restore(f"{key}.{name}", f"it fits {len(modules)} modules; {_PASS_THE_OBJECT}")
        if modules:
            owners[name] = modules[0]
    return owners


def refuse_stale_optimizer_states(inventory: Inventory) -> None:
    """A state_dict() that was taken before the first step never gets the moments, however often it is saved."""
    for key, entry in inventory.mappings.items():
        if not is_optimizer_state(entry) or entry["state"]:
            continue
        sizes = _sizes_in(entry)
        if any(not known.state and _group_sizes(known.param_groups) == sizes for known in _stateless_optimizers):
            continue
        alike = [
            optimizer for optimizer in _live_optimizers(inventory) if _group_sizes(optimizer.param_groups) == sizes
        ]
        _stateless_optimizers.update(optimizer for optimizer in alike if not optimizer.state)
        if alike and all(optimizer.state for optimizer in alike):
            raise cannot_save(key, f"it was taken before the optimizer's first step; {_PASS_THE_OBJECT}")


def refuse_unrestorable_copies(inventory: Inventory) -> None:
    """Those for which a restore could not find the owner, or which lack the owner's state."""
    first_of_form: dict[Any, str] = {}
    for key, entry in inventory.mappings.items():
        if "loss_scaler" in entry and "partition_count" in entry:
            raise cannot_save(key, "it is the state of a DeepSpeed optimizer; put the engine into the state")
        form = _ambiguous_form(entry)
        if form is not None and first_of_form.setdefault(form, key) != key:
            raise cannot_save(key, f"a restore could not tell it from {first_of_form[form]}; {_PASS_THE_OBJECT}")
    copies = {key: entry for key, entry in inventory.mappings.items() if hasattr(entry, "_metadata")}
    if copies:
        _refuse_zero_copies(copies, inventory)
    for key, entry in copies.items():
        bare = [name for name in entry if str(name).endswith(EXTRA_STATE)]
        bare = [name for name in bare if not _memory_of(entry, name.removesuffix(EXTRA_STATE))]
        if len(bare) > 1:
            raise cannot_save(key, f"a restore could not tell {bare[0]} from {bare[1]}; {_PASS_THE_OBJECT}")


def _ambiguous_form(entry: Mapping[Any, Any]) -> Any:
    """Equal for two entries whose fresh owners may have equal states."""
    if "_growth_tracker" in entry:
        return "scaler"
    if not is_optimizer_state(entry):
        return None
    groups = entry["param_groups"]
    if not all(isinstance(number, int) for group in groups for number in group["params"]):
        return None  # what get_state_dict returns, which the job gives to set_state_dict
    return _sizes_in(entry), tuple(frozenset(group) for group in groups)


def _refuse_zero_copies(copies: dict[str, Mapping[Any, Any]], inventory: Inventory) -> None:
    classes = {kind for kind in subclasses(torch.nn.Module) if kind.__name__ == "DeepSpeedEngine"}
    if not classes:
        return
    for engine in live_instances(set[type]().union(*map(subclasses, classes))):
        if problem := frameworks.problem_with_module(engine.module, inventory):
            own = {_memory_of(engine.state_dict(), ""), _memory_of(engine.module.state_dict(), "")}
            for key, entry in copies.items():
                if _memory_of(entry, "") in own:
                    raise cannot_save(key, problem)


def _matching_objects(entry: Mapping[Any, Any], inventory: Inventory) -> list[Any]:
    if is_optimizer_state(entry):
        candidates = _live_optimizers(inventory)
    elif is_scheduler_state(entry):
        candidates = _live_outside(torch.optim.lr_scheduler.LRScheduler, inventory)
    elif "_growth_tracker" in entry:
        candidates = _live_outside(torch.amp.GradScaler, inventory)
    else:
        return []
    return [candidate for candidate in candidates if _is_same_state(entry, candidate.state_dict())]


def _live_optimizers(inventory: Inventory) -> list[Any]:
    found = _live_outside(torch.optim.Optimizer, inventory)
    return [optimizer for optimizer in found if is_plain_optimizer(optimizer) and "param_groups" in vars(optimizer)]


def _live_outside(base: type, inventory: Inventory) -> list[Any]:
    """An object that is in the state itself is restored from its own entry."""
    in_state = set(map(id, inventory.statefuls.values()))
    return [instance for instance in live_instances(subclasses(base)) if id(instance) not in in_state]


def _is_same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same_state(first[name], second[name]) for name in first)
    if isinstance(first, (list, tuple)) and type(first) is type(second):
        return len(first) == len(second) and all(map(_is_same_state, first, second))
    return isinstance(first, (int, float, str)) and type(first) is type(second) and first == second


def _is_connected(owner: Any, entry: Mapping[Any, Any], inventory: Inventory) -> bool:
    """An optimizer by training tensors of the state, and a scheduler by sharing a list with its state_dict."""
    if not isinstance(owner, torch.optim.Optimizer):
        return any(isinstance(value, list) and value is entry[name] for name, value in owner.state_dict().items())
    tensors = list(inventory.tensors.values())
    for module in inventory.modules.values():
        tensors.extend(module.parameters())
    pointers = {local_part(tensor).data_ptr() for tensor in tensors}
    return all(
        local_part(parameter).data_ptr() in pointers for group in owner.param_groups for parameter in group["params"]
    )


def _memory_of(state: Mapping[Any, Any], prefix: str) -> frozenset[Any]:
    """The tensors of a module's state_dict share their memory with the module, and so identify it."""
    return frozenset(
        (name.removeprefix(prefix), local_part(value).data_ptr())
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and name.startswith(prefix) and not name.endswith(EXTRA_STATE)
    )


def _group_sizes(groups: list[Any]) -> tuple[int, ...]:
    return tuple(len(group["params"]) for group in groups)


def _sizes_in(entry: Mapping[Any, Any]) -> tuple[int, ...]:
    return _group_sizes(entry["param_groups"])
