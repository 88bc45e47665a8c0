"""Messages between two peers. Each is signed with a key that is new for the connection, and numbered.

Without the secret, nobody can impersonate a peer, or alter or replay a message. Nothing is encrypted.
"""

from __future__ import annotations

import hmac
import os
import socket
import time

from .addresses import KEY_VARIABLE

_GREETING = b"iostall-stage-1\n"
_NONCE_BYTES = 16
_MAC_BYTES = 32


class Channel:
    def __init__(self, connection: socket.socket, is_server: bool, deadline: float) -> None:
        self.connection = connection
        self._is_server = is_server
        self._count = 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = _GREETING + os.urandom(_NONCE_BYTES)
        connection.sendall(ours, socket.MSG_NOSIGNAL)
        theirs = self._read(len(ours), deadline)
        if not theirs.startswith(_GREETING):
            raise ConnectionError("the other side is not an iostall peer of this release")
        secret = os.fsencode(os.environ[KEY_VARIABLE])
        self._key = hmac.digest(secret, theirs + ours if is_server else ours + theirs, "sha256")

    def send(self, message: bytes) -> None:
        mac = self._sign(message, self._is_server)
        self.connection.sendall(len(message).to_bytes(4, "little") + mac + message, socket.MSG_NOSIGNAL)

    def receive(self, most_bytes: int, deadline: float) -> bytes:
        head = self._read(4 + _MAC_BYTES, deadline)
        length = int.from_bytes(head[:4], "little")
        if length > most_bytes:
            raise ConnectionError("the message is too long")
        message = self._read(length, deadline)
        if not hmac.compare_digest(head[4:], self._sign(message, not self._is_server)):
            raise ConnectionError(f"the peer has another {KEY_VARIABLE}")
        return message

    def _sign(self, message: bytes, by_server: bool) -> bytes:
        self._count += 1
        mac = hmac.new(self._key, b"%d %d " % (by_server, self._count), "sha256")
        mac.update(message)
        return mac.digest()

    def _read(self, length: int, deadline: float) -> bytes:
        """One deadline covers all the bytes, so that a trickle counts as slow."""
        buffer = memoryview(bytearray(length))
        rest = buffer
        while rest:
            self.connection.settimeout(max(0.001, deadline - time.monotonic()))
            count = self.connection.recv_into(rest)
            if not count:
                raise ConnectionError("the peer has closed the connection")
            rest = rest[count:]
            if rest and time.monotonic() > deadline:
                raise TimeoutError("the peer is too slow")
        return bytes(buffer)
