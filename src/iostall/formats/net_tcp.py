"""/proc/net/tcp and tcp6 (https://docs.kernel.org/networking/proc_net_tcp.html).

       1: 0100007F:A3D2 0100007F:2328 01 00000000:00000000 00:00000000 00000000  0  0 48211 ...

An address is written as 32-bit words in the host's byte order.
"""

import ipaddress
import struct

from iostall.errors import FormatError


def parse_peers(text: str) -> dict[int, str]:
    """The remote ``address:port`` of each connected socket, by inode."""
    peers = {}
    for line in text.splitlines()[1:]:
        try:
            fields = line.split()
            digits, port = fields[2].split(":")
            words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
            address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
            if int(port, 16):
                host = address if address.version == 4 else f"[{address}]"
                peers[int(fields[9])] = f"{host}:{int(port, 16)}"
        except (ValueError, IndexError):
            raise FormatError(f"not a /proc/net/tcp line: {line!r}") from None
    return peers
