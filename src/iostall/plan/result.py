"""A plan. Field names are the keys of `iostall plan --json`."""

import math
from dataclasses import dataclass

from iostall.plan.arithmetic import Step, work_through
from iostall.plan.case import Case
from iostall.plan.findings import Finding, find
from iostall.plan.fluid import simulated_seconds
from iostall.plan.losses import Split
from iostall.plan.options import Option, rank_options
from iostall.plan.quantities import rate
from iostall.plan.risks import Failure, Hashing, failures_of, hashing_of
from iostall.plan.schedule import ASSUMED_NODE_BYTES_PER_SECOND, Schedule
from iostall.plan.tiers import Tier, interval_factor


@dataclass(frozen=True, kw_only=True)
class JobSummary:
    name: str
    nodes: int
    checkpoint_bytes: float
    interval_seconds: float
    mean_pause_seconds: float
    longest_pause_seconds: float
    lost_gpu_hours_per_day: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    feasible: bool
    checkpoint_bytes: float
    mean_demand_bytes_per_second: float
    burst_demand_bytes_per_second: float | None
    oversubscription: float | None
    narrowest_link: str
    best_bytes_per_second: float
    drain_seconds: float
    target_bytes_per_second: float | None
    shortest_interval_seconds: float | None
    lost_gpu_hours_per_day: float
    capacity_gpu_hours_per_day: float
    congestion_gpu_hours_per_day: float | None
    redone_gpu_hours_per_day: float | None
    observed: Split | None
    links: list[Tier]
    jobs: list[JobSummary]
    simulated_seconds: float
    arithmetic: list[Step]
    findings: list[Finding]
    options: list[Option]
    schedule: Schedule | None
    failures: list[Failure]
    hashing: list[Hashing]
    assumptions: list[str]


def make_plan(case: Case) -> Plan:
    model = case.model
    today = case.today
    healthy = case.on_paper(case.model)
    factor = interval_factor(case.tiers) if len(model.jobs) == 1 else None
    return Plan(
        feasible=case.feasible,
        checkpoint_bytes=model.size_bytes,
        mean_demand_bytes_per_second=case.mean_bytes_per_second,
        burst_demand_bytes_per_second=case.burst_bytes_per_second,
        oversubscription=case.oversubscription,
        narrowest_link=case.narrowest.name,
        best_bytes_per_second=case.best_bytes_per_second,
        drain_seconds=case.drain_seconds,
        target_bytes_per_second=case.target_bytes_per_second,
        shortest_interval_seconds=None if factor is None else factor * model.jobs[0].interval_seconds,
        lost_gpu_hours_per_day=today.stalled_gpu_hours,
        capacity_gpu_hours_per_day=healthy.stalled_gpu_hours,
        congestion_gpu_hours_per_day=today.stalled_gpu_hours - healthy.stalled_gpu_hours if case.split else None,
        redone_gpu_hours_per_day=today.redone_gpu_hours if math.isfinite(model.node_mtbf_seconds) else None,
        observed=case.split,
        links=case.tiers,
        jobs=[
            JobSummary(
                name=cycle.job.name,
                nodes=cycle.job.nodes,
                checkpoint_bytes=cycle.job.size_bytes,
                interval_seconds=cycle.job.interval_seconds,
                mean_pause_seconds=cycle.pause_seconds,
                longest_pause_seconds=cycle.longest_pause_seconds,
                lost_gpu_hours_per_day=today.gpu_hours(cycle.job) * cycle.lost_fraction,
            )
            for cycle in today.cycles
        ],
        simulated_seconds=simulated_seconds(model),
        arithmetic=work_through(case),
        findings=find(case),
        options=rank_options(case),
        schedule=case.schedule,
        failures=failures_of(model, case.tiers, case.description.network.dual_homed),
        hashing=hashing_of(model, case.tiers),
        assumptions=_assumptions(case),
    )


def _assumptions(case: Case) -> list[str]:
    cluster = case.description.cluster
    network = case.description.network
    model = case.model
    unknown = [
        name
        for name, given in (("NICs", network.nics), ("leaves", network.leaves), ("uplinks", model.uplinks))
        if not given
    ]
    lines = ["A job pauses until its checkpoint is on the storage. Links carry their full rate, without headers."]
    if unknown:
        lines.append(f"Not described, so taken to be no limit: {', '.join(unknown)}.")
    if not cluster.gpus_per_node:
        lines.append(f"A node has {model.gpus_per_node} GPUs (cluster.gpus_per_node).")
    if case.schedule and case.schedule.node_bytes_per_second < model.node_bytes_per_second:
        node_rate = rate(ASSUMED_NODE_BYTES_PER_SECOND)
        lines.append(f"For a schedule or a policy, a node writes {node_rate} (network.node_write_rate).")
    if len(model.jobs) > 1 and not any(job.start_seconds for job in model.jobs):
        lines.append("All jobs begin their first checkpoint together, which is the worst case (job.start).")
    if not cluster.node_mtbf_seconds:
        lines.append("No node fails. With cluster.node_mtbf, another interval is weighed too.")
    return lines
