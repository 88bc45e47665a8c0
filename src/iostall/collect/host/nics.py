"""Pauses, discards and traffic by priority, by the ioctl behind `ethtool -S` (linux/ethtool.h). It needs no privilege.

Each counter is an entity of its own, so that a driver without it has no row, and not a row of zeros.
"""

import array
import contextlib
import dataclasses
import fcntl
import functools
import os
import socket
import struct
from pathlib import Path

from iostall.collect.host.source import AbsentError, Source
from iostall.formats import nic_counters
from iostall.system.procfs import listed

_SIOCETHTOOL = 0x8946
_GSTRINGS = 0x1B
_GSTATS = 0x1D
_GSSET_INFO = 0x37
_STATISTICS = 1
_NAME_BYTES = 32
_SPARE = 4096  # the kernel does not check the buffer's size, and new queues bring new statistics
_Key = tuple[str, nic_counters.Meaning]


class Nics(Source):
    """A driver reads these counters from its firmware, which takes milliseconds."""

    table = "nics"
    columns = ("value", "statistics")  # the sum of the driver's statistics, and their number
    asks_firmware = True

    def __init__(self, sys: Path, period_seconds: float = 1.0) -> None:
        self._folder = sys / "class/net"
        self.period_seconds = period_seconds
        self._is_physical: dict[str, bool] = {}

    def read(self) -> dict[_Key, tuple[int, ...]]:
        known = self._is_physical
        self._is_physical = {
            nic: known[nic] if nic in known else (self._folder / nic / "device").exists()
            for nic in listed(self._folder)
        }
        readings: dict[_Key, tuple[int, ...]] = {}
        for nic in filter(self._is_physical.get, self._is_physical):
            with contextlib.suppress(OSError):  # it has just gone
                readings |= _read_nic(nic)
        if not readings:
            raise AbsentError("no NIC's driver counts pauses or discards")
        return readings

    def describe(self, key: _Key) -> dict[str, object]:
        return {"name": key[0], **dataclasses.asdict(key[1])}


def _read_nic(nic: str) -> dict[_Key, tuple[int, ...]]:
    """Reads the names each time, because moving PFC to another priority changes the names but not their number."""
    values = read_values(nic)
    names = _packed_names(nic) if values else b""
    if len(names) != len(values) * _NAME_BYTES:  # its queues changed between the two calls
        return {}
    return {
        (nic, meaning): (sum(values[index] for index in indices), len(indices))
        for meaning, indices in _positions(names).items()
    }


@functools.lru_cache(maxsize=16)
def _positions(packed_names: bytes) -> dict[nic_counters.Meaning, list[int]]:
    return nic_counters.select(_unpacked(packed_names))


def read_names(nic: str) -> list[str]:
    return _unpacked(_packed_names(nic))


def _packed_names(nic: str) -> bytes:
    answer = _ask(nic, struct.pack("III", _GSTRINGS, _STATISTICS, 0), (_count(nic) + _SPARE) * _NAME_BYTES)
    return answer[12 : 12 + struct.unpack_from("I", answer, 8)[0] * _NAME_BYTES]


def _unpacked(names: bytes) -> list[str]:
    starts = range(0, len(names), _NAME_BYTES)
    return [names[start : start + _NAME_BYTES].partition(b"\0")[0].decode(errors="replace") for start in starts]


def read_values(nic: str) -> tuple[int, ...]:
    """The values of all statistics, or an empty tuple where the driver keeps none."""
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
