"""Measures transfers into the GPU. Each measurement has its own process, because kvikio picks its mode only once.

python -m iostall.bench.probe.gpu copies | direct FILE... | bounce FILE...
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from iostall.bench.load import page_cache
from iostall.system.channel import Message
from iostall.system.child_task import die_with_parent

_COPY_BYTES = 256 << 20
_COPIES = 7
_MAX_READ_BYTES = 1 << 30


def is_present() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")


def measure(files: list[str]) -> Message:
    if not importlib.util.find_spec("torch"):
        return {"problem": "PyTorch is not installed beside iostall"}
    found = _in_own_process("copies", [], {})
    if "problem" not in found and not importlib.util.find_spec("kvikio"):
        found["problem"] = "kvikio is not installed, so GPUDirect Storage was not tried"
    for way, compatibility in (("bounce", "ON"), ("direct", "OFF")):
        if "problem" not in found:
            found |= _in_own_process(way, files, {"KVIKIO_COMPAT_MODE": compatibility})
    return found


def _in_own_process(test: str, files: list[str], variables: dict[str, str]) -> Message:
    done = subprocess.run(
        [sys.executable, "-m", "iostall.bench.probe.gpu", test, *files],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=die_with_parent,
    )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        return {"problem": f"the {test} test failed: {last}"}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _copies() -> Message:
    import torch

    if not torch.cuda.is_available():
        return {"problem": "this build of PyTorch sees no GPU"}
    device = torch.empty(_COPY_BYTES, dtype=torch.uint8, device="cuda")

    def rate(pinned: bool) -> float:
        host = torch.ones(_COPY_BYTES, dtype=torch.uint8, pin_memory=pinned)

        def copy() -> None:
            device.copy_(host, non_blocking=True)
            torch.cuda.synchronize()

        return _COPY_BYTES / statistics.median(_timed(copy) for _ in range(_COPIES))

    name = torch.cuda.get_device_name()
    return {"name": name, "pageable_bytes_per_second": rate(False), "pinned_bytes_per_second": rate(True)}


def _reads(way: str, files: list[str]) -> Message:
    import kvikio
    import kvikio.cufile_driver
    import torch

    # Without the driver, cuFile falls back on bounce buffers of its own, and would pass for direct.
    if way == "direct" and not kvikio.cufile_driver.get("is_gds_available"):
        return {"problem": "GPUDirect Storage is not available: the nvidia-fs driver is not loaded"}
    sizes = [min(os.path.getsize(file), _MAX_READ_BYTES) for file in files]
    device = torch.empty(max(sizes), dtype=torch.uint8, device="cuda")

    def rate(path: str, size_bytes: int) -> float:
        with open(path, "rb") as plain:
            page_cache.evict(plain.fileno())
        with kvikio.CuFile(path, "r") as file:
            return size_bytes / _timed(lambda: file.pread(device, size_bytes).get())

    return {f"{way}_bytes_per_second": statistics.median(map(rate, files, sizes))}


def _timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


if __name__ == "__main__":
    print(json.dumps(_copies() if sys.argv[1] == "copies" else _reads(sys.argv[1], sys.argv[2:])))
