"""Describes network interfaces and RDMA ports, with their capacity."""

import contextlib
import os
import socket
from pathlib import Path

from iostall.formats import qdisc
from iostall.system.procfs import read_number, read_optional

ECN_MARKS_FILE = "hw_counters/np_ecn_marked_roce_packets"  # below a port of mlx5


def describe_interface(sys: Path, name: str, shaped_rates: dict[int, int]) -> dict[str, object]:
    folder = f"{sys}/class/net/{name}"
    megabits = read_number(f"{folder}/speed") or 0  # -1 or unreadable where it is not known
    is_member = os.path.exists(f"{folder}/master/bonding")
    known_rates = [rate for rate in (megabits * 125_000, _shaped_rate(name, shaped_rates)) if rate]
    return {
        "name": name,
        "bytes_per_second": min(known_rates, default=None),
        "mtu": read_number(f"{folder}/mtu"),
        "member": is_member,  # its bond counts the same bytes
        "bond": os.path.basename(os.path.realpath(f"{folder}/master")) if is_member else None,
    }


def describe_rdma_port(port: Path) -> dict[str, object]:
    gigabits = read_optional(port / "rate").partition(" ")[0]  # 400 Gb/sec (4X NDR)
    return {
        "name": f"{port.parents[1].name}/{port.name}",
        "bytes_per_second": float(gigabits) * 125e6 if gigabits.replace(".", "", 1).isdecimal() else None,
        "interface": read_optional(port / "gid_attrs/ndevs/0") or None,  # with RoCE, it shares the port
        "counts_ecn": (port / ECN_MARKS_FILE).exists(),
    }


def read_shaped_rates() -> dict[int, int]:
    """The rates to which tc shapes the interfaces, by interface index."""
    found: dict[int, int] = {}
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink,
    ):
        netlink.settimeout(0.2)
        netlink.send(qdisc.REQUEST)
        done = False
        while not done:
            rates, done = qdisc.parse_rates(netlink.recv(1 << 16))
            found = rates | found
    return found


def _shaped_rate(name: str, shaped_rates: dict[int, int]) -> int:
    if not shaped_rates:
        return 0
    try:
        return shaped_rates.get(socket.if_nametoindex(name), 0)
    except OSError:
        return 0
