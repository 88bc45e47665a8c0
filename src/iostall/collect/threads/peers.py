"""Names the other end of a socket."""

import time
from pathlib import Path

from iostall.formats import net_tcp
from iostall.recording.writer import PartWriter
from iostall.system.procfs import KernelFile

_MOST_PEERS = 200
_SHARE_OF_TIME = 0.005  # listing sockets walks the kernel's whole table


class Peers:
    def __init__(self, writer: PartWriter, proc: Path) -> None:
        self._writer = writer
        self._proc = proc
        self._addresses: dict[int, str] = {}
        self._ids: dict[str, int] = {}
        self._next_listing = 0.0

    def target(self, pid: int, inode: int) -> int:
        """The id of a TCP socket's peer in the recording, or 0."""
        start = time.monotonic()
        if inode not in self._addresses and start >= self._next_listing:
            tables = (self._proc / str(pid) / "net" / name for name in ("tcp", "tcp6"))
            files = [path for path in tables if path.exists()]
            self._addresses = {inode: ""}
            for path in files:
                self._addresses.update(net_tcp.parse_peers(KernelFile(path).text()))
            self._next_listing = start + (time.monotonic() - start) / _SHARE_OF_TIME
        address = self._addresses.get(inode, "")
        if address and address not in self._ids and len(self._ids) < _MOST_PEERS:
            self._ids[address] = self._writer.define("peer", address=address)
        return self._ids.get(address, 0)
