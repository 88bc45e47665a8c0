"""Messages between a benchmark's processes, as lines of JSON, and the error that stops a run."""

import json
import select
import socket
from collections.abc import Iterable
from typing import Any, Protocol

from iostall.errors import IostallError, NotMeasurableError

Message = dict[str, Any]

_LONGEST_MESSAGE_BYTES = 1 << 30


class StoppedError(NotMeasurableError):
    """The run cannot go on. ``cause`` is one of failure, latency, interrupt and time_limit."""

    def __init__(self, reason: str, cause: str = "failure") -> None:
        super().__init__(reason)
        self.cause = cause
        if cause == "interrupt":
            self.exit_code = 130


def error_to_message(error: Exception) -> Message:
    """Encode an error so that another process can raise it."""
    if isinstance(error, IostallError):
        return {"fault": str(error), "cause": getattr(error, "cause", "input")}
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        return {"fault": text, "cause": "failure"}
    return {"fault": repr(error), "cause": "failure"}


def error_from_message(message: Message, prefix: str = "") -> IostallError:
    reason = prefix + message["fault"]
    return IostallError(reason) if message["cause"] == "input" else StoppedError(reason, message["cause"])


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.is_open = True
        self._buffer = bytearray()

    def fileno(self) -> int:
        return self.connection.fileno()

    def close(self) -> None:
        self.is_open = False
        self.connection.close()

    def send(self, message: Message) -> None:
        """If the peer has disconnected, this clears ``is_open`` instead of raising."""
        try:
            self.connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
        except OSError:
            self.is_open = False

    def receive(self, timeout_seconds: float | None = 0) -> list[Message]:
        """The messages that have arrived in full, which may be none."""
        messages: list[Message] = []
        while self.fileno() >= 0 and readable([self], timeout_seconds):
            timeout_seconds = 0
            try:
                data = self.connection.recv(1 << 18)
                self._buffer += data
                if b"\n" in data:
                    *lines, self._buffer = self._buffer.split(b"\n")
                    messages += [dict(json.loads(line)) for line in lines]
            except (OSError, ValueError, TypeError):  # the peer has disconnected, or is not iostall
                data = b""
            if not data or len(self._buffer) > _LONGEST_MESSAGE_BYTES:
                self.close()
        return messages


class Readable(Protocol):
    def fileno(self) -> int: ...


def readable(sources: Iterable[Readable], timeout_seconds: float | None) -> set[int]:
    """The descriptors that have something to read. It uses poll, because select limits their number."""
    poll = select.poll()
    for source in sources:
        if source.fileno() >= 0:
            poll.register(source.fileno(), select.POLLIN)
    timeout_ms = None if timeout_seconds is None else max(0, timeout_seconds) * 1000
    return {descriptor for descriptor, _ in poll.poll(timeout_ms)}
