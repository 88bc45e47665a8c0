"""The list of what staging hooks, and its entry point in each Python of the job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..counters import FAILURES
from ..job import Job
from . import files, hdf5, loaders, tensors


def _report_steps(job: Job, _: Any) -> None:
    from .steps import report_steps

    report_steps(job)


_HOOKS: dict[str, Callable[[Job, Any], None]] = {
    "torch": _report_steps,
    "torch.serialization": tensors.hook_torch,
    "torch.utils.data._utils.fetch": loaders.hook_fetcher,
    "torch.utils.data.dataloader": loaders.hook_sampling,
    "safetensors": tensors.hook_safetensors,
    "h5py": hdf5.hook_h5py,
}


class Hooks:
    def __init__(self, handle: str) -> None:
        self._job = Job.join(handle)
        files.hook_files(self._job.reader)

    def wants(self, module_name: str) -> bool:
        return module_name in _HOOKS

    def imported(self, module: Any) -> None:
        try:
            _HOOKS[module.__spec__.name](self._job, module)
        except Exception:  # it has changed, so its reads go to the source
            self._job.tally.add(FAILURES, 1)
