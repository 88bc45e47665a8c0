"""The network counters that one node can check without sending anything to another."""

import shutil
import socket
import subprocess
import threading
from pathlib import Path

from iostall.collect.host import nics
from iostall.collect.host.interfaces import Interfaces
from iostall.collect.host.source import Source
from iostall.collect.host.tcp import Tcp
from iostall.formats import nic_counters
from iostall.selftest.context import Context
from iostall.selftest.result import CheckSkippedError, require
from iostall.system.procfs import listed, read_number
from iostall.units import format_size, plural

_PROC = Path("/proc")
_SYS = Path("/sys")
_PIECE_BYTES = 1 << 20
_PIECES = 32
_LARGEST_SEGMENT_BYTES = 512 << 10  # with BIG TCP


def check_tcp(context: Context) -> str:
    """Other traffic may add to the planted bytes, so the upper bound is sysfs's count of the same interface."""
    interfaces = Interfaces(_PROC, _SYS)
    tcp = Tcp(_PROC)
    sysfs_before = read_number(_SYS / "class/net/lo/statistics/rx_bytes")
    before = _by_column(interfaces, "lo") | _by_column(tcp, "all")
    _send_over_loopback()
    after = _by_column(interfaces, "lo") | _by_column(tcp, "all")
    sysfs_after = read_number(_SYS / "class/net/lo/statistics/rx_bytes")

    sent = _PIECES * _PIECE_BYTES
    counted = {column: after[column] - before[column] for column in before}
    most = (sysfs_after or 0) - (sysfs_before or 0)
    for column in ("rx_bytes", "tx_bytes"):
        problem = f"{format_size(sent)} sent over loopback raised {column} by {format_size(counted[column])}"
        require(counted[column] >= sent, problem)
        if most >= sent:  # else sysfs is that of another network namespace
            require(counted[column] <= 1.1 * most, problem)
    for column in ("in_segments", "out_segments"):
        problem = f"{format_size(sent)} sent over loopback raised TCP's {column} by {counted[column]}"
        require(counted[column] >= sent // _LARGEST_SEGMENT_BYTES, problem)
    return f"{format_size(sent)} over loopback was counted as {format_size(counted['rx_bytes'])}"


def _by_column(source: Source, key: str) -> dict[str, int]:
    return {column: value or 0 for column, value in zip(source.columns, source.read()[key], strict=True)}


def _send_over_loopback() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):
        threading.Thread(target=sender.sendall, args=(bytes(_PIECES * _PIECE_BYTES),), daemon=True).start()
        for _ in range(_PIECES):
            receiver.recv(_PIECE_BYTES, socket.MSG_WAITALL)


def check_driver_statistics(context: Context) -> str:
    """Each statistic that iostall reads by its own ioctl must lie between two readings of ethtool's."""
    physical = [nic for nic in listed(_SYS / "class/net") if (_SYS / "class/net" / nic / "device").exists()]
    counting = [nic for nic in physical if nics.read_values(nic)]
    if not counting:
        raise CheckSkippedError("no NIC's driver keeps statistics")
    ethtool = shutil.which("ethtool") or shutil.which("ethtool", path="/usr/sbin:/sbin")
    if not ethtool:
        raise CheckSkippedError("ethtool, which it compares with, is not installed")
    compared = 0
    understood = 0
    for nic in counting:
        before = _ask_ethtool(ethtool, nic)
        names = nics.read_names(nic)
        values = nics.read_values(nic)
        after = _ask_ethtool(ethtool, nic)
        require([name.strip() for name in names] == [name for name, _ in before], f"{nic}: ethtool lists other names")
        meaningful = {position for positions in nic_counters.select(names).values() for position in positions}
        for position, ((name, first), value, (_, last)) in enumerate(zip(before, values, after, strict=True)):
            # Some of the other statistics are levels, which may rise and fall between the two readings.
            if position in meaningful or name.endswith(("packets", "bytes", "drops", "kicks")):
                require(first <= value <= last, f"{nic}: {name} was read as {value}, and by ethtool as {last}")
                compared += 1
        understood += len(meaningful)
    if not compared:
        raise CheckSkippedError("no NIC's driver counts packets, bytes, drops or pauses")
    return f"{plural(compared, 'counter')} of {', '.join(counting)} agree with ethtool; iostall records {understood}"


def _ask_ethtool(ethtool: str, nic: str) -> list[tuple[str, int]]:
    lines = subprocess.run([ethtool, "-S", nic], capture_output=True, text=True, check=True).stdout.splitlines()
    pairs = (line.rpartition(":") for line in lines[1:])
    return [(name.strip(), int(value)) for name, _, value in pairs]
