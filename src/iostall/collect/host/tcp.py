"""TCP retransmits, from /proc/net/snmp and netstat, for all interfaces together.

When data is lost on its way here, the server retransmits. What this host sees is segments out of order.
"""

from pathlib import Path

from iostall.collect.host.source import Source
from iostall.formats import net_snmp
from iostall.system.procfs import KernelFile


class Tcp(Source):
    table = "tcp"
    columns = ("in_segments", "out_segments", "retransmits", "out_of_order")

    def __init__(self, proc: Path) -> None:
        self._snmp = KernelFile(proc / "net/snmp")
        self._netstat = KernelFile(proc / "net/netstat")
        self._received = 0
        self._out_of_order: tuple[int, ...] = ()

    def read(self) -> dict[str, tuple[int, ...]]:
        segments = net_snmp.parse(self._snmp.head(16384), "Tcp", ("InSegs", "OutSegs", "RetransSegs"))
        # netstat costs more to read, and its counter changes only when segments arrive.
        if not self._out_of_order or segments[0] != self._received:
            self._received = segments[0]
            self._out_of_order = net_snmp.parse(self._netstat.head(16384), "TcpExt", ("TCPOFOQueue",))
        return {"all": segments + self._out_of_order}

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}
