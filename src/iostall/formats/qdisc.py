"""The kernel's answer to a netlink RTM_GETQDISC dump (linux/rtnetlink.h, linux/pkt_sched.h).

Only token bucket filters are read. They are how container networks cap a link below its stated speed.
"""

import struct
from collections.abc import Iterator

_RTM_NEWQDISC = 36
_RTM_GETQDISC = 38
_TCA_KIND = 1
_TCA_OPTIONS = 2
_TCA_TBF_PARMS = 1
_TCA_TBF_RATE64 = 4
_ROOT = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port
_TCMSG = struct.Struct("=B3xiIII")  # family, interface, handle, parent, info

REQUEST = _HEADER.pack(_HEADER.size + _TCMSG.size, _RTM_GETQDISC, 0x301, 1, 0) + bytes(_TCMSG.size)


def parse_rates(data: bytes) -> tuple[dict[int, int], bool]:
    """Shaped bytes per second by interface index, and whether the dump has ended."""
    rates: dict[int, int] = {}
    while len(data) >= _HEADER.size:
        length, message_type = _HEADER.unpack_from(data)[:2]
        if message_type != _RTM_NEWQDISC or length < _HEADER.size + _TCMSG.size:
            return rates, True
        _, interface, _, parent, _ = _TCMSG.unpack_from(data, _HEADER.size)
        attributes = dict(_attributes(data[_HEADER.size + _TCMSG.size : length]))
        if parent == _ROOT and attributes.get(_TCA_KIND) == b"tbf\0":
            options = dict(_attributes(attributes[_TCA_OPTIONS]))
            if rate64 := options.get(_TCA_TBF_RATE64):
                rates[interface] = struct.unpack("=Q", rate64)[0]
            else:
                rates[interface] = struct.unpack_from("=I", options[_TCA_TBF_PARMS], 8)[0]
        data = data[(length + 3) & ~3 :]
    return rates, False


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while len(data) >= 4:
        length, kind = struct.unpack_from("=HH", data)
        yield kind & 0x3FFF, data[4:length]
        data = data[max(4, (length + 3) & ~3) :]
