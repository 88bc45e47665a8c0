"""Puts a saved state back into the user's objects. Everything is checked before anything is changed."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from iostall.checkpoint.flatten import Names, has_parameter_state, is_sharded, is_stateful, plain_name, unwrapped
from iostall.checkpoint.layout import Item
from iostall.errors import CheckpointError

_ABSENT: Any = object()


@dataclass(frozen=True)
class Stored:
    item: Item
    read: Callable[[], Any]


class _Branch(dict[Any, Any]):
    """A dict or a list of the saved state."""

    is_list = False


class Application:
    """First fill the tensors in ``fills``, then call ``finish``."""

    def __init__(self, state: MutableMapping[Any, Any], stored: list[Stored], *, everything: bool = False) -> None:
        """Entries at the top that ``state`` lacks are left out, unless ``everything`` is asked for."""
        self.fills: list[tuple[Stored, Any]] = []
        self._last: list[Callable[[], object]] = []
        self._names, tree = Names(state), _tree(stored)
        wanted = {str(key) for key in state}
        chosen = _Branch({key: inner for key, inner in tree.items() if everything or str(key) in wanted})
        self._into_mapping("", state, chosen)

    def finish(self) -> None:
        for step in self._last:
            step()

    def _merge(self, key: str, current: Any, saved: Any, *, strict: bool = True) -> Any:
        """What is to stand in the place of ``current``. An object's own state may change its form: it is not strict."""
        if isinstance(current, torch.nn.Module):
            self._into_module(key, unwrapped(current), saved)
        elif has_parameter_state(current):
            self._into_optimizer(key, current, saved)
        elif is_stateful(current):
            self._last.append(
                partial(current.load_state_dict, self._merge(key, current.state_dict(), saved, strict=False))
            )
        elif isinstance(saved, Stored):
            return self._leaf(key, current, saved, strict)
        elif isinstance(current, torch.Tensor) and strict:
            raise _cannot(key, "it is a tensor here, and was a dict or a list")
        elif saved.is_list:
            old = current if isinstance(current, list) else []
            if strict and len(old) > len(saved):
                raise _cannot(f"{key}.{len(saved)}", "it is not in the checkpoint")
            merged = [
                self._merge(f"{key}.{n}", old[n] if n < len(old) else _ABSENT, saved[n], strict=strict)
                for n in sorted(saved)
            ]
            if not (strict and old is current):
                return merged
            self._last.append(partial(old.__setitem__, slice(None), merged))
        elif strict and isinstance(current, MutableMapping):
            self._into_mapping(f"{key}.", current, saved)
        else:
            return self._like(key, current if isinstance(current, Mapping) else {}, saved)
        return current

    def _into_mapping(self, prefix: str, current: MutableMapping[Any, Any], saved: _Branch) -> None:
        pairs = _paired(current, saved)
        for name in current:
            if name not in pairs:
                raise _cannot(f"{prefix}{name}", "it is not in the checkpoint")
        merged = {
            name: self._merge(f"{prefix}{name}", current.get(name, _ABSENT), inner) for name, inner in pairs.items()
        }
        self._last.append(partial(current.update, merged))

    def _like(self, key: str, template: Mapping[Any, Any], saved: _Branch) -> Any:
        """A new mapping of the template's type, such as a Counter."""
        pairs = _paired(template, saved)
        for name, inner in template.items():
            if name not in pairs and isinstance(inner, torch.Tensor):
                raise _cannot(f"{key}.{name}", "it is not in the checkpoint")
        merged: Any = copy.copy(template) if isinstance(template, dict) else {}
        merged.clear()
        for name, inner in pairs.items():
            merged[name] = self._merge(f"{key}.{name}", template.get(name, _ABSENT), inner, strict=False)
        return merged

    def _leaf(self, key: str, current: Any, saved: Stored, strict: bool) -> Any:
        item, is_tensor = saved.item, isinstance(current, torch.Tensor)
        if item.dtype is None:
            if strict and is_tensor:
                raise _cannot(key, "it is a tensor here, and was not")
            value = saved.read()
            if isinstance(value, dict) and isinstance(current, Mapping):  # it was empty
                return self._merge(key, current, _Branch(), strict=strict)
            return value
        if is_tensor and current.is_meta:
            raise _cannot(key, "it is on the meta device; give it memory first, as with to_empty")
        if not (is_tensor and (current.dtype, tuple(current.shape)) == (item.dtype, item.whole_shape)):
            if is_tensor and (strict or is_sharded(current)):
                forms = f"{current.dtype} {list(current.shape)} here, and was {item.dtype} {list(item.whole_shape)}"
                raise _cannot(key, f"it is {forms}")
            if item.placements and not is_tensor:
                raise _cannot(key, "it was a DTensor, and the state has none to say how it is sharded now")
            current = torch.empty(item.whole_shape, dtype=item.dtype, device=current.device if is_tensor else "cpu")
        self.fills.append((saved, current))
        return current

    def _into_module(self, key: str, module: Any, saved: Any) -> None:
        current, saved = module.state_dict(), _as_branch(key, saved)
        names = {plain_name(name): name for name in current}
        if odd := [*(name for name in names if name not in saved), *(name for name in saved if name not in names)]:
            raise _cannot(f"{key}.{odd[0]}", f"it is not in the {'checkpoint' if odd[0] in names else 'module'}")
        own = {_storage(one) for one in (*module.parameters(), *module.buffers())}
        in_place = all(isinstance(one, torch.Tensor) and _storage(one) in own for one in current.values())
        for name, inner in saved.items():
            before = current[names[name]]
            current[names[name]] = self._merge(f"{key}.{name}", before, inner, strict=isinstance(before, torch.Tensor))
        if not in_place or any(map(_has_load_hooks, module.modules())):
            self._last.append(partial(module.load_state_dict, current))

    def _into_optimizer(self, key: str, optimizer: Any, saved: Any) -> None:
        """A fresh one has no state to load into, and a dummy step could change the training. So it is made here."""
        saved, groups = _as_branch(key, saved), optimizer.param_groups
        parameters = [one for group in groups for one in group["params"]]
        if "param_groups" not in saved:
            raise _cannot(key, "it is an optimizer here, and was not")
        content = self._like(key, {}, _Branch({name: inner for name, inner in saved.items() if name != "state"}))
        saved_names = [name for group in content["param_groups"] for name in group["params"]]
        names: list[Any] = self._names.of(optimizer)
        if [len(group["params"]) for group in content["param_groups"]] != [len(group["params"]) for group in groups]:
            raise _cannot(key, "its parameter groups have other sizes than in the checkpoint")
        if names and type(names[0]) is not type(saved_names[0]):  # the module was left out, then or now
            names = saved_names
        if odd := set(names) - set(saved_names):
            raise _cannot(f"{key}.state.{min(odd)}", "the saved optimizer did not have that parameter")
        numbers, content["state"] = {str(name): number for number, name in enumerate(names)}, {}
        for name, inner in _as_branch(key, saved.get("state", _Branch())).items():
            number = numbers.get(str(name), name)
            template = (
                {} if number is name and str(name) not in numbers else _templates(optimizer, parameters[number], inner)
            )
            content["state"][number] = self._merge(f"{key}.state.{name}", template, inner, strict=False)
        order = iter(range(len(names)))
        for group in content["param_groups"]:
            group["params"] = [next(order) for _ in group["params"]]
        self._last.append(partial(_load_optimizer, optimizer, parameters, content))


def _load_optimizer(optimizer: Any, parameters: list[Any], content: dict[str, Any]) -> None:
    optimizer.load_state_dict(content)
    for number, state in content["state"].items():
        for name, tensor in state.items() if isinstance(number, int) and isinstance(state, dict) else ():
            loaded = optimizer.state[parameters[number]].get(name)
            if isinstance(tensor, torch.Tensor) and isinstance(loaded, torch.Tensor) and loaded.dtype != tensor.dtype:
                optimizer.state[parameters[number]][name] = tensor.to(
                    loaded.device
                )  # PyTorch casts it to the parameter's


def _templates(optimizer: Any, parameter: Any, saved: Any) -> dict[Any, Any]:
    templates, present = {}, optimizer.state.get(parameter, {})
    for name, inner in saved.items() if isinstance(saved, _Branch) else ():
        if isinstance(inner, Stored) and (item := inner.item).dtype is not None:
            if isinstance(old := present.get(name), torch.Tensor) and (old.dtype, old.shape) == (
                item.dtype,
                item.whole_shape,
            ):
                templates[name] = old
            elif item.whole_shape == parameter.shape and name != "step":
                templates[name] = torch.empty_like(parameter, dtype=item.dtype, requires_grad=False)
            elif item.placements and is_sharded(parameter):
                mesh, placements = parameter.device_mesh, item.placements
                templates[name] = torch.distributed.tensor.empty(
                    item.whole_shape, dtype=item.dtype, device_mesh=mesh, placements=placements
                )
            elif item.placements:
                templates[name] = torch.empty(item.whole_shape, dtype=item.dtype, device=parameter.device)
    return templates


def _tree(stored: list[Stored]) -> _Branch:
    root = _Branch()
    for one in stored:
        branch, path = root, one.item.path
        for depth, part in enumerate(path, 1):
            branch.is_list = isinstance(part, list)
            name = part[0] if branch.is_list else part
            if depth == len(path):
                branch.setdefault(name, one)
            elif not isinstance(branch.get(name), _Branch):  # perhaps in place of another rank's empty dict
                branch[name] = _Branch()
            branch = branch[name]
    return root


def _as_branch(key: str, saved: Any) -> _Branch:
    if isinstance(saved, Stored) and saved.item.is_listed:
        raise _cannot(key, "it is a module or an optimizer here, and was not")
    return saved if isinstance(saved, _Branch) else _Branch()


def _paired(current: Mapping[Any, Any], saved: _Branch) -> dict[Any, Any]:
    """DCP's own planner turns every key into text."""
    spelled = {str(name): name for name in current}
    return {spelled.get(str(name), name): inner for name, inner in saved.items()}


def _storage(tensor: Any) -> int:
    with torch.no_grad():
        return int((tensor.to_local() if is_sharded(tensor) else tensor).data_ptr())


def _has_load_hooks(module: Any) -> bool:
    """PyTorch's own modules only copy, which is done already, and load_state_dict is quadratic in their number."""
    is_stock = type(module)._load_from_state_dict.__module__.startswith("torch.nn.")
    is_stock &= type(module).load_state_dict is torch.nn.Module.load_state_dict
    return not is_stock or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def _cannot(key: str, why: str) -> CheckpointError:
    return CheckpointError(f"{key} cannot be restored: {why}")
