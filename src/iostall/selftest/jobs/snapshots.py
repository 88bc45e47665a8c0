"""Saves tensors while the device is still working on them, and demands the same bits back."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

import iostall
from iostall.checkpoint.drill import run_drill
from iostall.selftest.context import Job
from iostall.selftest.jobs import training
from iostall.selftest.result import require
from iostall.units import format_size, plural

_ROWS = 1024
_DRILL_BYTES = 8 << 20


def _planted(seed: int, rows: int, device: Any) -> dict[str, Any]:
    """Small whole numbers, which every type and device adds exactly."""
    generator = torch.Generator().manual_seed(seed)

    def numbers(dtype: Any) -> Any:
        return torch.randint(-100, 100, (rows, 512), generator=generator).to(dtype).to(device)

    return {
        "float32": numbers(torch.float32),
        "bfloat16": numbers(torch.bfloat16),
        "float16": numbers(torch.float16),
        "int64": numbers(torch.int64),
        "transposed": numbers(torch.bfloat16).t(),
        "every_other_row": numbers(torch.float32)[::2],
        "some_columns": numbers(torch.float32)[:, 3:50],
        "scalar": numbers(torch.float32)[1, 1],
    }


class _RoundTrips:
    def __init__(self, checkpointer: iostall.Checkpointer, device: Any) -> None:
        self._checkpointer = checkpointer
        self._device = device
        self._kernel = training.Kernel(device)
        self.count = 0

    def run(self, case: str, rows: int = _ROWS, writer: Any = None, saver: Any = None) -> None:
        """``writer`` and ``saver`` are the streams of the last update and of the save, where not the default one."""
        self.count += 1
        state = _planted(self.count, rows, self._device)
        training.synchronize(self._device)
        with _on_stream(writer):
            self._kernel.launch(0.1)
            for tensor in state.values():
                tensor.add_(1)
        with _on_stream(saver):
            if writer is not None and saver is None:  # as PyTorch demands before another stream reads
                torch.cuda.current_stream().wait_stream(writer)
            saved = self._checkpointer.save(self.count, state)
        for tensor in state.values():  # on the default stream, at once
            tensor.fill_(0)
        saved.wait("shared")

        restored = _planted(0, rows, self._device)
        step = self._checkpointer.load(restored)
        require(step == self.count, f"{case}: step {step} was restored, and not step {self.count}")
        for key, before in _planted(self.count, rows, "cpu").items():
            require(restored[key].device == self._device, f"{case}: the {key} tensor came back on another device")
            require(torch.equal(restored[key].cpu(), before + 1), f"{case}: the {key} tensor came back changed")


def _on_stream(stream: Any) -> Any:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def restore_exactly(job: Job) -> str:
    device = training.use_device(job)
    with training.open_checkpointer(job) as checkpointer:
        trips = _RoundTrips(checkpointer, device)
        trips.run("in the first save")
        trips.run("in buffers that were used before")
        if job.on_gpu:
            side = torch.cuda.Stream(device)
            trips.run("after an update on a side stream", writer=side)
            trips.run("in a save on a side stream", writer=side, saver=side)
    found = f"{plural(trips.count, 'save')} with bfloat16 and strided tensors, overwritten at once, came back exactly"
    return f"{found}, also behind queued kernels and on side streams" if job.on_gpu else found


class _WatchedRuntime:
    """Stands between the Checkpointer and the CUDA runtime, and keeps the list of what is registered."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self.registered: dict[int, int] = {}  # bytes by address
        self.is_refusing = False
        self.refusals = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    def cudaHostRegister(self, address: int, size_bytes: int, flags: int) -> Any:
        if self.is_refusing:
            self.refusals += 1
            # A real failure, because it also leaves an error that the job's next kernel launch would raise.
            return self._runtime.cudaHostRegister(0, 0, flags)
        status = self._runtime.cudaHostRegister(address, size_bytes, flags)
        if status == self._runtime.cudaError.success:
            self.registered[address] = size_bytes
        return status

    def cudaHostUnregister(self, address: int) -> Any:
        status = self._runtime.cudaHostUnregister(address)
        if status == self._runtime.cudaError.success:
            self.registered.pop(address, None)
        return status


def pin_and_release(job: Job) -> str:
    device = training.use_device(job)
    runtime = _WatchedRuntime(torch.cuda.cudart())
    torch.cuda.cudart = lambda: runtime
    with training.open_checkpointer(job) as checkpointer:
        for step, size_bytes in enumerate((64 << 20, 16 << 20), 1):
            checkpointer.save(step, {"weights": torch.ones(size_bytes // 4, device=device)}).wait("shared")
            pinned = sum(runtime.registered.values())
            require(
                size_bytes <= pinned < 2 * size_bytes,
                f"{format_size(pinned)} of host memory is pinned for a state of {format_size(size_bytes)}",
            )
    require(not runtime.registered, f"{format_size(sum(runtime.registered.values()))} stays pinned after close")

    runtime.is_refusing = True
    with training.open_checkpointer(job, "refused") as checkpointer:
        _RoundTrips(checkpointer, device).run("after a refused registration")
    require(runtime.refusals, "the save never asked to pin its buffers")
    return "buffers were pinned, resized and released; after a refused registration, saves and kernels still work"


def drill(job: Job) -> str:
    options = {"timeout": training.WAIT_SECONDS}
    agent = os.environ["IOSTALL_AGENT"]  # the self-test's own, which ends with it even if this job is killed
    with training.process_group(job):
        result = run_drill(Path(job.shared), Path(job.local), _DRILL_BYTES, options, lambda _: None, agent)
    for exercise in result.exercises:
        require(exercise.passed, f"{exercise.name}: {exercise.problem}")
    return f"all {len(result.exercises)} exercises of `checkpoint drill` passed on {plural(job.ranks, 'rank')}"
