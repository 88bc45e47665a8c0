"""NVIDIA GPUs, through NVML (https://docs.nvidia.com/deploy/nvml-api). It makes no CUDA context and needs no root."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from iostall.collect.host.source import AbsentError, Source, UnavailableError, Values

GPU_COLUMNS = (
    "busy_percent",
    "copy_percent",
    "memory_bytes",
    "clock_mhz",
    "temperature_celsius",
    "power_milliwatts",
    "throttled_power",
    "throttled_thermal",
    "throttled_hardware",
)
# Bits of NVML's throttle reasons.
_POWER = 0x04 | 0x80  # the software power cap, and the hardware power brake
_THERMAL = 0x20 | 0x40  # thermal slowdown by software, and by hardware
_SLOWDOWN = 0x08  # any slowdown by hardware
_EXPLAINED = 0x40 | 0x80  # the bits that give the cause of such a slowdown


class _Nvml(Source):
    def __init__(self, proc: Path) -> None:
        self._driver = proc / "driver/nvidia"

    def read(self) -> dict[int, Values]:
        if not self._driver.exists():
            raise AbsentError("no NVIDIA driver")
        nvml = _library()
        handles = {index: _handle(index) for index in range(nvml.nvmlDeviceGetCount())}
        if not handles:
            raise AbsentError("no NVIDIA GPU is given to this job")
        readings = {index: self._read(nvml, handle) for index, handle in handles.items() if handle is not None}
        if not readings:
            raise UnavailableError("NVML may open none of the GPUs")
        return readings

    def describe(self, key: int) -> dict[str, object]:
        nvml = _library()
        handle = _handle(key)
        uuid = _query(nvml.nvmlDeviceGetUUID, handle)
        model = _query(nvml.nvmlDeviceGetName, handle)
        return {"name": str(key), "uuid": _text(uuid), "model": _text(model)}

    def _read(self, nvml: Any, handle: Any) -> Values:
        raise NotImplementedError


class NvidiaGpus(_Nvml):
    table = "gpus"
    columns = GPU_COLUMNS
    gauges = columns
    period_seconds = 1.0  # NVML's own window is up to a second

    def _read(self, nvml: Any, handle: Any) -> Values:
        use = _query(nvml.nvmlDeviceGetUtilizationRates, handle)
        memory = _query(nvml.nvmlDeviceGetMemoryInfo, handle)
        return (
            *((None, None) if use is None else (use.gpu, use.memory)),  # unavailable under MIG
            None if memory is None else memory.used,
            _query(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM),
            _query(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
            _query(nvml.nvmlDeviceGetPowerUsage, handle),
            *_throttles(_query(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)),
        )


class NvidiaPcie(_Nvml):
    """Each call watches the bus for 20 ms, so it is slow, and only a spot sample."""

    table = "gpu_pcie"
    columns = ("rx_bytes_per_second", "tx_bytes_per_second")
    gauges = columns
    period_seconds = 5.0

    def _read(self, nvml: Any, handle: Any) -> Values:
        directions = (nvml.NVML_PCIE_UTIL_RX_BYTES, nvml.NVML_PCIE_UTIL_TX_BYTES)
        kibs = (_query(nvml.nvmlDeviceGetPcieThroughput, handle, direction) for direction in directions)
        return tuple(None if kib is None else kib * 1024 for kib in kibs)


@functools.cache
def _library() -> Any:
    """Imported here, so that a host without the driver never pays for it."""
    try:
        import pynvml
    except ImportError as error:
        raise UnavailableError("the package nvidia-ml-py is not installed") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise UnavailableError(f"NVML does not start: {error}") from error
    return pynvml


def _handle(index: int) -> Any:
    return _query(_library().nvmlDeviceGetHandleByIndex, index)


def _query(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls NVML. Returns None if the GPU does not support the call, is another job's or has fallen off the bus."""
    try:
        return function(*arguments)
    except _library().NVMLError:
        return None


def _throttles(reasons: int | None) -> Values:
    """The three throttle columns. NVML's reasons also include idleness and operator-set clocks, which are ignored."""
    if reasons is None:
        return None, None, None
    is_unexplained = reasons & _SLOWDOWN and not reasons & _EXPLAINED
    return tuple(int(bool(bits)) for bits in (reasons & _POWER, reasons & _THERMAL, is_unexplained))


def _text(value: str | bytes | None) -> str | None:
    """Old releases of the package give bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
