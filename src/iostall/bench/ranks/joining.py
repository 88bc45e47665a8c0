"""The leader's record of each rank, and the checks on a rank that joins."""

import time
from collections import Counter
from dataclasses import dataclass, field

from iostall import __version__
from iostall.bench.ranks.context import Setup
from iostall.errors import IostallError
from iostall.recording.writer import PartWriter
from iostall.system.channel import Channel, Message


@dataclass
class Rank:
    number: int
    channel: Channel
    manifest: Message
    writer: PartWriter
    node: int = 0
    local_rank: int = 0
    local_ranks: int = 1
    about: Message = field(default_factory=dict)  # its storage and its network links
    last_message_at: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"rank {self.number} on {self.manifest['host']}"


def check_hello(hello: Message, setup: Setup, joined: list[Rank]) -> None:
    """Refuse a rank that runs another command, version or number of ranks, or whose number is taken."""
    number = hello["rank"]
    program = f"{setup.kind} {__version__}"
    if hello["hello"] != program or hello["ranks"] != setup.placement.ranks:
        raise IostallError(
            f"rank {number} runs {hello['hello']} with {hello['ranks']} ranks, "
            f"and rank 0 {program} with {setup.placement.ranks}"
        )
    if any(rank.number == number for rank in joined):
        raise IostallError(f"two processes say that they are rank {number}; does another job use this MASTER_PORT?")


def assign_nodes(ranks: list[Rank]) -> None:
    """Number the nodes, and the ranks within each node, in the order of ``ranks``."""
    ranks_per_node = Counter(rank.manifest["node"] for rank in ranks)
    node_numbers = {node: number for number, node in enumerate(ranks_per_node)}
    assigned = Counter[str]()
    for rank in ranks:
        node = rank.manifest["node"]
        rank.node = node_numbers[node]
        rank.local_rank = assigned[node]
        rank.local_ranks = ranks_per_node[node]
        assigned[node] += 1
