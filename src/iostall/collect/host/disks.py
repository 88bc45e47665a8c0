"""Block devices, from /proc/diskstats. Network and FUSE file systems have no row there."""

from pathlib import Path

from iostall.collect.procfs import KernelFile, read_optional
from iostall.formats import diskstats


class Disks:
    table = "disks"
    columns = diskstats.COLUMNS

    def __init__(self, proc: Path, sys: Path) -> None:
        self._file, self._sys = KernelFile(proc / "diskstats"), sys

    def read(self) -> dict[tuple[str, str], tuple[int, ...]]:
        return diskstats.parse(self._file.text())

    def describe(self, key: tuple[str, str]) -> dict[str, object]:
        name, device = key
        folder = self._sys / "dev/block" / device
        partition = bool(read_optional(folder / "partition"))
        rotational = read_optional(folder / (".." if partition else "") / "queue/rotational")
        return {"name": name, "device": device, "rotational": rotational == "1" if rotational else None}
