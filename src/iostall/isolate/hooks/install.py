"""An isolated run's table of hooks, and its entry point in each Python process of the job."""

from __future__ import annotations

import json
import random

from ...inject.registry import Hook, HookRegistry
from ...inject.steps import step_clock
from ...inject.wrap import replace
from .run import IsolatedRun

HOOKS = (
    Hook("torch.serialization", ".saves:hook_torch_save", "saves"),
    Hook("torch.jit._serialization", ".saves:hook_torch_save", "saves"),  # PyTorch 2.16 has no torch.jit.save
    Hook("torch.export", ".saves:hook_torch_save", "saves"),
    Hook("torch", ".saves:hook_script_modules", "saves"),
    Hook("safetensors", ".saves:hook_safetensors", "saves"),
    Hook("h5py", ".saves:hook_h5py", "saves"),
    Hook("torch", ".training:hook_torch", "optimizers"),
    Hook("torch.utils.data.dataloader", ".training:hook_data_loader", "loaders"),
    Hook("torchdata.stateful_dataloader.stateful_dataloader", ".training:hook_stateful_loader", "loaders"),
)


class Hooks(HookRegistry):
    def __init__(self, setting: str) -> None:
        self._run = IsolatedRun(json.loads(setting))
        super().__init__(HOOKS, __package__, self._run)
        step_clock().subscribe(self._run.after_step)  # after the tracer, which so records the last step
        replace(self._run.tracing, "iterate", self._run.wrap_epochs)
        random.seed(0)  # so that each run reads the same samples

    def on_failure(self, hook: Hook, error: Exception) -> None:
        self._run.stop(f"{hook.module} has changed, so its {hook.covers} could not be guarded: {error!r}")
