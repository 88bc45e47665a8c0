"""Messages between two peers. Each is signed with a key that is new for the connection, and numbered.

So neither side can be played by one who lacks the secret, and nothing can be altered or replayed. Nothing is encrypted.
"""

from __future__ import annotations

import hmac
import os
import socket
import time

from .addresses import KEY_VARIABLE

_GREETING = b"iostall-stage-1\n"
_NONCE_BYTES, _MAC_BYTES = 16, 32


class Channel:
    def __init__(self, connection: socket.socket, is_server: bool, deadline: float) -> None:
        self.connection, self._is_server, self._count = connection, is_server, 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = _GREETING + os.urandom(_NONCE_BYTES)
        connection.sendall(ours, socket.MSG_NOSIGNAL)
        theirs = self._read(len(ours), deadline)
        if not theirs.startswith(_GREETING):
            raise ConnectionError("it is no peer of this release")
        secret = os.fsencode(os.environ[KEY_VARIABLE])
        self._key = hmac.digest(secret, theirs + ours if is_server else ours + theirs, "sha256")

    def send(self, message: bytes) -> None:
        mac = self._sign(message, self._is_server)
        self.connection.sendall(len(message).to_bytes(4, "little") + mac + message, socket.MSG_NOSIGNAL)

    def receive(self, most_bytes: int, deadline: float) -> bytes:
        head = self._read(4 + _MAC_BYTES, deadline)
        if (length := int.from_bytes(head[:4], "little")) > most_bytes:
            raise ConnectionError("the message is too long")
        message = self._read(length, deadline)
        if not hmac.compare_digest(head[4:], self._sign(message, not self._is_server)):
            raise ConnectionError(f"it has another {KEY_VARIABLE}")
        return message

    def _sign(self, message: bytes, by_server: bool) -> bytes:
        self._count += 1
        mac = hmac.new(self._key, b"%d %d " % (by_server, self._count), "sha256")
        mac.update(message)
        return mac.digest()

    def _read(self, length: int, deadline: float) -> bytes:
        """One deadline for all of it, so that a trickle counts as slow."""
        buffer = memoryview(bytearray(length))
        rest = buffer
        while rest:
            self.connection.settimeout(max(0.001, deadline - time.monotonic()))
            if not (count := self.connection.recv_into(rest)):
                raise ConnectionError("it has closed the connection")
            rest = rest[count:]
            if rest and time.monotonic() > deadline:
                raise TimeoutError("it is too slow")
        return bytes(buffer)
