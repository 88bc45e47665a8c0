"""Network interfaces, from /proc/net/dev, with the speed that each can carry."""

from pathlib import Path

from iostall.collect.host.source import Source
from iostall.formats import net_dev
from iostall.system import links
from iostall.system.procfs import KernelFile


class Interfaces(Source):
    table = "interfaces"
    columns = net_dev.COLUMNS
    is_sparse = True

    def __init__(self, proc: Path, sys: Path) -> None:
        self._file = KernelFile(proc / "net/dev")
        self._sys = sys
        self._shaped: dict[int, int] | None = None  # the shapers' rates, listed at most once after each reading

    def read(self) -> dict[str, tuple[int, ...]]:
        self._shaped = None
        return net_dev.parse(self._file.text())

    def describe(self, key: str) -> dict[str, object]:
        if self._shaped is None:
            self._shaped = links.read_shaped_rates()
        return links.describe_interface(self._sys, key, self._shaped)
