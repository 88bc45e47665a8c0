"""NFS operations by mount, from /proc/self/mountstats. The client answers; no server is asked."""

from pathlib import Path

from iostall.collect.procfs import KernelFile
from iostall.formats import mountstats

_Key = tuple[str, str, str]


class Nfs:
    table = "nfs"
    columns = mountstats.COLUMNS

    def __init__(self, proc: Path) -> None:
        self._file = KernelFile(proc / "self/mountstats")

    def read(self) -> dict[_Key, tuple[int, ...]]:
        text = self._file.text()
        return {
            (mount.point, mount.export, operation): counters
            for mount in (mountstats.parse(text) if "statvers=" in text else ())
            for operation, counters in mount.operations.items()
        }

    def describe(self, key: _Key) -> dict[str, object]:
        return {"name": key[0], "export": key[1], "operation": key[2]}
