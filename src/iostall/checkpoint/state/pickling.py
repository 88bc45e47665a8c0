"""Turns a value, or a tensor that has no frame, into bytes that torch.load reads, and back.

torch.save has two formats. The reader of the legacy format ignores what follows the data, so a value may grow inside
its slot. But that reader fills tensors only after it has built the objects that hold them, and an object that looks at
its tensor meanwhile sees uninitialised memory. So a value that holds a tensor takes the zip format.
"""

import io
import pickle
import types
from typing import Any

import torch

_ZIP_MAGIC = b"PK\x03\x04"
_STORAGE_TAG = b"X\x07\x00\x00\x00storage"  # the pickled text that begins each reference to a tensor's memory


def serialize(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        return _as_zip(value.detach().resolve_conj().resolve_neg().cpu().clone())
    sink = _SinkWithoutTensors()
    try:
        torch.save(value, sink, _use_new_zipfile_serialization=False)
    except _HoldsTensorError:
        return _as_zip(value)
    return sink.getvalue()


def may_be_padded(data: bytes | memoryview) -> bool:
    """Whether zeros may follow the data. A zip file is read from its end."""
    return data[: len(_ZIP_MAGIC)] != _ZIP_MAGIC


def deserialize(data: bytes | memoryview, weights_only: bool | None = False) -> Any:
    """Tensors come on the CPU. ``weights_only`` is that of torch.load."""
    data = bytes(data)
    location: Any = "cpu"
    if may_be_padded(data) and _STORAGE_TAG in data:
        storages = iter(_read_legacy_storages(data))

        def location(*_: object) -> Any:
            return next(storages)

    return torch.load(io.BytesIO(data), map_location=location, weights_only=weights_only)


def _as_zip(value: Any) -> bytes:
    sink = io.BytesIO()
    torch.save(value, sink)
    return sink.getvalue()


class _HoldsTensorError(Exception):
    pass


class _SinkWithoutTensors(io.BytesIO):
    """Ends a legacy torch.save before it has copied any tensor."""

    def write(self, data: Any) -> int:
        if _STORAGE_TAG in bytes(data):
            raise _HoldsTensorError
        return super().write(data)

    def fileno(self) -> int:
        raise io.UnsupportedOperation


def _read_legacy_storages(data: bytes) -> list[Any]:
    """Stored checkpoints have tensors inside legacy values. This fills their memory without building any object."""
    storages = []

    def keep(storage: Any, _: str) -> Any:
        storages.append(storage)
        return storage

    module: Any = types.ModuleType("placeholder_pickle")
    module.Unpickler = _PlaceholderUnpickler
    module.load = lambda file, **options: _PlaceholderUnpickler(file, **options).load()
    torch.load(io.BytesIO(data), map_location=keep, pickle_module=module, weights_only=False)
    return storages


class _PlaceholderUnpickler(pickle.Unpickler):
    """Imports and calls nothing that a pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        return _Placeholder


class _Placeholder:
    """Accepts whatever a pickle does to an object."""

    dtype = torch.uint8  # that of UntypedStorage. torch.load resolves the typed storages by itself

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object, **__: object) -> "_Placeholder":
        return self

    __setstate__ = __setitem__ = append = extend = __call__
