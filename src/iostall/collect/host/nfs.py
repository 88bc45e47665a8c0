"""NFS operations and transports by mount, from /proc/self/mountstats. The client answers; no server is asked."""

from pathlib import Path

from iostall.collect.host.source import AbsentError, Source, Values
from iostall.formats import mountstats
from iostall.system.procfs import KernelFile

_Key = tuple[str, str, str | None]  # mount point, export, transport


class Nfs(Source):
    table = "nfs"
    columns = mountstats.COLUMNS

    def __init__(self, proc: Path) -> None:
        self._file = KernelFile(proc / "self/mountstats")

    def read(self) -> dict[tuple[_Key, str], Values]:
        return {
            (key, operation): _without_negative_sums(counters)
            for key, mount in _mounts(self._file).items()
            for operation, counters in mount.operations.items()
        }

    def describe(self, key: tuple[_Key, str]) -> dict[str, object]:
        return {**_describe(key[0]), "operation": key[1]}


class NfsTransports(Source):
    table = "nfs_transports"
    columns = mountstats.TRANSPORT_COLUMNS
    gauges = ("connections",)
    period_seconds = 2.0

    def __init__(self, proc: Path) -> None:
        self._file = KernelFile(proc / "self/mountstats")

    def read(self) -> dict[_Key, Values]:
        return {key: mount.transport_counters for key, mount in _mounts(self._file).items() if mount.transport}

    def describe(self, key: _Key) -> dict[str, object]:
        return _describe(key)


def _mounts(file: KernelFile) -> dict[_Key, mountstats.NfsMount]:
    """The NFS mounts. Where several are mounted at one point, only the topmost counts."""
    text = file.text()
    if "statvers=" not in text:
        raise AbsentError("no NFS mount")
    on_top = {mount.point: mount for mount in mountstats.parse(text)}
    return {(mount.point, mount.export, mount.transport): mount for mount in on_top.values()}


def _describe(key: _Key) -> dict[str, object]:
    return {"name": key[0], "export": key[1], "transport": key[2]}


def _without_negative_sums(counters: tuple[int, ...]) -> Values:
    """Some kernels add negative times, and print the sum as nearly 2**64."""
    return counters if max(counters) < 2**63 else tuple(value if value < 2**63 else None for value in counters)
