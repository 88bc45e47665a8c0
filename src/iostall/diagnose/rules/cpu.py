"""Whether the loader needs too much CPU time, or the job is not given the CPU."""

from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Floats, ratio
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.node import Node, busiest
from iostall.units import figure, format_duration, format_share, plural

# The share of its runnable time that a thread must spend queued to count as starved. Some queueing is the
# ordinary price of a job that fills its own cores, so without an outside cause the threshold is higher.
_STARVED_LOADER = 0.3
_STARVED_LOOP = 0.15
_SELF_STARVED_LOADER = 0.7
_SELF_STARVED_LOOP = 0.5
_SATURATED_FRACTION = 0.7  # of the workers' time


def cpu_losses(breakdown: StepBreakdown, node: Node) -> Iterator[RankLoss]:
    timeline = breakdown.timeline
    fetches = breakdown.timeline.fetches
    inside = timeline.per_step(fetches).inside
    cpu = fetches.cpu[inside].sum()
    queued = fetches.run_queue[inside].sum()
    count = inside.sum()
    if not count:  # a loader without fetches works in the loop's own thread
        cpu = breakdown.lost(WaitKind.LOADER_CPU).sum()
        queued = breakdown.lost(WaitKind.LOADER_RUN_QUEUE).sum()
    loader = breakdown.lost(WaitKind.LOADER_CPU, WaitKind.LOADER_RUN_QUEUE)
    loop = breakdown.lost(WaitKind.COMPUTE_RUN_QUEUE)
    loader_queued = ratio(queued, queued + cpu)
    loop_queued = ratio(loop.sum(), loop.sum() + breakdown.compute_cpu.sum())
    workers = timeline.main_loader.get("num_workers")
    cores, outside, remedy = _outside_cause(breakdown, node)

    starved = np.zeros(len(loader))
    evidence = []
    if loader_queued > (_STARVED_LOADER if outside else _SELF_STARVED_LOADER):
        # Had they never queued, workers could have spent this long fetching without holding the loop up.
        slack = (workers or 0) * (breakdown.seconds.sum() - breakdown.wait.sum())
        starved = loader * min(1.0, ratio(queued, max(queued + cpu - slack, queued)))
        evidence.append(f"fetches spent {format_share(loader_queued)} of their runnable time queued for a CPU")
    loader = loader - starved
    is_saturated = bool(workers) and cpu + queued > _SATURATED_FRACTION * (workers or 0) * breakdown.seconds.sum()
    if is_saturated and not outside and not evidence:  # it is the decoding that pushes the loop off its cores
        if loop_queued > _STARVED_LOOP:
            loader = loader + _with_spinning(breakdown, loop)
    elif loop_queued > (_STARVED_LOOP if outside else _SELF_STARVED_LOOP):
        starved = starved + _with_spinning(breakdown, loop)
        evidence.append(f"the training loop spent {format_share(loop_queued)} of its runnable time queued for a CPU")
    if evidence:
        yield RankLoss(
            Cause.CPU_STARVED,
            starved,
            [*evidence, outside or f"the job's own threads fill its {plural(cores or 0, 'core')}"],
            remedy,
        )
    if loader.any():
        yield RankLoss(Cause.LOADER_CPU, loader, *_decoding(breakdown, node, cores, ratio(cpu, count), workers))


def _with_spinning(breakdown: StepBreakdown, queued: Floats) -> Floats:
    """The loop's threads take turns in the queue, and it spins or sleeps at a barrier during theirs.

    That is not measured, so it is taken from how much longer than its quickest steps a step computed.
    """
    compute = breakdown.seconds - breakdown.collective - breakdown.lost(*WaitKind) + queued
    return np.maximum(queued, np.minimum(2 * queued, compute - np.quantile(compute, 0.1)))


def _outside_cause(breakdown: StepBreakdown, node: Node) -> tuple[float | None, str | None, str]:
    """The cores that the rank may use, what keeps it from more CPU time, and the remedy for starving."""
    timeline = breakdown.timeline
    whole = breakdown.timeline.whole
    limits = timeline.part.owned("cpus", timeline.owner)
    allowed = min((limit["allowed"] for limit in limits), default=node.cpus)
    quota = min((limit["quota"] for limit in limits if limit.get("quota")), default=None)
    busy = node.busy_cores(whole)
    others = busy - node.job_cores(whole)
    if quota and quota < (allowed or np.inf):
        return (
            quota,
            f"a control group limits the job to {figure(quota)} CPUs",
            (
                "Raise the container's or job's CPU limit, which takes CPU from its neighbours, or run fewer "
                "workers and threads."
            ),
        )
    if allowed and node.cpus and allowed < node.cpus and node.cpus - busy > 0.4:
        return (
            allowed,
            f"the job may run on {allowed} of the host's {node.cpus} CPUs, and {figure(node.cpus - busy)} were idle",
            "Give the job more cores (--cpus-per-task, --cpu-bind, taskset). They count against the allocation.",
        )
    if node.cpus and busy > 0.8 * node.cpus and others > 0.25 * node.cpus:
        who = busiest(node.other_processes, ("cpu_ticks",), whole)
        return (
            allowed,
            f"other processes used {figure(others)} of the host's {node.cpus} CPUs{who}",
            "Stop, move or renice the other processes, which slows them instead, or ask for exclusive cores.",
        )
    return (
        allowed,
        None,
        (
            "Run fewer threads than there are cores: lower num_workers, and set OMP_NUM_THREADS or "
            "torch.set_num_threads. If the work itself needs more, only more cores help."
        ),
    )


def _decoding(
    breakdown: StepBreakdown, node: Node, cores: float | None, fetch_cpu: float, workers: int | None
) -> tuple[list[str], str]:
    cheaper = (
        "make a batch cheaper: decode and resize ahead of time (costs disk space) or augment on the GPU (costs "
        "GPU time)"
    )
    if not fetch_cpu:
        evidence = ["the wait for batches was CPU time, in the loop's thread or in those it waited for"]
        return evidence, f"Load in the background, or {cheaper}."
    pace = ratio(breakdown.seconds.sum() - breakdown.wait.sum(), breakdown.batches.sum())
    evidence = [
        f"a batch takes {format_duration(fetch_cpu)} of CPU time, and the loop is ready for one every "
        f"{format_duration(pace)}"
    ]
    needed = int(np.ceil(1.2 * ratio(fetch_cpu, pace)))
    spare = min(cores or 0, (node.cpus or 0) - node.busy_cores(breakdown.timeline.whole))
    evidence.append(f"the loader has {plural(workers or 0, 'worker')}")
    if node.cpus:
        evidence[-1] += f"; {figure(max(spare, 0))} CPUs were idle"
    if breakdown.lost(WaitKind.LOADER_CPU, WaitKind.LOADER_RUN_QUEUE).sum() < breakdown.wait.sum() / 2:
        return evidence, f"Most of the wait has another cause: fix that first. Then {cheaper}."
    if workers and needed <= workers:
        evidence.append("the workers keep up on average: the time goes into handing batches over, or a few slow ones")
        return evidence, (
            "Return a few compact tensors (uint8, not lists of objects), use larger batches, or raise "
            "prefetch_factor (costs memory)."
        )
    more_cores = f"about {needed} cores for each rank's loader"
    if node.cpus and spare < 0.5:
        return evidence, f"The cores are full, so more workers will not help. Ask for {more_cores}, or {cheaper}."
    possible = max(1, min(needed, (workers or 0) + round(spare)) if node.cpus else needed)
    short = f" Keeping up takes {more_cores}." if possible < needed else ""
    return (
        evidence,
        f"Raise num_workers from {workers or 0} to {possible}; each needs a core and memory.{short} Or {cheaper}.",
    )
