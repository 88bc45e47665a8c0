"""The way to a server: which interface the kernel would take (rtnetlink(7)), and the largest packet that returns."""

import contextlib
import os
import socket
import struct
import time

from iostall.audit.facts import Route
from iostall.errors import NotMeasurableError

_RTM_NEWROUTE, _RTM_GETROUTE = 24, 26
_DESTINATION, _INTERFACE, _GATEWAY, _METRICS, _METRIC_MTU = 1, 4, 5, 8, 2
_HEADER, _MESSAGE = struct.Struct("=IHHII"), struct.Struct("=BB10x")
# By family: ICMP's number, its echo and reply types, the level and option of MTU_DISCOVER, and the headers' bytes.
_ECHOES = {
    socket.AF_INET: (socket.IPPROTO_ICMP, 8, 0, socket.IPPROTO_IP, 10, 28),
    socket.AF_INET6: (socket.IPPROTO_ICMPV6, 128, 129, socket.IPPROTO_IPV6, 23, 48),
}
_NEVER_FRAGMENT = 3  # IP_PMTUDISC_PROBE
_SMALLEST_MTU, _LARGEST_MTU = 576, 65535
_TRIES, _FIRST_WAIT_SECONDS, _LEAST_WAIT_SECONDS = 3, 1.0, 0.05


def look_up(server: str) -> Route:
    """It sends no packet, and follows the rules of policy routing, which /proc/net/route does not show."""
    family = _family(server)
    address = socket.inet_pton(family, server)
    body = _MESSAGE.pack(family, 8 * len(address)) + struct.pack("=HH", 4 + len(address), _DESTINATION) + address
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.settimeout(1)
        link.send(_HEADER.pack(_HEADER.size + len(body), _RTM_GETROUTE, 1, 1, 0) + body)
        answer = link.recv(1 << 16)
    found = _attributes(answer[_HEADER.size + _MESSAGE.size :])
    if _HEADER.unpack_from(answer)[1] != _RTM_NEWROUTE or _INTERFACE not in found:
        raise NotMeasurableError(f"there is no route to {server} from this network namespace")
    mtu = _attributes(found.get(_METRICS, b"")).get(_METRIC_MTU)
    return Route(
        server=server,
        interface=socket.if_indextoname(struct.unpack("=I", found[_INTERFACE])[0]),
        gateway=socket.inet_ntop(family, found[_GATEWAY]) if _GATEWAY in found else None,
        mtu_bytes=struct.unpack("=I", mtu)[0] if mtu else None,
    )


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= 4:
        length, kind = struct.unpack_from("=HH", data)
        found[kind & 0x3FFF], data = data[4:length], data[max(4, (length + 3) & ~3) :]
    return found


def probe_mtu(server: str, own_mtu_bytes: int) -> int:
    """By pings that may not be fragmented, at most 54 of them. A switch drops a larger frame without a word."""
    with contextlib.closing(_Pinger(server)) as pinger:
        start = time.monotonic()
        if not pinger.returns(min(_SMALLEST_MTU, own_mtu_bytes), _FIRST_WAIT_SECONDS):
            raise NotMeasurableError(f"{server} answers no ping")
        wait_seconds = min(_FIRST_WAIT_SECONDS, _LEAST_WAIT_SECONDS + 4 * (time.monotonic() - start))
        low, high = _SMALLEST_MTU, min(own_mtu_bytes, _LARGEST_MTU)
        if pinger.returns(high, 4 * wait_seconds):
            return own_mtu_bytes
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if pinger.returns(middle, wait_seconds) else (low, middle)
    return low


class _Pinger:
    def __init__(self, server: str) -> None:
        family = _family(server)
        protocol, self._echo, self._reply, level, discover, self._header_bytes = _ECHOES[family]
        try:
            self._socket = socket.socket(family, socket.SOCK_DGRAM, protocol)
        except PermissionError:
            if os.geteuid():
                raise NotMeasurableError("net.ipv4.ping_group_range does not let this user ping") from None
            self._socket = socket.socket(family, socket.SOCK_RAW, protocol)
        self._socket.setsockopt(level, discover, _NEVER_FRAGMENT)
        self._socket.connect((server, 0))

    def close(self) -> None:
        self._socket.close()

    def returns(self, packet_bytes: int, wait_seconds: float) -> bool:
        token = os.urandom(8)
        data = token.ljust(packet_bytes - self._header_bytes, b"\0")
        total = (self._echo << 8) + sum(struct.unpack("!4H", token))  # all the other words are zero
        header = struct.pack("!BBH4x", self._echo, 0, -total % 0xFFFF)
        for _ in range(_TRIES):
            deadline = time.monotonic() + wait_seconds
            with contextlib.suppress(OSError):
                self._socket.send(header + data)
                while (left := deadline - time.monotonic()) > 0:
                    self._socket.settimeout(left)
                    before, found, _ = self._socket.recv(128).partition(token)
                    if found and before[-8:-7] == bytes([self._reply]):
                        return True
        return False


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
