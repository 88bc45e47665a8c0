"""TCP retransmits, from /proc/net/snmp and netstat, for all interfaces together.

When data is lost on its way here, the server retransmits. What this host sees is segments out of order.
"""

from pathlib import Path

from iostall.collect.procfs import KernelFile
from iostall.formats import net_snmp


class Tcp:
    table = "tcp"
    columns = ("in_segments", "out_segments", "retransmits", "out_of_order")

    def __init__(self, proc: Path) -> None:
        self._snmp, self._netstat = KernelFile(proc / "net/snmp"), KernelFile(proc / "net/netstat")

    def read(self) -> dict[str, tuple[int, ...]]:
        segments = net_snmp.parse(self._snmp.head(16384), "Tcp", ("InSegs", "OutSegs", "RetransSegs"))
        return {"all": segments + net_snmp.parse(self._netstat.head(16384), "TcpExt", ("TCPOFOQueue",))}

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}
