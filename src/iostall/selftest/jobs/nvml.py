"""Loads one GPU in known ways, and reads it through the same NVML sources that a recording uses."""

import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from iostall.collect.host.nvidia import NvidiaGpus, NvidiaPcie
from iostall.collect.host.source import AbsentError, Source, UnavailableError
from iostall.selftest.context import Job
from iostall.selftest.jobs import training
from iostall.selftest.result import CheckFailedError, CheckSkippedError, require
from iostall.units import format_rate, format_size

_PROC = Path("/proc")
_LOAD_SECONDS = 3.0  # NVML averages over up to a second
_ALLOCATED_BYTES = 512 << 20
_COPY_BYTES = 64 << 20
_MATRIX_SIDE = 4096

_Reading = dict[str, int]  # without the columns that this GPU does not support


def read_under_load(job: Job) -> str:
    read = _reader_of(NvidiaGpus(_PROC), torch.device(job.device).index)
    idle = read()
    require(idle, "NVML gave no value for this GPU")
    device = training.use_device(job)
    matrix = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE, device=device)
    product = torch.empty_like(matrix)
    training.synchronize(device)
    before = read()
    allocated = torch.empty(_ALLOCATED_BYTES, dtype=torch.uint8, device=device)
    after = read()
    peaks, _ = _peaks_during(lambda: torch.mm(matrix, matrix, out=product), device, read)

    found = []
    if "memory_bytes" in idle:
        risen = after["memory_bytes"] - before["memory_bytes"]
        found.append(f"allocating {format_size(allocated.nbytes)} raised the memory used by {format_size(risen)}")
        require(0.9 * allocated.nbytes <= risen <= 1.5 * allocated.nbytes, found[-1])
    if "busy_percent" in idle:
        found.append(f"a busy GPU read {peaks['busy_percent']}% busy")
        require(50 <= peaks["busy_percent"] <= 100, found[-1])
    if "power_milliwatts" in idle:
        idle_watts = idle["power_milliwatts"] / 1000
        busy_watts = peaks["power_milliwatts"] / 1000
        found.append(f"power went from {idle_watts:.0f} W to {busy_watts:.0f} W")
        require(idle_watts < busy_watts < 5000, found[-1])
    if not found:
        raise CheckSkippedError("NVML gives neither the memory, the utilization nor the power of this GPU")
    if throttles := [column for column, value in idle.items() if column.startswith("throttled") and value]:
        found.append(f"while idle it read {', '.join(throttles)}")
    if unsupported := [column for column in NvidiaGpus.columns if column not in idle]:
        found.append(f"unsupported: {', '.join(unsupported)}")
    return "; ".join(found)


def read_during_copies(job: Job) -> str:
    read = _reader_of(NvidiaPcie(_PROC), torch.device(job.device).index)
    if "rx_bytes_per_second" not in read():
        raise CheckSkippedError("NVML does not give this GPU's PCIe traffic")
    device = training.use_device(job)
    source = torch.ones(_COPY_BYTES, dtype=torch.uint8).pin_memory()
    target = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=device)
    peaks, copies_per_second = _peaks_during(lambda: target.copy_(source, non_blocking=True), device, read)
    rate = copies_per_second * _COPY_BYTES
    counted = peaks["rx_bytes_per_second"]
    if counted < rate / 3 and platform.machine() == "aarch64":
        raise CheckSkippedError("copies did not cross PCIe, as on a Grace CPU, which reaches its GPU by NVLink")
    found = f"copies at {format_rate(rate)} read as {format_rate(counted)} into the GPU"
    require(rate / 3 <= counted <= 3 * rate, found)  # wide, because each reading covers only 20 ms
    return found


def _reader_of(source: Source, index: int) -> Callable[[], _Reading]:
    """NVML numbers all the node's GPUs, and PyTorch only the visible ones, so the UUID has to join them."""
    try:
        keys = list(source.read())
    except (AbsentError, UnavailableError) as error:
        raise CheckSkippedError(str(error)) from None
    require(not torch._C._cuda_hasPrimaryContext(index), "reading NVML made a CUDA context")
    properties = torch.cuda.get_device_properties(index)
    if not hasattr(properties, "uuid"):
        raise CheckSkippedError("this PyTorch does not give a GPU's UUID")
    if "MIG" in properties.name:
        raise CheckSkippedError("NVML describes whole GPUs, and this is a MIG instance")
    uuid = str(properties.uuid).removeprefix("GPU-")
    key = next((key for key in keys if source.describe(key)["uuid"] == f"GPU-{uuid}"), None)
    if key is None:
        raise CheckFailedError(f"no GPU that NVML lists has the UUID that PyTorch gives, {uuid}")

    def read() -> _Reading:
        values = zip(source.columns, source.read()[key], strict=True)
        return {column: value for column, value in values if value is not None}

    return read


def _peaks_during(launch: Callable[[], Any], device: Any, read: Callable[[], _Reading]) -> tuple[_Reading, float]:
    """The highest value of each column while ``launch`` is repeated, and how often a second it ran."""
    peaks: _Reading = {}
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            for column, value in read().items():
                peaks[column] = max(value, peaks.get(column, 0))

    launch()  # the first launch loads its libraries
    training.synchronize(device)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    launches = 0
    start = time.monotonic()
    while (seconds := time.monotonic() - start) < _LOAD_SECONDS:
        launch()
        training.synchronize(device)
        launches += 1
    finished.set()
    watcher.join()
    return peaks, launches / seconds
