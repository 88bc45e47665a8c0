"""Restores a pickled value into the object that the job already has, since the job may hold it by another name.

Each mutable part of the saved value is paired with the part that stands in its place now, and that part is changed:
tensors, arrays, random generators, containers, modules, and the attributes of plain objects. What cannot change, such
as a number or a tuple, is replaced in its parent.
"""

import array
import copy
import copyreg
import dataclasses
import operator
import types
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy
import torch

from iostall.checkpoint.state import frameworks, optimizers, owners, pickling
from iostall.checkpoint.state.objects import (
    EXTRA_STATE,
    Inventory,
    cannot_restore,
    cannot_save,
    is_plain_optimizer,
    is_sharded,
    is_stateful,
    unwrap_module,
    unwrap_optimizer,
)
from iostall.errors import CheckpointError

SCALARS = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES = (list, deque, bytearray, array.array)
# These never change, though they are not compared by value.
_CONSTANTS = (slice, operator.itemgetter, operator.attrgetter, operator.methodcaller, partial, BaseException)


def refuse_unrestorable(key: str, value: Any, data: bytes, inventory: Inventory | None) -> None:
    """Rehearses the restore of a value that has been serialized as ``data``: with an inventory, in place."""
    try:
        saved = pickling.deserialize(data)
    except Exception as error:
        raise cannot_save(key, f"it cannot be unpickled again: {error!r}") from error
    if inventory is None:
        return
    pairing = _Pairing({}, is_rehearsal=True)
    pairing.pair(key, value, saved, is_entry=True)
    try:
        for plan in pairing.plans:
            plan()
    except Exception as error:
        raise cannot_save(key, f"its state cannot be read from an unpickled copy: {error!r}") from error
    restored = set(map(id, pairing.live.values()))
    for inner_key, mapping in pairing.mappings.items():
        extra_state_owners = owners.find_extra_state_owners(inner_key, mapping, inventory).values()
        for owner in (owners.find_owner(inner_key, mapping, inventory), *extra_state_owners):
            if owner is not None and id(owner) not in restored:
                raise cannot_save(
                    inner_key,
                    f"it is the state_dict() of a {type(owner).__name__} inside a tuple or an object, which a restore "
                    f"would leave as it is; put the {type(owner).__name__} itself into the state",
                )


class ValueRestorer:
    """Plans the restores of one state's values. Nothing changes until the caller runs ``copies`` and ``steps``."""

    def __init__(self) -> None:
        self.copies: list[tuple[str, Any, Any]] = []  # a key, a tensor of the job, and the saved tensor
        self.steps: list[Callable[[], object]] = []
        self._claims: dict[int, Any] = {}

    def merge(self, key: str, current: Any, saved: Any) -> Any:
        """What is to stand in the place of ``current``, which is ``current`` itself if it can be changed."""
        pairing = _Pairing(self._claims, is_rehearsal=False)
        pairing.pair(key, current, saved, is_entry=True)
        if not pairing.live:
            return saved
        self.copies += pairing.copies
        self.steps += [plan() for plan in pairing.plans]
        return pairing.resolve(saved)


class _Pairing:
    def __init__(self, claims: dict[int, Any], *, is_rehearsal: bool) -> None:
        self.live: dict[int, Any] = {}  # by the id of a saved part, the job's own part
        self.copies: list[tuple[str, Any, Any]] = []
        self.mappings: dict[str, Any] = {}  # the job's own dicts, by their keys
        # Each makes a step, once all parts are paired.
        self.plans: list[Callable[[], Callable[[], object]]] = []
        self._claims = claims  # by the id of a part of the job's, the saved part that it gets
        self._is_rehearsal = is_rehearsal
        self._visited: set[int] = set()

    def resolve(self, saved: Any) -> Any:
        """The saved value, with the job's own parts in place of those that are paired."""
        return copy.deepcopy(saved, self.live)

    def pair(self, key: str, current: Any, saved: Any, *, is_entry: bool) -> None:
        """An entry has only containers between itself and the state. Other parts are reached through an attribute."""
        if current is saved or type(current) in SCALARS or id(saved) in self._visited:
            return
        if type(saved) not in SCALARS:
            self._visited.add(id(saved))
        if isinstance(current, torch.Tensor):
            self._pair_tensor(key, current, saved, is_entry)
        elif isinstance(current, torch.nn.Module):
            self._pair_module(key, current, saved)
        elif type(current) is not type(saved):
            if is_stateful(current):
                raise cannot_restore(key, f"it is a {type(current).__name__} here, and was a {type(saved).__name__}")
        elif _is_process_state(current):
            self.live[id(saved)] = current
        elif isinstance(current, numpy.ndarray):
            self._pair_array(key, current, saved, is_entry)
        elif is_stateful(current):
            self._pair_stateful(key, unwrap_optimizer(current), unwrap_optimizer(saved))
            self.live[id(saved)] = current
        elif isinstance(current, tuple):
            self._pair_elements(key, current, saved, is_entry)
        elif _is_immutable(current, saved):
            if _is_frozen(current) and not _is_singleton(saved):
                self._pair_attributes(key, current, saved)
        else:
            restore = self._restorer(key, current, saved, is_entry)
            if restore and self._claim(current, saved):
                restore()

    def _restorer(self, key: str, current: Any, saved: Any, is_entry: bool) -> Callable[[], None] | None:
        """How a mutable object takes the saved state, if there is a way."""
        if isinstance(current, torch.Generator):
            return partial(self._later, current.set_state, saved.get_state)
        if isinstance(current, numpy.random.Generator):
            return partial(self.pair, key, current.bit_generator, saved.bit_generator, is_entry=is_entry)
        if isinstance(current, (dict, set, *_SEQUENCES)):
            return partial(self._restore_container, key, current, saved, is_entry)
        if isinstance(current, _CONSTANTS) or _is_singleton(saved):
            return None
        if isinstance(current, types.SimpleNamespace) or _is_written_in_python(current):
            return partial(self._restore_attributes, key, current, saved)
        reduced = saved.__reduce_ex__(4)
        if hasattr(current, "__setstate__") and len(reduced) > 2 and reduced[2] is not None:
            return partial(self._later, current.__setstate__, lambda: reduced[2])
        if is_entry and self._is_rehearsal:
            raise cannot_save(
                key,
                f"a {type(current).__name__} cannot be restored in place; keep it in an object that has state_dict "
                "and load_state_dict",
            )
        return None

    def _claim(self, current: Any, saved: Any) -> bool:
        """False if the job has one object in two places, and the saved ones differ. The second then gets its own."""
        first = self._claims.setdefault(id(current), saved)
        if first is not saved and pickling.serialize(first) != pickling.serialize(saved):
            return False
        self.live[id(saved)] = current
        return True

    def _later(self, setter: Callable[[Any], object], getter: Callable[[], Any]) -> None:
        self.plans.append(lambda: partial(setter, getter()))

    def _pair_tensor(self, key: str, current: Any, saved: Any, is_entry: bool) -> None:
        if is_sharded(current):
            raise self._refusal(key, "it is a DTensor inside a tuple or an object; put it into a dict or a list")
        is_tensor = isinstance(saved, torch.Tensor)
        if is_tensor and (current.dtype, current.shape, current.layout) == (saved.dtype, saved.shape, saved.layout):
            self.live[id(saved)] = current
            self.copies.append((key, current, saved))
        elif (is_entry and current.numel()) or isinstance(current, torch.nn.Parameter):
            raise cannot_restore(key, f"it is {_form(current)} here, and was {_form(saved)}")
        elif is_tensor:
            self.live[id(saved)] = saved.to(current.device)

    def _pair_array(self, key: str, current: Any, saved: Any, is_entry: bool) -> None:
        if (current.dtype, current.shape) != (saved.dtype, saved.shape):
            if is_entry and current.size:
                raise cannot_restore(key, f"it is {_form(current)} here, and was {_form(saved)}")
        elif current.flags.writeable and self._claim(current, saved):
            self._later(partial(current.__setitem__, ...), lambda: saved)

    def _pair_module(self, key: str, current: Any, saved: Any) -> None:
        if not isinstance(saved, torch.nn.Module):
            raise cannot_restore(key, f"it is a module here, and was a {type(saved).__name__}")
        self.live[id(saved)] = current
        current = unwrap_module(current)
        saved = unwrap_module(saved)
        if problem := frameworks.problem_with_module(current, None):
            raise self._refusal(key, problem)
        parts = dict(current.named_modules())
        for name, part in saved.named_modules():
            if name in parts:
                self.live[id(part)] = parts[name]
        present = current.state_dict(keep_vars=True)
        stored = saved.state_dict(keep_vars=True)
        if unmatched := sorted(present.keys() ^ stored.keys()):
            lacking = "checkpoint" if unmatched[0] in present else "module"
            raise cannot_restore(f"{key}.{unmatched[0]}", f"it is not in the {lacking}")
        for name, value in present.items():
            if isinstance(value, torch.Tensor) and not name.endswith(EXTRA_STATE):
                self.pair(f"{key}.{name}", value, stored[name], is_entry=False)
        self._later(current.load_state_dict, saved.state_dict)

    def _pair_stateful(self, key: str, current: Any, saved: Any) -> None:
        if problem := frameworks.problem_with_optimizer(current):
            raise self._refusal(key, problem)
        self.live[id(saved)] = current
        if not is_plain_optimizer(current):
            self._later(current.load_state_dict, saved.state_dict)
            return

        def checked_state() -> Any:
            present = [[id(parameter) for parameter in group["params"]] for group in current.param_groups]
            stored = [
                [id(self.live.get(id(parameter))) for parameter in group["params"]] for group in saved.param_groups
            ]
            unpaired = id(None)
            if list(map(len, present)) != list(map(len, stored)) or any(
                then not in (now, unpaired)
                for group, stored_group in zip(present, stored, strict=True)
                for now, then in zip(group, stored_group, strict=True)
            ):
                raise cannot_restore(key, "it has other parameters, or has them in another order")
            return saved.state_dict()

        self._later(partial(optimizers.load_exactly, current), checked_state)

    def _pair_elements(self, key: str, current: Any, saved: Any, is_entry: bool) -> None:
        for index, (now, then) in enumerate(zip(current, saved, strict=False)):
            self.pair(f"{key}.{index}", now, then, is_entry=is_entry and isinstance(current, (tuple, list)))
        if isinstance(current, tuple) and is_entry:
            for index, now in enumerate(current[len(saved) :], len(saved)):
                if isinstance(now, (torch.Tensor, numpy.ndarray)):
                    raise cannot_restore(f"{key}.{index}", "it is not in the checkpoint")

    def _restore_container(self, key: str, current: Any, saved: Any, is_entry: bool) -> None:
        if isinstance(current, dict):
            self.mappings[key] = current
            for name in saved.keys() & current.keys():
                self.pair(f"{key}.{name}", current[name], saved[name], is_entry=is_entry)
            self._later(partial(_refill, current), lambda: self.resolve(list(saved.items())))
        else:
            if isinstance(current, (list, deque)):
                self._pair_elements(key, current, saved, is_entry)
            self._later(partial(_refill, current), lambda: self.resolve(list(saved)))
        self._restore_attributes(key, current, saved)

    def _pair_attributes(self, key: str, current: Any, saved: Any) -> None:
        present = _attributes(current)
        for name, value in _attributes(saved).items():
            if name in present:
                self.pair(f"{key}.{name}", present[name], value, is_entry=False)

    def _restore_attributes(self, key: str, current: Any, saved: Any) -> None:
        self._pair_attributes(key, current, saved)
        self._later(partial(_set_attributes, current), lambda: self.resolve(_attributes(saved)))

    def _refusal(self, key: str, reason: str) -> CheckpointError:
        return cannot_save(key, reason) if self._is_rehearsal else cannot_restore(key, reason)


def _is_immutable(current: Any, saved: Any) -> bool:
    """Like a date or a path, it hashes by its value. Changing it would also change the dicts that have it as a key."""
    kind: Any = type(current)
    if dataclasses.is_dataclass(current):
        return bool(kind.__dataclass_params__.frozen)
    if kind.__hash__ is None or kind.__hash__ is object.__hash__:
        return False
    is_hashed_by_name = hasattr(current, "__dict__") and not _is_frozen(current) and current == saved
    return not is_hashed_by_name


def _is_frozen(value: Any) -> bool:
    """Its attributes cannot be set, but may be mutable themselves."""
    kind: Any = type(value)
    return kind.__setattr__ is not object.__setattr__


def _is_singleton(value: Any) -> bool:
    """Like a class, a dtype or a member of an Enum: a pickle only names it, and the whole program shares it."""
    return copy.copy(value) is value


def _is_process_state(value: Any) -> bool:
    """All instances share its attributes, as with Accelerate's PartialState, which has this process's rank and GPU."""
    attributes = getattr(value, "__dict__", None)
    return attributes is not None and any(
        attributes is member for kind in type(value).__mro__ for member in vars(kind).values()
    )


def _is_written_in_python(value: Any) -> bool:
    """Whether its attributes are all of its state. A class in C defines a built-in __new__."""
    constructors = [vars(kind).get("__new__") for kind in type(value).__mro__[:-1]]
    return not any(isinstance(constructor, types.BuiltinFunctionType) for constructor in constructors)


def _attributes(value: Any) -> dict[str, Any]:
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**filled, **getattr(value, "__dict__", {})}


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """An attribute that the checkpoint lacks stays, unless it was only derived from the others."""
    for name in _attributes(target).keys() - attributes.keys():
        if isinstance(getattr(type(target), name, None), cached_property):
            del vars(target)[name]
    slots = copyreg._slotnames(type(target))  # type: ignore[attr-defined]
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(target, name, value)
        else:
            vars(target)[name] = value


def _refill(container: Any, contents: Iterable[Any]) -> None:
    if isinstance(container, array.array):
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for name, value in contents:
            container[name] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _form(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype} {list(value.shape)}"
    return f"a {type(value).__name__}"
