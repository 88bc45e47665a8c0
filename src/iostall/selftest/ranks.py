"""Keeps the ranks of a launcher in step. It uses plain sockets, since PyTorch is among the things under test."""

import socket
import time
from collections.abc import Callable
from typing import Any

from iostall.bench.ranks.placement import Placement, configure_connection, connect_to_leader, listen_for_ranks
from iostall.system.channel import Channel, StoppedError, readable
from iostall.units import format_duration, format_ranges

_JOIN_SECONDS = 60.0


class Ranks:
    """Every rank makes the same calls. Alone, there is one rank and no socket."""

    def __init__(self, placement: Placement) -> None:
        self.started = time.monotonic()
        self.rank = placement.rank
        self.count = placement.ranks
        self._channels: dict[int, Channel] = {}  # rank 0 has one to each other rank, and they have one to it
        if self.rank:
            self._channels[0] = Channel(
                configure_connection(connect_to_leader(placement, _JOIN_SECONDS), _JOIN_SECONDS)
            )
            self._channels[0].send({"selftest_rank": self.rank})
            self._receive(0, time.monotonic() + 2 * _JOIN_SECONDS)
        elif self.count > 1:
            with listen_for_ranks(placement, _JOIN_SECONDS) as listener:
                self._admit(listener)
            self._send_to_all(None)

    def combine(self, value: Any, merge: Callable[[list[Any]], Any], timeout_seconds: float = 30) -> Any:
        """Rank 0 merges everyone's values, in the order of the ranks, and all get the result. Both must be JSON."""
        deadline = time.monotonic() + timeout_seconds
        if self.rank:
            self._send_to_all(value)
            return self._receive(0, deadline + 5)  # longer, so that rank 0 is the one to name a silent rank
        merged = merge([value, *(self._receive(rank, deadline) for rank in range(1, self.count))])
        self._send_to_all(merged)
        return merged

    def from_first(self, value: Any = None) -> Any:
        """Rank 0's value, once all ranks have got here."""
        return self.combine(value, lambda values: values[0])

    def own_addresses(self) -> list[str]:
        """The local ends of this rank's connections."""
        addresses = {channel.connection.getsockname()[0] for channel in self._channels.values()}
        return sorted(address.removeprefix("::ffff:") for address in addresses)

    def _admit(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        unnamed: list[Channel] = []
        while missing := [rank for rank in range(1, self.count) if rank not in self._channels]:
            if time.monotonic() > deadline:
                raise StoppedError(f"rank {format_ranges(missing)} did not join in {format_duration(_JOIN_SECONDS)}")
            if listener.fileno() in readable([listener, *unnamed], 0.5):
                unnamed.append(Channel(configure_connection(listener.accept()[0], _JOIN_SECONDS)))
            for channel in list(unnamed):
                if messages := channel.receive():
                    unnamed.remove(channel)
                    rank = messages[0].get("selftest_rank")
                    if rank in missing:
                        self._channels[rank] = channel

    def _send_to_all(self, value: Any) -> None:
        for channel in self._channels.values():
            channel.send({"value": value})

    def _receive(self, rank: int, deadline: float) -> Any:
        """Each message answers the one before, so two never arrive together."""
        channel = self._channels[rank]
        while not (messages := channel.receive(0.5)):
            if not channel.is_open:
                raise StoppedError(f"rank {rank} has left the self-test")
            if time.monotonic() > deadline:
                raise StoppedError(f"rank {rank} has stopped answering")
        return messages[0]["value"]
