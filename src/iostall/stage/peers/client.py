"""Asks the node that holds a piece of the data for it."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Sequence

from ...inject.faults import pass_on_if_from_signal
from ..counters import SharedCounters
from ..store.records import Record
from .addresses import split
from .channel import Channel

HAVE = b"+"
_PATIENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 1.0, 10e6
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.25, 60.0


class Peers:
    stripe_bytes = 1 << 20  # of a large file, which is dealt out to the nodes in turn

    def __init__(self, addresses: Sequence[str], own: str | None, board: SharedCounters) -> None:
        self._addresses, self._own, self._board = addresses, own, board
        self._idle: dict[tuple[int, str], list[Channel]] = {}  # by process, since a child must not share a connection

    def holder(self, key: str, position: int = 0) -> str | None:
        """None for this node."""
        address = self._addresses[(int(key[-12:], 16) + position // self.stripe_bytes) % len(self._addresses)]
        return None if address == self._own else address

    def fetch(self, peer: str, path: str, record: Record, start: int, end: int, wanted: bool = True) -> bytes | None:
        """None if it cannot be had there now. Unless it is ``wanted``, the peer is only asked to get it ready."""
        until, rest_seconds = self._board.posted(peer) or (0, 0)  # shared, so that each worker need not find out
        if time.monotonic() < until:
            return None
        request = json.dumps([path, record.size_bytes, record.version, start, end, wanted]).encode()
        try:
            answer = self._ask(peer, request, 1 + end - start)
        except OSError as error:
            pass_on_if_from_signal(error)
            # One that refuses costs nothing to try, and may be starting.
            rest_seconds = 0 if isinstance(error, ConnectionRefusedError) else 4 * (rest_seconds or 1)
            rest_seconds = min(rest_seconds, _LONGEST_REST_SECONDS)
            self._board.post(peer, (time.monotonic() + (rest_seconds or _FIRST_REST_SECONDS), rest_seconds))
            return None
        if until:
            self._board.post(peer, (0, 0))
        return answer[1:] if answer[:1] == HAVE and len(answer) == 1 + wanted * (end - start) else None

    def close(self) -> None:
        for channels in self._idle.values():
            while channels:
                channels.pop().connection.close()

    def _ask(self, peer: str, request: bytes, most_bytes: int) -> bytes:
        deadline = time.monotonic() + _PATIENCE_SECONDS + most_bytes / _SLOWEST_BYTES_PER_SECOND
        idle = self._idle.setdefault((os.getpid(), peer), [])
        while True:
            try:
                channel, is_new = idle.pop(), False
            except IndexError:
                channel, is_new = _connect(peer, deadline), True
            try:
                channel.send(request)
                answer = channel.receive(most_bytes, deadline)
            except BaseException as error:
                channel.connection.close()
                if is_new or not isinstance(error, ConnectionError):  # the peer closes those that lie idle
                    raise
            else:
                idle.append(channel)
                return answer


def _connect(peer: str, deadline: float) -> Channel:
    connection = socket.create_connection(split(peer), _PATIENCE_SECONDS)
    try:
        return Channel(connection, False, deadline)
    except BaseException:
        connection.close()
        raise
