"""Times the pause for a checkpoint."""

from __future__ import annotations

import io

from ..inject.wrap import replace
from ..recording.schema import Kind
from .timing import timed
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def hook_torch_save(tracer: Tracer, module: Any) -> None:
    replace(module, "save", timed(tracer, Kind.CHECKPOINT, "torch.save", unless=_is_pickling))


def hook_dcp(tracer: Tracer, module: Any) -> None:
    replace(module, "save", timed(tracer, Kind.CHECKPOINT, "dcp.save"))
    for name in ("async_save", "save_state_dict"):
        if hasattr(module, name):
            replace(module, name, timed(tracer, Kind.CHECKPOINT, f"dcp.{name}"))


def hook_safetensors(tracer: Tracer, module: Any) -> None:
    replace(module, "save_file", timed(tracer, Kind.CHECKPOINT, "safetensors"))


def _is_pickling(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Pickling a tensor calls torch.save in just this way, and is no checkpoint."""
    return kwargs.get("_use_new_zipfile_serialization") is False and len(args) > 1 and type(args[1]) is io.BytesIO
