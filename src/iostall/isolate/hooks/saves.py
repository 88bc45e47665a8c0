"""Shows the guard the saves that libraries make from C, which raise no audit event."""

from __future__ import annotations

from typing import Any

from ...inject.wrap import replace
from .run import IsolatedRun


def hook_torch_save(run: IsolatedRun, module: Any) -> None:
    run.guard.watch(module, "save", 1, "f")


def hook_script_modules(run: IsolatedRun, torch: Any) -> None:
    for scripted in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
        for name in {"save", "_save_for_lite_interpreter"} & vars(scripted).keys():
            run.guard.watch(scripted, name, 1, "f")


def hook_safetensors(run: IsolatedRun, module: Any) -> None:
    run.guard.watch(module, "serialize_file", 1, "filename")


def hook_h5py(run: IsolatedRun, h5py: Any) -> None:
    def wrapper(original: Any) -> Any:
        def __init__(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            if mode not in ("r", None):
                run.guard.check("save to", name)
            original(file, name, mode, *args, **kwargs)

        return __init__

    replace(h5py.File, "__init__", wrapper)
