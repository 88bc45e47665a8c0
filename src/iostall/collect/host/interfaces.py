"""Network interfaces, from /proc/net/dev, with the speed that each can carry."""

import socket
from pathlib import Path

from iostall.collect.procfs import KernelFile, read_optional
from iostall.formats import net_dev, qdisc


class Interfaces:
    table = "interfaces"
    columns = net_dev.COLUMNS

    def __init__(self, proc: Path, sys: Path) -> None:
        self._file, self._sys = KernelFile(proc / "net/dev"), sys

    def read(self) -> dict[str, tuple[int, ...]]:
        return net_dev.parse(self._file.text())

    def describe(self, key: str) -> dict[str, object]:
        folder = self._sys / "class/net" / key
        megabits = read_optional(folder / "speed")  # -1 or unreadable where it is not known
        speeds = [int(megabits) * 125_000 if megabits.isdecimal() else 0, _shaped_rate(key)]
        return {
            "name": key,
            "bytes_per_second": min(filter(None, speeds), default=None),
            "member": (folder / "master/bonding").exists(),  # its bond counts the same bytes
        }


def _shaped_rate(name: str) -> int:
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
            link.settimeout(0.2)
            link.send(qdisc.REQUEST)
            index, done = socket.if_nametoindex(name), False
            while not done:
                rates, done = qdisc.parse_rates(link.recv(1 << 16))
                if index in rates:
                    return rates[index]
    except OSError:
        pass
    return 0
