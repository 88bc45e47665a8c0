"""The load on each tier of the path, and the bounds that no schedule can beat."""

import math
from dataclasses import dataclass

from iostall.plan.model import Model

NICS = "nics"
CLIENTS = "clients"
LEAVES = "leaf_uplinks"
UPLINKS = "uplinks"
STORAGE = "storage"
TITLES = {
    NICS: "the nodes' NICs",
    CLIENTS: "the nodes' write rate",
    LEAVES: "the leaves' uplinks",
    UPLINKS: "the storage's uplinks",
    STORAGE: "the storage",
}
FULL = 1 + 1e-9  # a link that is exactly full keeps up, whatever the rounding


@dataclass(frozen=True)
class Tier:
    """One level of the path. Every figure but the rate is that of its busiest member: one node, or one leaf."""

    name: str
    bytes_per_second: float  # of all its members together
    drain_seconds: float  # for one checkpoint of every job
    write_utilisation: float
    read_utilisation: float
    utilisation: float  # a link carries reads and writes in opposite directions, but the storage may add them

    @property
    def write_room(self) -> float:
        """The share of the tier that the reads leave for writes."""
        if self.utilisation > max(self.write_utilisation, self.read_utilisation):
            return 1 - self.read_utilisation
        return 1


def tiers_of(model: Model) -> list[Tier]:
    """The tiers that were described, from the nodes to the storage."""
    one_node_each = [{index: 1} for index in range(len(model.jobs))]
    all_nodes = [{index: job.nodes for index, job in enumerate(model.jobs)}]
    nic, leaf, uplink = map(model.usable, (model.nics, model.leaf_uplinks, model.uplinks))
    storage = model.storage_bytes_per_second
    found = [
        _tier(model, NICS, one_node_each, model.busy_nodes, nic, nic),
        _tier(model, CLIENTS, one_node_each, model.busy_nodes, model.client_bytes_per_second, math.inf),
        _tier(model, LEAVES, model.placement, len(model.placement), leaf, leaf),
        _tier(model, UPLINKS, all_nodes, 1, uplink, uplink),
        _tier(model, STORAGE, all_nodes, 1, storage, model.storage_read_bytes_per_second or storage),
    ]
    return [tier for tier in found if tier.drain_seconds or tier.utilisation]


def _tier(model: Model, name: str, members: list[dict[int, int]], count: int, writes: float, reads: float) -> Tier:
    shares = []  # for each member, its jobs, each with the share of that job's nodes that the member serves
    for member in members:
        shares.append([(model.jobs[index], nodes / model.jobs[index].nodes) for index, nodes in member.items()])
    size = max(sum(job.size_bytes * share for job, share in member) for member in shares)
    written = max(sum(job.write_bytes_per_second * share for job, share in member) for member in shares) / writes
    read = max(sum(job.read_bytes_per_second * share for job, share in member) for member in shares) / reads
    shared = name == STORAGE and not model.storage_read_bytes_per_second
    return Tier(name, count * writes, size / writes, written, read, written + read if shared else max(written, read))


def narrowest(tiers: list[Tier]) -> Tier:
    return max(tiers, key=lambda tier: tier.drain_seconds)


def keeps_up(tiers: list[Tier]) -> bool:
    return all(tier.utilisation <= FULL for tier in tiers)


def reachable_reads(tiers: list[Tier]) -> float:
    """The share of the read demand that gets through while nothing is written."""
    return 1 / max(1.0, *(tier.read_utilisation for tier in tiers))


def interval_factor(tiers: list[Tier]) -> float | None:
    """The smallest factor on all intervals at which the path keeps up. None if the reads leave no room."""
    if any(tier.write_room <= 0 or tier.read_utilisation > FULL for tier in tiers):
        return None
    return max(tier.write_utilisation / tier.write_room for tier in tiers)
