"""Network interfaces, from /proc/net/dev, with the speed that each can carry."""

import contextlib
import os
import socket
from pathlib import Path

from iostall.collect.host.source import Source
from iostall.collect.procfs import KernelFile, read_number
from iostall.formats import net_dev, qdisc


class Interfaces(Source):
    table = "interfaces"
    columns = net_dev.COLUMNS
    is_sparse = True

    def __init__(self, proc: Path, sys: Path) -> None:
        self._file, self._sys = KernelFile(proc / "net/dev"), sys
        self._shaped: dict[int, int] | None = None  # one listing serves all that are described after a reading

    def read(self) -> dict[str, tuple[int, ...]]:
        self._shaped = None
        return net_dev.parse(self._file.text())

    def describe(self, key: str) -> dict[str, object]:
        folder = f"{self._sys}/class/net/{key}"
        megabits = read_number(f"{folder}/speed") or 0  # -1 or unreadable where it is not known
        is_member = os.path.exists(f"{folder}/master/bonding")
        return {
            "name": key,
            "bytes_per_second": min(filter(None, [megabits * 125_000, self._shaped_rate(key)]), default=None),
            "mtu": read_number(f"{folder}/mtu"),
            "member": is_member,  # its bond counts the same bytes
            "bond": os.path.basename(os.path.realpath(f"{folder}/master")) if is_member else None,
        }

    def _shaped_rate(self, name: str) -> int:
        if self._shaped is None:
            self._shaped = _shaped_rates()
        try:
            return self._shaped.get(socket.if_nametoindex(name), 0) if self._shaped else 0
        except OSError:
            return 0


def _shaped_rates() -> dict[int, int]:
    """By interface index."""
    found: dict[int, int] = {}
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.settimeout(0.2)
        link.send(qdisc.REQUEST)
        done = False
        while not done:
            rates, done = qdisc.parse_rates(link.recv(1 << 16))
            found = rates | found
    return found
