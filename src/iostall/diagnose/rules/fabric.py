"""Whether storage traffic shared the collectives' link, step by step."""

from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Floats, Intervals, Mask, ratio, share, summed
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.diagnose.node import Node
from iostall.signals.counters import Entity
from iostall.units import format_duration, format_rate

REMEDY = (
    "Keep storage traffic and collectives apart: limit the rate of checkpoint writes or make them between collectives "
    "(they finish later; iostall.Checkpointer does both), stage the dataset locally, or put storage on a second "
    "interface (costs hardware)."
)
_FEWEST_QUIET_STEPS = 5
_NOTICEABLE_BYTES_PER_SECOND = 1e6
_EDGE_SECONDS = 0.25  # counters and samples are this coarse at best


@dataclass(frozen=True)
class Sharing:
    host: str
    mount: str
    evidence: str
    shared: Mask  # by step
    quiet: Mask  # well clear of any storage traffic
    unhindered_seconds: float | None  # what a step's collectives would take with the link to themselves


def find_sharing(breakdown: StepBreakdown, node: Node) -> Sharing | None:
    """Sharing needs two signs: a named mount was in use, and the interface of the collectives carried its bytes."""
    steps = breakdown.steps
    traffic = {point: _in_use(node, point, steps) for point, mount in node.mounts.items() if mount["remote"]}
    mount = max(traffic, key=lambda point: traffic[point].sum(), default=None)
    if mount is None or not traffic[mount].any():
        return None
    active = traffic[mount]
    quiet = ~_in_use(node, mount, steps.widened(_EDGE_SECONDS), threshold=0.1)
    link = _collective_link(breakdown, node, quiet)
    if link is None:
        return None
    received = link.within("rx_bytes", steps)
    sent = link.within("tx_bytes", steps)
    own = float(np.minimum(received, sent).mean())  # collectives send as much as they receive
    extra = np.abs(received - sent)
    if quiet.sum() >= _FEWEST_QUIET_STEPS:
        extra = np.maximum(extra, received + sent - (received + sent)[quiet].mean())
    rate = ratio(extra[active].sum(), steps.seconds[active].sum())
    if rate < _NOTICEABLE_BYTES_PER_SECOND or extra[active].mean() < own / 4:
        return None
    capacity = link.about.get("bytes_per_second")
    load = ratio(np.maximum(received, sent)[active].sum(), steps.seconds[active].sum())
    evidence = f"on {node.host}, {link.name} carried the collectives and also {format_rate(rate)} for {mount}"
    if capacity:
        evidence += f"; its speed is {format_rate(capacity)}"
    unhindered = own / capacity if capacity and load >= 0.6 * capacity else None
    return Sharing(node.host, mount, evidence, active, quiet, unhindered)


def slowdown(collective: Floats, shared: Mask, quiet: Mask, unhindered: float | None) -> tuple[Floats, str] | None:
    """``collective`` is the wait of the rank that came last, which is the transfer itself."""
    if quiet.sum() >= _FEWEST_QUIET_STEPS:
        baseline = float(collective[quiet].mean())
        source = "without it"
    elif unhindered is not None:
        baseline = unhindered
        source = "if their bytes had the link to themselves"
    else:
        return None
    slowed = float(collective[shared].mean())
    if slowed < 1.2 * baseline:
        return None
    excess = np.maximum(collective - baseline, 0) * shared
    excess *= ratio((slowed - baseline) * shared.sum(), excess.sum())  # so that mere scatter adds nothing
    return (
        excess,
        f"collectives took {format_duration(slowed)} a step with storage traffic, and "
        f"{format_duration(baseline)} {source}",
    )


def _in_use(node: Node, point: str, steps: Intervals, threshold: float = 0.3) -> Mask:
    blocked = node.blocked_on(point).within(steps)
    counted = [(user, ("rchar", "wchar")) for user in node.users_of(point)]
    counted += [(nfs, ("sent_bytes", "received_bytes")) for nfs in node.counters.entities("nfs") if nfs.name == point]
    moved = summed((entity.within(column, steps) for entity, columns in counted for column in columns), len(steps))
    return (share(blocked, steps.seconds) > threshold) | (share(moved, steps.seconds) > _NOTICEABLE_BYTES_PER_SECOND)


def _collective_link(breakdown: StepBreakdown, node: Node, quiet: Mask) -> Entity | None:
    timeline = breakdown.timeline
    group = (timeline.part.owned("rank", timeline.owner) or [{}])[-1]
    steps = breakdown.steps.where(quiet) if quiet.sum() >= _FEWEST_QUIET_STEPS else breakdown.steps
    links = [link for link in node.links if link.name != "lo"]
    on_gloo = group.get("backend") == "gloo"
    if on_gloo and group.get("gloo_interfaces"):
        links = [link for link in links if link.name in group["gloo_interfaces"].split(",")]
    directions = {link: sorted(link.total(f"{direction}_bytes", steps) for direction in ("rx", "tx")) for link in links}
    link = max(directions, key=lambda link: directions[link][0], default=None)
    if link is None or on_gloo:
        return link
    # NCCL over RDMA bypasses these counters, and then only acknowledgements flow the other way.
    quieter, busier = directions[link]
    if quieter < max(0.1 * busier, _NOTICEABLE_BYTES_PER_SECOND * steps.seconds.sum()):
        return None
    return link
