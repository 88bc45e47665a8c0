"""Serves this node's share of the cache. Every byte that it sends is read from a copy in the cache."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable

from .addresses import resolve
from .channel import Channel
from .client import HAVE

_MOST_CONNECTIONS = 1024
_LONGEST_REQUEST_BYTES = 32 * 1024
_GREETING_SECONDS = 2.0
_IDLE_SECONDS = 60.0
_RETRY_SECONDS = 1.0

# Takes a path, a size, a version and a range. Returns the bytes, if they are or can be cached on this node.
Lookup = Callable[[str, int, str, int, int], "bytes | None"]


def serve(address: str, lookup: Lookup) -> None:
    """Never returns. If several tasks share a node, one gets the port, and another takes over when that one ends."""
    room = threading.Semaphore(_MOST_CONNECTIONS)
    while True:
        with contextlib.suppress(OSError):
            family, place = resolve(address)
            with socket.create_server(place, family=family, backlog=_MOST_CONNECTIONS) as listener:
                while True:
                    connection = listener.accept()[0]
                    if room.acquire(blocking=False):
                        threading.Thread(target=_answer, args=(connection, lookup, room), daemon=True).start()
                    else:
                        connection.close()
        time.sleep(_RETRY_SECONDS)


def _answer(connection: socket.socket, lookup: Lookup, room: threading.Semaphore) -> None:
    try:
        with connection, contextlib.suppress(OSError, ValueError, TypeError):
            deadline = time.monotonic() + _GREETING_SECONDS
            channel = Channel(connection, True, deadline)
            while True:
                path, size_bytes, version, start, end, wanted = json.loads(
                    channel.receive(_LONGEST_REQUEST_BYTES, deadline)
                )
                data = lookup(str(path), size_bytes, version, start, end)
                connection.settimeout(_IDLE_SECONDS)
                if data is None:
                    channel.send(b"-")
                elif wanted:
                    channel.send(HAVE + data)
                else:
                    channel.send(HAVE)
                deadline = time.monotonic() + _IDLE_SECONDS
    finally:
        room.release()
