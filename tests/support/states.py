"""Builds training states from generated recipes, so that a saved and a fresh one have the same form and other values.

A recipe is a nested tuple, which can be sent to other ranks.
"""

import collections
import dataclasses
import itertools
import random
import types

import numpy
import torch
from hypothesis import strategies as st

DTYPES = ["bfloat16", "float32", "float64", "bool", "uint8", "int64", "complex64", "float8_e4m3fn"]
VIEWS = ["tied", "transposed", "sliced", "conjugate", "negative", "expanded", "reinterpreted", "unfolded"]
OBJECTS = [
    "number", "text", "array", "numpy-generator", "random-state", "python-generator", "torch-generator", "history",
    "set", "deque", "counter", "eager", "extra-state", "stateful", "training", "state-dicts", "iterator", "function",
]  # fmt: skip
CONTAINERS = ["dict", "list", "tuple", "object", "namespace", "frozen", "slots", "ordered", "default"]

_SHAPES = st.lists(st.integers(0, 4), max_size=3).map(tuple) | st.just((600, 500))
_TENSORS = st.tuples(st.just("tensor"), st.booleans(), st.sampled_from(DTYPES), _SHAPES)
_VIEWS = st.tuples(st.just("views"), st.booleans(), st.sampled_from(DTYPES), _SHAPES, st.sampled_from(VIEWS))
_OBJECTS = st.tuples(st.sampled_from(OBJECTS), st.booleans())
RECIPES = st.recursive(
    _TENSORS | _VIEWS | _OBJECTS | _OBJECTS,
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), st.lists(inner, max_size=3).map(tuple)),
    max_leaves=6,
)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slots:
    __slots__ = ("parts",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    parts: tuple


class Eager:
    """Reads its tensor while it is unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.total = tensor.sum().item()

    def __reduce__(self):
        return Eager, (self.tensor,)


class Scaled(torch.nn.Linear):
    """Like TransformerEngine's modules, it has an extra state that starts empty and grows."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.history = torch.empty(0)

    def get_extra_state(self):
        return self.history.view(torch.uint8).clone()

    def set_extra_state(self, state):
        self.history = state.view(torch.float32).clone()


class Position:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Builder:
    """``handles`` are the job's own names for the mutable things in the state. They must see the restored values."""

    def __init__(self, *, is_trained, rank):
        self.handles = []
        self._is_trained = is_trained
        self._rank = rank
        self._numbers = itertools.count()

    def build(self, recipe):
        kind, *arguments = recipe
        if kind in CONTAINERS:
            return self._container(kind, [self.build(inner) for inner in arguments[0]])
        is_per_rank, *arguments = arguments
        seed = 1000 * next(self._numbers)
        if self._is_trained:
            seed += 100
        if is_per_rank:
            seed += self._rank
        torch.manual_seed(seed)
        if kind == "views":
            tensors = _views(_tensor(*arguments[:2]), arguments[2])
            self.handles += tensors
            return {"first": tensors[0], "second": tensors[1]}
        if kind in ("training", "state-dicts"):
            return self._training(as_state_dicts=kind == "state-dicts")
        value = _tensor(*arguments) if kind == "tensor" else self._object(kind, seed)
        if kind not in ("number", "text"):
            self.handles.append(value)
        return value

    def _container(self, kind, parts):
        named = {f"part{number}": part for number, part in enumerate(parts)}
        if kind == "slots":
            holder = Slots()
            holder.parts = parts
            return holder
        return {
            "dict": lambda: dict(enumerate(parts)),
            "list": lambda: parts,
            "tuple": lambda: tuple(parts),
            "object": lambda: Plain(**named),
            "namespace": lambda: types.SimpleNamespace(**named),
            "frozen": lambda: Frozen(tuple(parts)),
            "ordered": lambda: collections.OrderedDict(named),
            "default": lambda: collections.defaultdict(list, named),
        }[kind]()

    def _object(self, kind, seed):
        grown = list(range(seed, seed + 3)) if self._is_trained else []
        if kind == "extra-state":
            module = Scaled(2, 2)
            module.history = torch.tensor(grown, dtype=torch.float32)
            return module
        return {
            "number": lambda: seed / 7,
            "text": lambda: "é" * (seed % 300),
            "array": lambda: numpy.arange(6.0).reshape(2, 3).T + seed,
            "numpy-generator": lambda: numpy.random.default_rng(seed),
            "random-state": lambda: numpy.random.RandomState(seed),
            "python-generator": lambda: random.Random(seed),
            "torch-generator": lambda: torch.Generator().manual_seed(seed),
            "history": lambda: grown,
            "set": lambda: set(grown),
            "deque": lambda: collections.deque(map(torch.tensor, grown), maxlen=9),
            "counter": lambda: collections.Counter({"seen": seed, **dict.fromkeys(grown, 2)}),
            "eager": lambda: Eager(torch.rand(50)),
            "stateful": lambda: Position(collections.defaultdict(list, {n: torch.tensor([n]) for n in grown})),
            "iterator": lambda: itertools.count(seed),
            "function": lambda: lambda: seed,
        }[kind]()

    def _training(self, *, as_state_dicts):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
        model[2].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(2 if self._is_trained else 0):
            model(torch.rand(4, 3)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        self.handles += objects.values()
        return {name: part.state_dict() for name, part in objects.items()} if as_state_dicts else objects


def _tensor(dtype, shape):
    kind = torch.complex64 if dtype == "complex64" else torch.float32
    values = torch.rand(shape, dtype=kind)
    return values > 0.5 if dtype == "bool" else (values * 99).to(getattr(torch, dtype))


def _views(tensor, kind):
    flat = tensor.reshape(-1)
    if kind == "negative" and tensor.is_complex():
        return [tensor.imag, tensor.conj().imag]
    if kind == "unfolded" and 3 <= len(flat) < 100:
        return [tensor, flat.unfold(0, 2, 1)]
    views = {
        "transposed": lambda: tensor.permute(*reversed(range(tensor.ndim))) if tensor.ndim else tensor,
        "sliced": lambda: flat[1::2],
        "conjugate": tensor.conj,
        "expanded": lambda: tensor.expand(2, *tensor.shape),
        "reinterpreted": lambda: flat.view(torch.uint8),
    }
    return [tensor, views.get(kind, lambda: tensor)()]


def describe(value):
    """Plain data that is equal for two things exactly if they have the same types and contents."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        dense = value.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        return str(value.dtype), tuple(value.shape), dense.reshape(-1).clone().view(torch.uint8).numpy().tobytes()
    if isinstance(value, numpy.ndarray):
        return kind, value.shape, value.tobytes()
    if hasattr(value, "state_dict"):
        return kind, describe(value.state_dict())
    if isinstance(value, dict):
        return kind, [(name, describe(inner)) for name, inner in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return kind, [describe(inner) for inner in value]
    if isinstance(value, (Plain, Eager, Frozen, types.SimpleNamespace)):
        return kind, describe(vars(value))
    for generator, read in [
        (Slots, lambda: value.parts),
        (torch.Generator, lambda: value.get_state()),
        (numpy.random.Generator, lambda: value.bit_generator.state),
        (numpy.random.RandomState, lambda: value.get_state()),
        (random.Random, lambda: value.getstate()),
        (set, lambda: sorted(value)),
    ]:
        if isinstance(value, generator):
            return kind, describe(read())
    return kind, repr(value)


def round_trip(checkpointer, recipe, rank=0):
    """Returns "refused" or "restored". Any other outcome raises."""
    from iostall import CheckpointError

    trained = Builder(is_trained=True, rank=rank)
    fresh = Builder(is_trained=False, rank=rank)
    saved_state = {"entry": trained.build(recipe)}
    expected = describe([saved_state, trained.handles])
    try:
        checkpointer.save(1, saved_state)
    except CheckpointError:
        return "refused"
    state = {"entry": fresh.build(recipe)}
    assert checkpointer.load(state) == 1
    assert describe([state, fresh.handles]) == expected
    return "restored"
