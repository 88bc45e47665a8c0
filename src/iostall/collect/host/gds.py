"""GPUDirect Storage: direct transfers from the nvidia-fs driver, and fallbacks from cuFile's `gds_stats`.

The driver never sees a request that fell back. Neither source keeps statistics until they are enabled.
"""

import contextlib
import os
import time
from pathlib import Path

from iostall.collect.host.source import AbsentError, Source, UnavailableError, Values
from iostall.errors import FormatError
from iostall.formats import gds
from iostall.system import commands
from iostall.system.procfs import KernelFile, listed, read_optional

_MOST_PROCESSES = 16  # that are queried in one reading
_RETRY_SECONDS = 60.0  # for a process that has shown no statistics


class Gds(Source):
    table = "gds"
    columns = gds.DRIVER_COLUMNS
    gauges = ("in_flight",)
    period_seconds = 1.0

    def __init__(self, proc: Path) -> None:
        self._path = proc / "driver/nvidia-fs/stats"

    def read(self) -> dict[str, Values]:
        if not self._path.exists():
            raise AbsentError("no nvidia-fs driver")
        driver = gds.parse_driver(KernelFile(self._path).text())
        if driver.processes and not driver.counts_io:
            raise UnavailableError(
                "nvidia-fs is in use but counts no bytes; root can write 1 to "
                "/sys/module/nvidia_fs/parameters/rw_stats_enabled"
            )
        return driver.directions

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}


class Cufile(Source):
    """cuFile's counters, summed over all processes. Each process counts from when it was first seen."""

    table = "cufile"
    columns = gds.CUFILE_COLUMNS
    period_seconds = 10.0

    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._last: dict[str, dict[str, tuple[int, ...]]] = {}  # by process id
        self._retry: dict[str, float] = {}
        self._totals: dict[str, tuple[int, ...]] = {}

    def read(self) -> dict[str, tuple[int, ...]]:
        if not (self._proc / "driver/nvidia").exists():
            raise AbsentError("no NVIDIA driver")
        if not _keeps_statistics():
            raise AbsentError("cuFile keeps no statistics unless cufile.json sets profile.cufile_stats")
        program = commands.find("gds_stats")
        if not program:
            raise UnavailableError("gds_stats is not installed")
        for pid in self._processes():
            try:
                self._add(pid, gds.parse_cufile(commands.output_of(program, "-p", pid, "-l", "3")))
            except FormatError:  # PyTorch loads the library, whether or not it is used
                self._retry[pid] = time.monotonic() + _RETRY_SECONDS
        return dict(self._totals)

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}

    def _processes(self) -> list[str]:
        alive = set(filter(str.isdecimal, listed(self._proc)))
        now = time.monotonic()
        self._last = {pid: last for pid, last in self._last.items() if pid in alive}
        self._retry = {pid: due for pid, due in self._retry.items() if pid in alive and due > now}
        found = list(self._last)
        for pid in sorted(alive - self._last.keys() - self._retry.keys(), key=int):
            if self._has_library(pid):
                found.append(pid)
            else:
                self._retry[pid] = now + _RETRY_SECONDS
        return found[:_MOST_PROCESSES]

    def _has_library(self, pid: str) -> bool:
        with contextlib.suppress(OSError):
            is_worker = read_optional(self._proc / pid / "comm") == "pt_data_worker"
            return not is_worker and "/libcufile" in KernelFile(self._proc / pid / "maps").text()
        return False

    def _add(self, pid: str, directions: dict[str, tuple[int, ...]]) -> None:
        before = self._last.get(pid, directions)
        self._last[pid] = directions
        for direction, counts in directions.items():
            rows = zip(self._totals.get(direction, (0,) * len(counts)), counts, before[direction], strict=True)
            self._totals[direction] = tuple(total + max(0, now - then) for total, now, then in rows)


def _keeps_statistics() -> bool:
    try:
        return gds.keeps_statistics(KernelFile(os.environ.get("CUFILE_ENV_PATH_JSON", "/etc/cufile.json")).text())
    except OSError:
        return False
