"""CPU time of the whole host, from /proc/stat."""

from pathlib import Path

from iostall.collect.host.source import Source
from iostall.formats import proc_stat
from iostall.system.procfs import KernelFile


class Cpu(Source):
    table = "cpu"
    columns = tuple(f"{name}_ticks" for name in proc_stat.COLUMNS)

    def __init__(self, proc: Path) -> None:
        self._file = KernelFile(proc / "stat")

    def read(self) -> dict[str, tuple[int, ...]]:
        return {"all": proc_stat.parse(self._file.head(256))}

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key, "cpus": self._file.text().count("\ncpu")}
