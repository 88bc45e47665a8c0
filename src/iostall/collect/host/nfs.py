"""NFS operations by mount, from /proc/self/mountstats. The client answers; no server is asked."""

from pathlib import Path

from iostall.collect.procfs import KernelFile
from iostall.formats import mountstats

_SAMPLES_WITHOUT_NFS = 10  # between looks for a new mount, on a host that has none
_Key = tuple[str, str, str]


class Nfs:
    table = "nfs"
    columns = mountstats.COLUMNS

    def __init__(self, proc: Path) -> None:
        self._file = KernelFile(proc / "self/mountstats")
        self._pause = 0

    def read(self) -> dict[_Key, tuple[int, ...]]:
        self._pause -= 1
        if self._pause > 0:
            return {}
        text = self._file.text()
        self._pause = 0 if "statvers=" in text else _SAMPLES_WITHOUT_NFS
        return {
            (mount.point, mount.export, operation): counters
            for mount in mountstats.parse(text)
            for operation, counters in mount.operations.items()
        }

    def describe(self, key: _Key) -> dict[str, object]:
        return {"name": key[0], "export": key[1], "operation": key[2]}
