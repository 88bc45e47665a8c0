"""Receives the steps that the job's processes send under `run --checkpoints`, by which the flush is paced."""

import contextlib
import json
import math
import os
import select
import socket
import struct
import time
from typing import Any

_CREDENTIALS = struct.Struct("3i")  # the sender's pid, uid and gid
_MESSAGE_BYTES = 1 << 16
_SILENCE_SECONDS = 30.0  # after which another process's steps are taken


class StepReceiver:
    """Ranks step together, so it takes the steps of one process for as long as that sends any."""

    def __init__(self) -> None:
        self.address = f"iostall-steps-{os.urandom(8).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(f"\0{self.address}")
        self._sender = 0
        self._heard_at = -math.inf

    def receive(self, timeout_seconds: float) -> list[list[Any]]:
        """The steps of the next message. Any user can send to the socket, so those of others are dropped."""
        if not select.select([self._socket], [], [], timeout_seconds)[0]:
            return []
        message, ancillary, _, _ = self._socket.recvmsg(_MESSAGE_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
        if not message or not ancillary or _CREDENTIALS.unpack(ancillary[0][2])[1] != os.getuid():
            return []
        with contextlib.suppress(ValueError):
            pid, steps = json.loads(message)
            if pid == self._sender or time.monotonic() - self._heard_at > _SILENCE_SECONDS:
                self._sender = pid
                self._heard_at = time.monotonic()
                return list(steps)
        return []

    def wake(self) -> None:
        """Makes `receive` return in another thread."""
        with contextlib.suppress(OSError):
            self._socket.sendto(b"", socket.MSG_DONTWAIT, self._socket.getsockname())
