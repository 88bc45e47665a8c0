"""The sums behind a plan, written so that a reader can check each on a calculator."""

import math
from dataclasses import dataclass

from iostall.plan.case import Case
from iostall.plan.fluid import simulated_seconds
from iostall.plan.losses import Outcome
from iostall.plan.quantities import rate, span
from iostall.plan.tiers import CLIENTS, LEAVES, NICS, STORAGE, TITLES, UPLINKS, Tier
from iostall.units import figure, format_share, format_size, plural


@dataclass(frozen=True)
class Step:
    name: str
    working: str


def work_through(case: Case) -> list[Step]:
    return [*_demand(case), *(_tier(case, tier) for tier in case.tiers), *_drain(case), *_observed(case), *_loss(case)]


def _demand(case: Case) -> list[Step]:
    model = case.model
    job = case.model.jobs[0]
    size = format_size(case.model.size_bytes)
    if len(model.jobs) > 1:
        steps = [Step("Checkpoints", f"{size} in all, from {len(model.jobs)} jobs on {model.busy_nodes:,} nodes")]
        writes = "the sum of each job's size / interval"
    else:
        origin = f"{job.size_working} = " if job.size_working else ""
        each = "" if case.description.checkpoint.bytes_per_node else f", {format_size(job.bytes_per_node)} per node"
        whole = "cluster" if job.nodes == model.nodes else "job"
        steps = [Step("Checkpoint", f"{origin}{size} for the whole {whole}{each}")]
        writes = f"{size} / {span(job.interval_seconds)}"
    reads = f" + {rate(model.read_bytes_per_second)} of reads" if model.read_bytes_per_second else ""
    steps.append(Step("Mean demand", f"{writes}{reads} = {rate(case.mean_bytes_per_second)} for the whole cluster"))
    if case.burst_bytes_per_second and case.oversubscription:
        burst = f"{plural(model.busy_nodes, 'node')} x {model.nics} = {rate(case.burst_bytes_per_second)}"
        against = f"{rate(case.bottleneck.bytes_per_second)} of {TITLES[case.bottleneck.name]}"
        steps.append(Step("Burst", f"{burst}, against {against}: {figure(case.oversubscription)} to 1"))
    return steps


def _tier(case: Case, tier: Tier) -> Step:
    model = case.model
    total = rate(tier.bytes_per_second)
    free = f" x {format_share(1 - model.other_traffic)} free" if model.other_traffic else ""
    leaves = f"{len(model.placement)} {'pairs' if case.description.network.dual_homed else 'leaves'}"
    if tier.name == STORAGE:
        name = "Storage"
        working = f"{total} ({'measured' if case.description.storage.measured else 'unmeasured'})"
        if model.storage_read_bytes_per_second:
            working += f", and {rate(model.storage_read_bytes_per_second)} for reads"
    else:
        name, working = {
            NICS: ("NICs", f"{model.busy_nodes:,} x {model.nics}{free} = {total}"),
            CLIENTS: (
                "Node writes",
                f"{model.busy_nodes:,} x {rate(tier.bytes_per_second / model.busy_nodes)} = {total}",
            ),
            LEAVES: ("Leaf uplinks", f"{leaves} x {model.leaf_uplinks}{free} = {total}"),
            UPLINKS: ("Uplinks", f"{model.uplinks}{free} = {total}"),
        }[tier.name]
    mark = "; the narrowest" if tier is case.narrowest else ""
    return Step(name, f"{working}, {format_share(tier.utilisation)} full on average{mark}")


def _drain(case: Case) -> list[Step]:
    model = case.model
    tier = case.narrowest
    size = format_size(case.model.size_bytes)
    notes = ", if all jobs save at once" if len(model.jobs) > 1 else ""
    if not math.isclose(case.best_bytes_per_second, tier.bytes_per_second):
        notes += f"; the busiest {'leaf' if tier.name == LEAVES else 'node'} sets the pace"
    steps = [Step("Best drain", f"{size} / {rate(case.best_bytes_per_second)} = {span(case.drain_seconds)}{notes}")]
    target = case.description.checkpoint.target_seconds
    if target and case.target_bytes_per_second:
        steps.append(Step("Target", f"{size} / {span(target)} = {rate(case.target_bytes_per_second)} needed"))
    return steps


def _observed(case: Case) -> list[Step]:
    split = case.split
    observed_rate = case.description.observed.bytes_per_second
    steps = []
    if not split:
        return []
    if observed_rate and split.one_pass_seconds:
        size = format_size(case.model.size_bytes)
        working = f"{size} / {rate(observed_rate)} = {span(split.one_pass_seconds)} for one pass"
        if split.passes and split.passes >= 1:
            working += f"; {span(split.checkpoint_seconds)} is {split.passes:.1f} passes"
        steps.append(Step("Observed", working))
    if split.congestion_seconds:
        capacity = f"{span(split.capacity_seconds)} of capacity ({format_share(1 - split.congestion_fraction)})"
        congestion = f"{span(split.congestion_seconds)} of congestion ({format_share(split.congestion_fraction)})"
        steps.append(Step("Split", f"{span(split.checkpoint_seconds)} = {capacity} + {congestion}"))
    return steps


def _loss(case: Case) -> list[Step]:
    model = case.model
    today = case.today
    healthy = case.on_paper(model)
    steps = [Step("Lost at best" if len(model.jobs) == 1 else "Lost", _stalled(healthy))]
    if case.congestion_seconds:
        congestion = figure(today.stalled_gpu_hours - healthy.stalled_gpu_hours)
        steps.append(Step("Lost as seen", f"{_stalled(today)}, {congestion} of them to congestion"))
    if math.isfinite(model.node_mtbf_seconds):
        nodes = max(job.nodes for job in model.jobs)
        mtbf = f"{span(model.node_mtbf_seconds)} / {plural(nodes, 'node')} = {span(model.node_mtbf_seconds / nodes)}"
        whose = " in the largest job" if len(model.jobs) > 1 else ""
        redone = f"{figure(today.redone_gpu_hours)} GPU-hours a day are redone"
        steps.append(Step("Failures", f"{mtbf} apart{whose}; each undoes half an interval, so {redone}"))
    return steps


def _stalled(outcome: Outcome) -> str:
    model = outcome.model
    cycle = outcome.cycles[0]
    gpus = model.busy_nodes * model.gpus_per_node
    result = f"{figure(outcome.stalled_gpu_hours)} GPU-hours a day"
    if len(model.jobs) > 1:
        share = format_share(outcome.stalled_fraction)
        return f"{share} of the time x {gpus:,} GPUs x 24 h = {result}, by simulating {span(simulated_seconds(model))}"
    share = f"{span(cycle.pause_seconds)} / {span(cycle.job.interval_seconds)}"
    if cycle.pause_seconds >= cycle.job.interval_seconds:
        share = "all of the time"
    elif cycle.read_speed < 1:
        share = f"({share}, and {format_share(1 - cycle.read_speed)} of the rest waiting for reads)"
    return f"{share} x {gpus:,} GPUs x 24 h = {result}"
