"""A Lightning CheckpointIO. Lightning saves on rank 0 alone and decides what to keep, so each save is pinned."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any, cast

import torch

from iostall.checkpoint.engine import Engine
from iostall.checkpoint.restore.loading import RestoreRequest
from iostall.checkpoint.state.flatten import flatten
from iostall.errors import CheckpointError

_DEFAULT_WEIGHTS_ONLY = False  # Lightning before 2.6 does not pass weights_only, and trusts every checkpoint


def make_plugin(checkpointer: Any) -> Any:
    """Lightning comes under two names, each with a base class of its own."""
    package = "lightning.fabric"
    if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
        package = "lightning_fabric"
    base = importlib.import_module(f"{package}.plugins").CheckpointIO
    plugin_class = type("CheckpointIO", (_Plugin, base), {})
    return plugin_class(checkpointer)


class _Plugin:
    def __init__(self, checkpointer: Any) -> None:
        self._checkpointer = checkpointer

    def __reduce__(self) -> tuple[Any, ...]:
        return make_plugin, (self._checkpointer,)

    @property
    def _engine(self) -> Engine:
        return cast(Engine, self._checkpointer._engine)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: object = None) -> None:
        if storage_options is not None:
            raise CheckpointError("iostall's CheckpointIO takes no storage_options")
        if _is_handover(path):
            torch.save(checkpoint, path)
            return
        step = int(checkpoint.get("global_step", 0))
        self._engine.save(step, lambda: flatten(checkpoint, in_place=False), pin=True, label=self._label(path))

    def load_checkpoint(
        self, path: Any, map_location: object = None, weights_only: bool | None = _DEFAULT_WEIGHTS_ONLY
    ) -> dict[str, Any]:
        """All ranks call it. Tensors are loaded to the CPU. ``weights_only`` means what it does in torch.load."""
        path = os.path.expanduser(path)
        if os.path.isfile(path):  # a checkpoint that Lightning wrote itself, before the run began to use iostall
            return dict(torch.load(path, map_location="cpu", weights_only=weights_only))
        checkpoint: dict[str, Any] = {}
        self._engine.load(RestoreRequest(state=checkpoint, label=self._label(path), weights_only=weights_only))
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        if _is_handover(path):
            os.remove(path)
        else:
            self._engine.remove(self._label(path))

    def teardown(self) -> None:
        self._engine.drain_alone(self._engine.timeout_seconds)

    def _label(self, path: Any) -> str:
        folder, label = os.path.split(os.path.abspath(os.path.expanduser(path)))
        destination = self._engine.destination
        if Path(folder) != destination and os.path.realpath(folder) != os.path.realpath(destination):
            raise CheckpointError(f"{path} is not in {destination}; give ModelCheckpoint that folder as its dirpath")
        return str(label)


def _is_handover(path: Any) -> bool:
    """With ddp_spawn and ddp_fork, rank 0 hands its last weights to the main process in this temporary file."""
    return bool(os.path.basename(path) == ".temp.ckpt")
