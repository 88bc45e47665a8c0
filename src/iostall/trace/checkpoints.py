"""Times the pause for a checkpoint, and the loads before the first step."""

from __future__ import annotations

import io
import os
import shutil
import tarfile
import zipfile
from time import monotonic_ns

from ..inject.job_paths import replaced_path
from ..inject.wrap import replace
from ..recording.schema import Kind
from .timing import timed
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def hook_torch_save(tracer: Tracer, module: Any) -> None:
    replace(module, "save", _saving(tracer, "torch.save", 1, "f"))


def hook_torch_load(tracer: Tracer, module: Any) -> None:
    replace(module, "load", _loading(tracer, 0, "f"))


def hook_dcp(tracer: Tracer, module: Any) -> None:
    replace(module, "save", _saving(tracer, "dcp.save", None, "checkpoint_id", "storage_writer"))
    for name in ("async_save", "save_state_dict"):
        if hasattr(module, name):
            replace(module, name, _saving(tracer, f"dcp.{name}", None, "checkpoint_id", "storage_writer"))


def hook_dcp_load(tracer: Tracer, module: Any) -> None:
    replace(module, "load", _loading(tracer, None, "checkpoint_id", "storage_reader"))


def hook_safetensors(tracer: Tracer, module: Any) -> None:
    replace(module, "save_file", _saving(tracer, "safetensors", 1, "filename"))
    replace(module, "load_file", _loading(tracer, 0, "filename"))


def hook_archives(tracer: Tracer, _torch: Any) -> None:
    """Packing or copying files in the step of a save is part of its pause. PyTorch has imported these modules."""
    packing = timed(tracer, Kind.CHECKPOINT, "packing", unless=lambda *_: not tracer.has_saved_in_step)
    replace(tarfile.TarFile, "add", packing)
    replace(zipfile.ZipFile, "write", packing)
    replace(shutil, "copyfileobj", packing)


def _saving(tracer: Tracer, name: str, position: int | None, *keywords: str) -> Callable[[Any], Any]:
    """A wrapper that makes each call one event. The path is the argument at ``position``, or under a keyword."""

    def saved_path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        return _path_among(args, kwargs, position, keywords)

    return timed(tracer, Kind.CHECKPOINT, name, unless=_is_pickling, saved_path=saved_path)


def _loading(tracer: Tracer, position: int | None, *keywords: str) -> Callable[[Any], Any]:
    """A small checkpoint is read too quickly for the sampler, yet it shows where the job has resumed."""

    def wrapper(original: Any) -> Any:
        def load(*args: Any, **kwargs: Any) -> Any:
            if not tracer.loads.is_open:
                return original(*args, **kwargs)
            start_ns = monotonic_ns()
            result = original(*args, **kwargs)
            tracer.add_load(_path_among(args, kwargs, position, keywords), start_ns)
            return result

        return load

    return wrapper


def _path_among(args: tuple[Any, ...], kwargs: dict[str, Any], position: int | None, keywords: tuple[str, ...]) -> str:
    """The path that a call was given, or "". A file object has a name; fsspec's files and DCP's storage have a path."""
    given = [replaced_path(), *map(kwargs.get, keywords)]
    if position is not None:
        given += args[position : position + 1]
    try:
        for value in given:
            for path in (value, getattr(value, "path", None), getattr(value, "name", None)):
                if isinstance(path, (str, os.PathLike)):
                    return os.fsdecode(path)
    except Exception:
        pass  # the job's own object may raise anything
    return ""


def _is_pickling(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Pickling a tensor calls torch.save in just this way, and is no checkpoint."""
    return kwargs.get("_use_new_zipfile_serialization") is False and len(args) > 1 and type(args[1]) is io.BytesIO
