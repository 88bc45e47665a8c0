"""Who writes when, so that the burst never exceeds what the path can take."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from iostall.plan.model import Model
from iostall.plan.tiers import CLIENTS, FULL, NICS, keeps_up, narrowest, tiers_of
from iostall.units import format_ranges

TARGET_SHARE = 0.9  # of the narrowest shared link; the unused part keeps that link's queue short
ASSUMED_NODE_BYTES_PER_SECOND = 2e9  # a file system's client seldom fills a fast NIC


@dataclass(frozen=True)
class Turn:
    who: str  # a range of nodes, or a job
    start_seconds: float


@dataclass(frozen=True)
class Schedule:
    target_bytes_per_second: float
    node_bytes_per_second: float  # what one node alone is taken to write
    max_writers: int
    bytes_per_second: float  # of all writers together, as paced
    drain_seconds: float
    turns: list[Turn]


def make_schedule(model: Model) -> Schedule | None:
    """None if the path cannot keep up, since taking turns adds no bandwidth."""
    tiers = tiers_of(model)
    if not keeps_up(tiers):
        return None
    shared_seconds = max(
        tier.drain_seconds / max(tier.write_room, tier.write_utilisation)
        for tier in tiers
        if tier.name not in (NICS, CLIENTS)
    )
    target = TARGET_SHARE * model.size_bytes / shared_seconds
    node_rate = model.node_bytes_per_second
    if math.isinf(model.client_bytes_per_second):
        node_rate = min(node_rate, ASSUMED_NODE_BYTES_PER_SECOND)
    writers = min(model.busy_nodes, math.ceil(target / node_rate / FULL))
    schedule = _in_turns(model, target, node_rate, writers)
    if schedule.drain_seconds <= model.size_bytes / model.write_bytes_per_second:
        return schedule
    # There is no time to spare for headroom, or for a last turn that is half empty.
    best_seconds = narrowest(tiers).drain_seconds
    best = model.size_bytes / best_seconds
    return Schedule(best, node_rate, model.busy_nodes, best, best_seconds, _job_turns(model))


def _in_turns(model: Model, target: float, node_rate: float, writers: int) -> Schedule:
    is_one_job = len(model.jobs) == 1
    if is_one_job:
        waves = math.ceil(model.busy_nodes / writers)
        writers = math.ceil(model.busy_nodes / waves)  # the fewest that need no further wave
    # The agents take turns in the order of the nodes, so those that write together may all be on one leaf.
    on_one_leaf = min(writers, max(sum(leaf.values()) for leaf in model.placement))
    pace = min(node_rate, target / writers, model.usable(model.leaf_uplinks) / on_one_leaf)
    turn_seconds = max(job.bytes_per_node for job in model.jobs) / pace
    if is_one_job:
        groups = [range(first, min(first + writers, model.busy_nodes)) for first in range(0, model.busy_nodes, writers)]
        turns = [Turn(format_ranges(list(group)), wave * turn_seconds) for wave, group in enumerate(groups)]
        drain = len(turns) * turn_seconds
    else:
        turns = _job_turns(model)
        drain = max(turn_seconds, model.size_bytes / (writers * pace))
    return Schedule(target, node_rate, writers, writers * pace, drain, turns)


def _job_turns(model: Model) -> list[Turn]:
    return [Turn(job.name, job.start_seconds) for job in spread_jobs(model).jobs]


def spread_jobs(model: Model) -> Model:
    """Each job gets a part of the shortest interval, in proportion to its checkpoint."""
    shortest = min(job.interval_seconds for job in model.jobs)
    before = accumulate((job.size_bytes for job in model.jobs[:-1]), initial=0.0)
    starts = [shortest * size / model.size_bytes for size in before]
    jobs = [replace(job, start_seconds=start) for job, start in zip(model.jobs, starts, strict=True)]
    return replace(model, jobs=tuple(jobs))
