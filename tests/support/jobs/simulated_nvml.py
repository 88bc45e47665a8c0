"""NVML for the GPUs of simulated_cuda.py. It lists them in another order than PyTorch, after one that is hidden."""

import time
from pathlib import Path

import pynvml
from simulated_cuda import gpu, streams, uuid_of

from iostall.collect.host import nvidia


def install(count):
    uuids = ["GPU-hidden", *(f"GPU-{uuid_of(index)}" for index in reversed(range(count)))]

    def is_used(handle):
        return uuids[handle] == f"GPU-{uuid_of(gpu.index)}"

    def is_busy(handle):
        return is_used(handle) and streams[0].busy_until > time.monotonic() - 0.5

    def pcie_kib(handle, way):
        is_copying = is_used(handle) and gpu.copying_until > time.monotonic() - 0.5
        return int(gpu.copy_bytes_per_second / 1024) if is_copying and way == pynvml.NVML_PCIE_UTIL_RX_BYTES else 0

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Count": lambda: len(uuids),
        "HandleByIndex": int,
        "UUID": uuids.__getitem__,
        "Name": lambda _: "Simulated GPU",
        "UtilizationRates": lambda handle: pynvml.c_nvmlUtilization_t(97 if is_busy(handle) else 0, 0),
        "MemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(0, 0, gpu.allocated_bytes if is_used(handle) else 0),
        "ClockInfo": lambda *_: 1980,
        "Temperature": unsupported,
        "PowerUsage": lambda handle: 650_000 if is_busy(handle) else 70_000,
        "CurrentClocksThrottleReasons": lambda _: pynvml.nvmlClocksThrottleReasonGpuIdle,
        "PcieThroughput": pcie_kib,
    }
    pynvml.nvmlInit = lambda: None
    for name, answer in answers.items():
        setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    nvidia._Nvml.__init__ = lambda self, proc: setattr(self, "_driver", Path(__file__))  # any path that exists
