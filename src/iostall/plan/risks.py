"""What a failed link or leaf does to the drain, and what unlucky hashing does."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iostall.plan.model import Model
from iostall.plan.tiers import FULL, LEAVES, NICS, UPLINKS, Tier, narrowest

FLOW_COUNTS = (2, 4, 8, 16)


@dataclass(frozen=True)
class Failure:
    lost: str  # uplink, leaf_uplink or leaf
    drain_seconds: float | None  # None if nodes are cut off
    feasible: bool
    cut_off_nodes: int


@dataclass(frozen=True)
class Hashing:
    """A checkpoint that crosses a group of links as a few equal flows, each kept on one link by its hash."""

    link: str
    flows: int
    all_on_one_probability: float
    slower_probability: float  # that the busiest link takes longer than the best drain
    mean_drain_seconds: float


def failures_of(model: Model, tiers: list[Tier], dual_homed: bool) -> list[Failure]:
    """The effect of losing each kind of link or a leaf, each at the worst place."""
    found = []
    leaf_nodes = max(sum(leaf.values()) for leaf in model.placement)
    for lost, name, links, nodes in (
        ("uplink", UPLINKS, model.uplinks, model.busy_nodes),
        ("leaf_uplink", LEAVES, model.leaf_uplinks, leaf_nodes),
    ):
        if links and links.count > 1:
            found.append(_slowed(lost, tiers, {name: links.count / (links.count - 1)}))
        elif links:
            found.append(Failure(lost, None, False, nodes))
    if dual_homed:
        found.append(_slowed("leaf", tiers, {NICS: 2, LEAVES: 2}))
    elif model.leaf_uplinks:
        found.append(Failure("leaf", None, False, leaf_nodes))
    return found


def _slowed(lost: str, tiers: list[Tier], factors: dict[str, float]) -> Failure:
    drain = max(tier.drain_seconds * factors.get(tier.name, 1) for tier in tiers)
    return Failure(lost, drain, all(tier.utilisation * factors.get(tier.name, 1) <= FULL for tier in tiers), 0)


def hashing_of(model: Model, tiers: list[Tier]) -> list[Hashing]:
    found = []
    best = narrowest(tiers).drain_seconds
    for tier in tiers:
        links = {UPLINKS: model.uplinks, LEAVES: model.leaf_uplinks}.get(tier.name)
        if not links or links.count == 1:
            continue
        for flows in FLOW_COUNTS:
            chances = busiest_link_chances(flows, links.count)
            drains = np.maximum(best, tier.drain_seconds * links.count * np.arange(flows + 1) / flows)
            slower = min(1.0, float(chances[drains > best * FULL].sum()))
            found.append(Hashing(tier.name, flows, float(links.count) ** (1 - flows), slower, float(chances @ drains)))
    return found


def busiest_link_chances(flows: int, links: int) -> NDArray[np.float64]:
    """The probability of each number of flows on the busiest link.

    The chance that no link has more than m flows is proportional to the coefficient of x^flows in
    (the sum of x^i/i! for i up to m)^links.
    """
    terms = np.cumprod([1.0, *(1 / (links * np.arange(1, flows + 1)))])
    ways = []
    for most in range(flows + 1):
        product = np.eye(1, flows + 1)[0]
        for _ in range(links):
            product = np.convolve(product, terms[: most + 1])[: flows + 1]
        ways.append(product[flows])
    return np.asarray(np.diff([0.0, *ways]) / ways[-1], np.float64)
