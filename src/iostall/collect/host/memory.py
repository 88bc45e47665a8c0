"""Dirty pages and the page cache, from /proc/meminfo. All are gauges."""

from pathlib import Path

from iostall.collect.host.source import Source
from iostall.formats import keyed
from iostall.system.procfs import KernelFile


class Memory(Source):
    table = "memory"
    columns = ("dirty_kib", "writeback_kib", "cached_kib", "available_kib")
    gauges = columns

    def __init__(self, proc: Path) -> None:
        self._file = KernelFile(proc / "meminfo")

    def read(self) -> dict[str, tuple[int, ...]]:
        return {"all": keyed.parse(self._file.head(4096), ("Dirty", "Writeback", "Cached", "MemAvailable"))}

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}
