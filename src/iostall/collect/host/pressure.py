"""Pressure stall information, from /proc/pressure. Waits for network file systems may not be counted."""

from pathlib import Path

from iostall.collect.host.source import Source
from iostall.formats import pressure
from iostall.system.procfs import KernelFile


class Pressure(Source):
    table = "pressure"
    columns = ("some_us", "full_us")

    def __init__(self, proc: Path) -> None:
        self._files = {name: KernelFile(proc / "pressure" / name) for name in ("cpu", "io", "memory")}

    def read(self) -> dict[str, tuple[int, ...]]:
        totals = {name: pressure.parse(file.head()) for name, file in self._files.items()}
        return {name: (total.get("some", 0), total.get("full", 0)) for name, total in totals.items()}

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}
