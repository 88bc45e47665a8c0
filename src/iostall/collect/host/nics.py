"""Pauses and discards of each NIC, by the ioctl behind `ethtool -S` (linux/ethtool.h). It needs no privilege.

Each counter is an entity of its own, so that a driver without it has no row, and not a row of zeros.
"""

import array
import fcntl
import os
import socket
import struct
from pathlib import Path

from iostall.formats import nic_counters

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS, _GSSET_INFO = 0x1B, 0x1D, 0x37
_STATISTICS, _NAME_BYTES = 1, 32
_SPARE = 4096  # the kernel does not check the buffer's size, and new queues bring new statistics


class Nics:
    table = "nics"
    columns = ("value", "statistics")  # the sum, and of how many

    def __init__(self, sys: Path) -> None:
        self._folder = sys / "class/net"
        self._positions: dict[tuple[str, int], dict[str, list[int]]] = {}

    def read(self) -> dict[tuple[str, str], tuple[int, ...]]:
        readings: dict[tuple[str, str], tuple[int, ...]] = {}
        for nic in os.listdir(self._folder):
            if (self._folder / nic / "device").exists() and (values := read_values(nic)):
                if (nic, len(values)) not in self._positions:
                    names = read_names(nic)
                    self._positions[nic, len(values)] = {
                        c: nic_counters.positions(names, c) for c in nic_counters.COLUMNS
                    }
                for column, positions in self._positions[nic, len(values)].items():
                    if positions:
                        readings[nic, column] = (sum(values[index] for index in positions), len(positions))
        return readings

    def describe(self, key: tuple[str, str]) -> dict[str, object]:
        return {"name": key[0], "counter": key[1]}


def read_names(nic: str) -> list[str]:
    answer = _ask(nic, struct.pack("III", _GSTRINGS, _STATISTICS, 0), (_count(nic) + _SPARE) * _NAME_BYTES)
    starts = range(12, 12 + struct.unpack_from("I", answer, 8)[0] * _NAME_BYTES, _NAME_BYTES)
    return [answer[start : start + _NAME_BYTES].partition(b"\0")[0].decode(errors="replace") for start in starts]


def read_values(nic: str) -> tuple[int, ...]:
    """None at all where the driver keeps no statistics."""
    try:
        answer = _ask(nic, struct.pack("II", _GSTATS, 0), (_count(nic) + _SPARE) * 8)
    except OSError:
        return ()
    return struct.unpack_from(f"{struct.unpack_from('I', answer, 4)[0]}Q", answer, 8)


def _count(nic: str) -> int:
    return int(struct.unpack_from("I", _ask(nic, struct.pack("IIQ", _GSSET_INFO, 0, 1 << _STATISTICS), 4), 16)[0])


def _ask(nic: str, header: bytes, room_bytes: int) -> bytes:
    buffer = array.array("B", header + bytes(room_bytes))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP24x", os.fsencode(nic), buffer.buffer_info()[0]))
    return buffer.tobytes()
