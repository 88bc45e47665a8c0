"""Puts a saved state back into the user's objects. Everything is checked before anything is changed."""

import copy
import logging
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from iostall.checkpoint.restore import filling, meshes
from iostall.checkpoint.restore.filling import Fill
from iostall.checkpoint.restore.saved_tree import Branch, Stored, as_branch, build_tree
from iostall.checkpoint.state import frameworks, optimizers, owners, pickling
from iostall.checkpoint.state.flatten import CONTAINER, PARAMETERS
from iostall.checkpoint.state.in_place import ValueRestorer
from iostall.checkpoint.state.objects import (
    EXTRA_STATE,
    Inventory,
    cannot_restore,
    is_plain_optimizer,
    is_sharded,
    is_stateful,
    local_part,
    plain_name,
    unwrap_module,
    unwrap_optimizer,
)

log = logging.getLogger("iostall")
_ABSENT = None


class RestorePlan:
    """First copy the tensors in ``fills``, then call ``finish``.

    What the state holds directly is restored strictly: in place, or not at all. What an object's own state_dict
    returned may have changed its form, and goes to that object's load_state_dict.
    """

    def __init__(
        self,
        state: MutableMapping[Any, Any],
        stored: list[Stored],
        *,
        everything: bool = False,
        weights_only: bool | None = False,
    ) -> None:
        """Entries at the top that ``state`` lacks are left out, unless ``everything`` is asked for."""
        self.fills: list[Fill] = []
        self._steps: list[Callable[[], object]] = []
        self._last_steps: list[Callable[[], object]] = []
        self._weights_only = weights_only
        self._inventory = Inventory(state)
        self._names = optimizers.ParameterNames(self._inventory)
        self._values = ValueRestorer()
        self._meshes = meshes.Meshes()
        self._made: dict[Any, Any] = {}  # new tensors, by their saved place
        self._borrowed: dict[int, Any] = {}  # by the address of a tensor that is filled loosely, its saved place
        wanted = {str(key) for key in state}
        chosen = Branch({key: inner for key, inner in build_tree(stored).items() if everything or str(key) in wanted})
        self._into_mapping("", state, chosen)
        for key, target, source in self._values.copies:
            self.fills.append(Fill(key, target, source.detach, None))

    def finish(self) -> None:
        for step in (*self._values.steps, *self._steps, *self._last_steps):
            step()

    def _merge(self, key: str, current: Any, saved: Any, *, strict: bool = True) -> Any:
        """Returns what is to replace ``current``, which may be ``current`` itself."""
        if isinstance(current, torch.nn.Module):
            self._into_module(key, unwrap_module(current), as_branch(key, saved))
        elif is_stateful(current):
            self._into_stateful(key, unwrap_optimizer(current), saved)
        elif isinstance(saved, Stored) and saved.item.dtype is None:
            return self._value(key, current, saved, strict)
        elif isinstance(saved, Stored):
            return self._tensor(key, current, saved, strict)
        elif isinstance(current, torch.Tensor) and strict:
            raise cannot_restore(key, "it is a tensor here, and was a dict or a list")
        elif saved.is_list:
            return self._list(key, current, saved, strict)
        elif strict and isinstance(current, MutableMapping):
            self._into_entry(key, current, saved)
        else:
            return self._new_mapping(key, current, saved, strict)
        return current

    def _build(self, key: str, saved: Any) -> Any:
        """New objects, where the job has none to fill."""
        return self._merge(key, _ABSENT, saved, strict=False)

    def _into_entry(self, key: str, current: MutableMapping[Any, Any], saved: Branch) -> None:
        """A dict of the state. If it is some object's state_dict(), that object is restored too."""
        owner = owners.find_owner(key, current, self._inventory)
        if owner is not None:
            self._into_stateful(key, owner, saved)
            self._steps.append(lambda: current.update(owner.state_dict()))
            return
        self._into_mapping(f"{key}.", current, saved)
        for name, module in owners.find_extra_state_owners(key, current, self._inventory).items():
            self._steps.append(partial(_set_extra_state, module, current, name))

    def _into_mapping(self, prefix: str, current: MutableMapping[Any, Any], saved: Branch) -> None:
        pairs = _paired(current, saved)
        for name in current:
            if name not in pairs:
                raise cannot_restore(f"{prefix}{name}", "it is not in the checkpoint")
        merged = {}
        for name, inner in pairs.items():
            is_extra_state = str(name).endswith(EXTRA_STATE)
            merged[name] = self._merge(f"{prefix}{name}", current.get(name), inner, strict=not is_extra_state)
        self._steps.append(partial(_update, current, merged, reorder=bool(prefix)))

    def _new_mapping(self, key: str, current: Any, saved: Branch, strict: bool) -> Any:
        """A mapping of the present one's type, such as a Counter, or else of the saved one's type."""
        template = current if isinstance(current, Mapping) else {}
        pairs = _paired(template, saved)
        for name, inner in template.items():
            if name not in pairs and isinstance(inner, torch.Tensor):
                raise cannot_restore(f"{key}.{name}", "it is not in the checkpoint")
        if isinstance(current, dict) and type(current) is not dict:
            merged = copy.copy(current)
            merged.clear()
        else:
            merged = self._empty_container(saved)
        for name, inner in pairs.items():
            merged[name] = self._merge(f"{key}.{name}", template.get(name), inner, strict=strict)
        return merged

    def _list(self, key: str, current: Any, saved: Branch, strict: bool) -> Any:
        present = current if isinstance(current, list) else []
        if strict and _holds_objects(present[len(saved) :]):  # plain records are dropped, as a rollback needs
            raise cannot_restore(f"{key}.{len(saved)}", "it is not in the checkpoint")
        merged = self._empty_container(saved)
        for index in sorted(saved):
            element = present[index] if index < len(present) else _ABSENT
            merged.append(self._merge(f"{key}.{index}", element, saved[index], strict=strict))
        if not strict or present is not current:
            return merged
        self._steps.append(partial(present.__setitem__, slice(None), merged))
        return current

    def _empty_container(self, saved: Branch) -> Any:
        if CONTAINER in saved.notes:
            return pickling.deserialize(saved.notes[CONTAINER], self._weights_only)
        return [] if saved.is_list else {}

    def _value(self, key: str, current: Any, saved: Stored, strict: bool) -> Any:
        if strict and isinstance(current, torch.Tensor):
            raise cannot_restore(key, "it is a tensor here, and was not")
        value = saved.read()
        if isinstance(value, dict) and isinstance(current, Mapping):  # it was empty
            return self._merge(key, current, Branch(), strict=strict)
        return self._values.merge(key, current, value) if strict else value

    def _tensor(self, key: str, current: Any, saved: Stored, strict: bool) -> Any:
        item = saved.item
        if not isinstance(current, torch.Tensor):
            return self._new_tensor(key, saved, None)
        if torch.nn.parameter.is_lazy(current):
            current.materialize(item.whole_shape, dtype=item.dtype)
        if current.is_meta:
            raise cannot_restore(key, "it is on the meta device; give it memory first, as with to_empty")
        if (current.dtype, tuple(current.shape)) != (item.dtype, item.whole_shape):
            if strict or is_sharded(current):
                forms = f"{current.dtype} {list(current.shape)} here, and was {item.dtype} {list(item.whole_shape)}"
                raise cannot_restore(key, f"it is {forms}")
            return self._new_tensor(key, saved, current.device)
        if not strict and not self._may_borrow(current, saved):
            return self._new_tensor(key, saved, current.device)
        self.fills.append(Fill(key, current, saved.read, item, saved.place))
        return current

    def _may_borrow(self, tensor: Any, saved: Stored) -> bool:
        """A fresh object may return one placeholder under several keys, which cannot take different values."""
        if is_sharded(tensor):
            return True
        if filling.is_expanded(tensor):
            return False
        return bool(self._borrowed.setdefault(tensor.data_ptr(), saved.place) == saved.place)

    def _new_tensor(self, key: str, saved: Stored, device: Any) -> Any:
        item = saved.item
        if saved.place not in self._made:
            if item.placements and device is None:
                tensor = self._meshes.empty_like(key, item)
            else:
                tensor = torch.empty(item.whole_shape, dtype=item.dtype, device=device or "cpu")
            self._made[saved.place] = tensor
            self.fills.append(Fill(key, tensor, saved.read, item, saved.place))
        return self._made[saved.place]

    def _into_stateful(self, key: str, stateful: Any, saved: Any) -> None:
        if frameworks.is_saved_by_engine(stateful, self._inventory):
            if isinstance(saved, Branch):  # a stored checkpoint may have it beside the engine
                load = partial(frameworks.load_optimizer, stateful, self._build(key, saved))
                self._last_steps.append(load)
        elif problem := frameworks.problem_with_optimizer(stateful):
            raise cannot_restore(key, problem)
        elif is_plain_optimizer(stateful):
            self._into_optimizer(key, stateful, as_branch(key, saved))
        else:
            stateful = frameworks.own_partition(stateful)
            content = self._merge(key, stateful.state_dict(), saved, strict=False)
            self._steps.append(partial(stateful.load_state_dict, content))

    def _into_module(self, key: str, module: Any, saved: Branch) -> None:
        if not frameworks.is_engine(module):
            if problem := frameworks.problem_with_module(module, self._inventory):
                raise cannot_restore(key, problem)
            self._into_weights(key, module, saved)
            return
        self._into_weights(key, module, saved.without(frameworks.ENGINE_KEY))
        self._into_engine(key, frameworks.EngineState(key, module), saved.get(frameworks.ENGINE_KEY))

    def _into_weights(self, key: str, module: Any, saved: Branch) -> None:
        current = module.state_dict()
        placeholders = frameworks.partitioned_names(module)
        names = {plain_name(name): name for name in current}
        for name, own_name in names.items():
            if name not in saved and own_name not in placeholders:
                raise cannot_restore(f"{key}.{name}", "it is not in the checkpoint")
        loading_modules = {name for name, part in module.named_modules() if _has_load_hooks(part)}
        parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)} if loading_modules else set()
        own_memory = {_address(tensor) for tensor in (*module.parameters(), *module.buffers())}
        needs_loader = bool(loading_modules)
        for name, inner in saved.items():
            if name not in names:
                raise cannot_restore(f"{key}.{name}", "it is not in the module")
            own_name = names[name]
            if own_name in placeholders:
                continue
            before = current[own_name]
            is_tensor = isinstance(before, torch.Tensor) and not name.endswith(EXTRA_STATE)
            # A module that loads by itself may resize its buffers, as quantization observers do.
            may_resize = own_name.rpartition(".")[0] in loading_modules and own_name not in parameters
            current[own_name] = self._merge(f"{key}.{name}", before, inner, strict=is_tensor and not may_resize)
            if not is_tensor or _address(before) not in own_memory:
                needs_loader = True
        if needs_loader:
            self._steps.append(partial(module.load_state_dict, current))

    def _into_engine(self, key: str, engine: frameworks.EngineState, saved: Branch | None) -> None:
        if saved is None:
            self._into_engine_without_state(key, engine)
            return
        key = f"{key}.{frameworks.ENGINE_KEY}"
        engine.check_layout(saved["layout"].read())
        for name, present in (("partitions", engine.partitions()), ("helpers", engine.helpers())):
            self._merge(f"{key}.{name}", present, saved[name])
        optimizer = self._build(f"{key}.optimizer", saved["optimizer"]) if "optimizer" in saved else None
        self._steps.append(partial(engine.load, optimizer, self._build(f"{key}.counters", saved["counters"])))

    def _into_engine_without_state(self, key: str, engine: frameworks.EngineState) -> None:
        """A stored checkpoint may hold only an engine's state_dict, and perhaps its optimizer as another entry."""
        has_optimizer = any(stateful is engine.optimizer for stateful in self._inventory.statefuls.values())
        if engine.partitions() or (engine.layout()[0] == 3 and not has_optimizer):
            raise cannot_restore(key, "the checkpoint has only placeholders for its ZeRO-3 parameters")
        if engine.optimizer is not None and not has_optimizer:
            log.warning("iostall: the checkpoint has only the weights of %s, so its optimizer starts afresh", key)
        self._steps.append(engine.load_without_optimizer)
        self._last_steps.append(partial(engine.load, None, {}))

    def _into_optimizer(self, key: str, optimizer: Any, saved: Branch) -> None:
        """Builds the optimizer's state, since a fresh one has none to fill and a dummy step could change training."""
        if "param_groups" not in saved:
            raise cannot_restore(key, "it is an optimizer here, and was not")
        content = self._build(key, saved.without("state"))
        saved_groups = content["param_groups"]
        saved_names = [name for group in saved_groups for name in group["params"]]
        matching = optimizers.match(
            key, optimizer, self._names, [group["params"] for group in saved_groups], saved.notes.get(PARAMETERS)
        )
        if matching.groups != sorted(matching.groups):
            self._refuse_with_scheduler(key, optimizer)
        numbers = {str(saved_names[place]): number for number, place in enumerate(matching.parameters)}
        parameters = optimizers.parameters_of(optimizer)
        content["state"] = {}
        for name, inner in as_branch(key, saved.get("state", Branch())).items():
            number = numbers.get(str(name))
            template = {} if number is None else _templates(optimizer, parameters[number], inner)
            merged = self._merge(f"{key}.state.{name}", template, inner, strict=False)
            content["state"][name if number is None else number] = merged
        content["param_groups"] = []
        order = iter(range(len(parameters)))
        for group, place in zip(optimizer.param_groups, matching.groups, strict=True):
            restored = {**saved_groups[place], "params": [next(order) for _ in group["params"]]}
            if "param_names" in group:
                restored["param_names"] = group["param_names"]
            content["param_groups"].append(restored)
        self._steps.append(partial(optimizers.load_exactly, optimizer, content))

    def _refuse_with_scheduler(self, key: str, optimizer: Any) -> None:
        """A scheduler keeps its rates by the position of each group, in a form that only it knows."""
        schedulers = [name for name, entry in self._inventory.mappings.items() if owners.is_scheduler_state(entry)]
        for name, stateful in self._inventory.statefuls.items():
            steered = getattr(stateful, "optimizers", [getattr(stateful, "optimizer", None)])
            if isinstance(steered, list) and any(unwrap_optimizer(wrapper) is optimizer for wrapper in steered):
                schedulers.append(name)
        if schedulers:
            raise cannot_restore(
                key,
                f"its parameter groups are in another order than in the checkpoint, and {schedulers[0]} has its rates "
                "in the saved order; list the groups in that order",
            )


def _templates(optimizer: Any, parameter: Any, saved: Any) -> dict[Any, Any]:
    """The tensors to fill with one parameter's state, on its device and sharded like it."""
    templates = {}
    present = optimizer.state.get(parameter, {})
    if not isinstance(saved, Branch):
        return {}
    for name, inner in saved.items():
        if not isinstance(inner, Stored) or inner.item.dtype is None:
            continue
        item = inner.item
        old = present.get(name)
        if isinstance(old, torch.Tensor) and (old.dtype, old.shape) == (item.dtype, item.whole_shape):
            templates[name] = old
        elif item.whole_shape == parameter.shape and name != "step":
            templates[name] = torch.empty_like(parameter, dtype=item.dtype, requires_grad=False)
        elif item.placements and is_sharded(parameter):
            templates[name] = meshes.empty_on(parameter.device_mesh, item)
        elif item.placements:
            templates[name] = torch.empty(item.whole_shape, dtype=item.dtype, device=parameter.device)
    return templates


def _holds_objects(elements: list[Any]) -> bool:
    inventory = Inventory(dict(enumerate(elements)))
    return bool(inventory.modules or inventory.statefuls or inventory.tensors)


def _paired(current: Mapping[Any, Any], saved: Branch) -> dict[Any, Any]:
    """The saved entries under the present keys. DCP's own planner turns every key into text."""
    spelled = {str(name): name for name in current}
    pairs = {}
    for name, inner in saved.items():
        pairs[name if name in current else spelled.get(str(name), name)] = inner
    return pairs


def _update(mapping: MutableMapping[Any, Any], merged: dict[Any, Any], *, reorder: bool) -> None:
    """Not by the mapping's own update, which for a Counter adds."""
    if reorder and list(mapping) != list(merged)[: len(mapping)]:
        mapping.clear()
    for name, value in merged.items():
        mapping[name] = value


def _set_extra_state(module: Any, entry: Mapping[Any, Any], name: str) -> None:
    module.set_extra_state(entry[name])


def _address(tensor: Any) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else int(local_part(tensor).data_ptr())


def _has_load_hooks(module: Any) -> bool:
    """PyTorch's own modules only copy, which is done already, and load_state_dict is quadratic in their number."""
    kind = type(module)
    if not kind._load_from_state_dict.__module__.startswith("torch.nn."):
        return True
    if kind.load_state_dict is not torch.nn.Module.load_state_dict:
        return True
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
