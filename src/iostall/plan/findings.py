"""Interprets the figures: whether capacity or a fault in the path makes checkpoints slow."""

from collections.abc import Iterator
from dataclasses import dataclass

from iostall.plan.case import SEVERAL_PASSES, Case
from iostall.plan.quantities import rate, span
from iostall.plan.tiers import FULL, STORAGE, TITLES, interval_factor
from iostall.units import figure, format_share, format_size

_TIGHT = 0.25  # of the GPUs' time, lost on a healthy path
_STEEP_BURST = 4  # to 1
_TOLERABLE_PAUSE = 0.05  # of the time, as for a healthy job


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    remedy: str | None


def find(case: Case) -> list[Finding]:
    """The first finding is the verdict."""
    rules = (_capacity, _tight, _size_per_node, _target, _observed, _collisions, _unmeasured_storage)
    return [finding for rule in rules for finding in rule(case)]


def _capacity(case: Case) -> Iterator[Finding]:
    tier = max(case.tiers, key=lambda tier: tier.utilisation)
    load = f"the mean demand fills {format_share(tier.utilisation)} of {TITLES[tier.name]}"
    if case.feasible:
        storage = case.description.storage
        doubt = ""
        if not storage.bytes_per_second:
            doubt = " in the links, but the storage's bandwidth is not given"
        elif not storage.measured:
            doubt = " if the storage's bandwidth holds"
        yield Finding("capacity.enough", f"Capacity is enough{doubt}: {load}.", None)
        return
    model = case.model
    job = case.model.jobs[0]
    if len(model.jobs) == 1 and case.drain_seconds > job.interval_seconds:
        load += f", and a checkpoint takes at least {span(case.drain_seconds)} of every {span(job.interval_seconds)}"
    yield Finding(
        "capacity.short",
        f"Infeasible: {load}. No staggering can fix this, since taking turns adds no bandwidth.",
        f"Just to keep up, it needs {_bandwidth_needed(case)}{_interval_needed(case)}.",
    )


def _bandwidth_needed(case: Case) -> str:
    needs: dict[str, list[str]] = {}
    for tier in case.tiers:
        if tier.utilisation > FULL:
            own_reads = tier.name == STORAGE and case.model.storage_read_bytes_per_second
            if not own_reads or tier.write_utilisation > FULL:
                share = tier.write_utilisation if own_reads else tier.utilisation
                needs.setdefault(rate(share * tier.bytes_per_second), []).append(TITLES[tier.name])
            if own_reads and tier.read_utilisation > FULL:
                needs.setdefault(rate(case.model.read_bytes_per_second), []).append("the storage's reads")
    return " and ".join(f"{needed} through {' and '.join(names)}" for needed, names in needs.items())


def _interval_needed(case: Case) -> str:
    factor = interval_factor(case.tiers)
    if not factor:
        return ". No interval would do, since the reads alone are too much"
    if len(case.model.jobs) > 1:
        return f", or all intervals {figure(factor)} times as long"
    shortest = factor * case.model.jobs[0].interval_seconds
    text = f", or an interval of {span(shortest)}"
    tolerable = case.drain_seconds / _TOLERABLE_PAUSE
    if tolerable > shortest:
        text += f". To pause for only {_TOLERABLE_PAUSE:.0%} of the time, the interval would be {span(tolerable)}"
    return text


def _tight(case: Case) -> Iterator[Finding]:
    """A path can keep up and still leave the GPUs waiting for much of the time."""
    if not case.feasible:
        return
    share = case.on_paper(case.model).stalled_fraction
    if share >= _TIGHT:
        evidence = f"Still, even a healthy path keeps the GPUs waiting for {format_share(share)} of the time."
        yield Finding("capacity.tight", evidence, None)


def _size_per_node(case: Case) -> Iterator[Finding]:
    """A size for the cluster and one for each node are easily confused, and lead to opposite advice."""
    job = case.model.jobs[0]
    per_node = case.description.checkpoint.bytes_per_node
    if per_node and not case.feasible and len(case.model.jobs) == 1 and job.nodes > 1:
        drain = case.drain_seconds / job.nodes
        yield Finding(
            "size.per_node",
            f"The {format_size(per_node)} is taken per node. Were it the whole job's, it would drain in {span(drain)}.",
            "Check with du on one whole checkpoint.",
        )


def _target(case: Case) -> Iterator[Finding]:
    target = case.description.checkpoint.target_seconds
    pause = max(cycle.pause_seconds for cycle in case.on_paper(case.model).cycles)
    if target and case.target_bytes_per_second and pause > target * FULL:
        yield Finding(
            "target.missed",
            f"The target of {span(target)} is missed even on a healthy path, where a checkpoint takes {span(pause)}.",
            f"It needs {rate(case.target_bytes_per_second)} end to end, or a save to the local disks first.",
        )


def _observed(case: Case) -> Iterator[Finding]:
    split = case.split
    observed = case.description.observed
    if not split:
        if case.feasible and (case.oversubscription or 0) >= _STEEP_BURST:
            yield Finding(
                "path.burst",
                f"The NICs can offer {figure(case.oversubscription or 0)} times what {TITLES[case.bottleneck.name]} "
                "can take, so the best drain depends on working congestion control.",
                "Check the path with `iostall audit`, and prove it with `iostall matrix`.",
            )
        return
    took = span(split.checkpoint_seconds)
    if split.checkpoint_seconds * SEVERAL_PASSES < max(case.drain_seconds, split.one_pass_seconds or 0):
        yield Finding(
            "observed.too_fast",
            f"The {took} that were observed are too short for {format_size(case.model.size_bytes)} at these rates.",
            "Check the size and the rates, and that the time includes the sync.",
        )
    if case.is_congested:
        yield Finding(
            "path.congested",
            f"The path is {'the' if case.feasible else 'a'} suspect: a checkpoint takes {took}, where capacity "
            f"explains {span(case.drain_seconds)}.",
            "Run `iostall audit` on the hosts and the switch configurations.",
        )
    one_pass = case.repeated_pass_seconds
    if split.passes and one_pass:
        retries = ""
        if observed.retries is not None:
            fit = "can" if split.passes <= (observed.retries + 1) * SEVERAL_PASSES else "cannot"
            retries = f" The retries that were seen ({observed.retries}) {fit} account for that."
        yield Finding(
            "path.repeats",
            f"At {rate(observed.bytes_per_second or 0)} one pass takes {span(one_pass)}, so {took} means "
            f"about {split.passes:.1f} passes, or other traffic.{retries}",
            "Compare the bytes that the storage received with the checkpoint's size.",
        )


def _collisions(case: Case) -> Iterator[Finding]:
    cycles = case.on_paper(case.model).cycles
    late = [cycle for cycle in cycles if cycle.longest_pause_seconds > cycle.job.interval_seconds * FULL]
    if late and case.feasible:
        worst = max(late, key=lambda cycle: cycle.longest_pause_seconds / cycle.job.interval_seconds)
        yield Finding(
            "jobs.overrun",
            f"Where checkpoints collide, {len(late)} of the jobs overrun their interval: {worst.job.name} takes up to "
            f"{span(worst.longest_pause_seconds)} of its {span(worst.job.interval_seconds)}.",
            None,
        )


def _unmeasured_storage(case: Case) -> Iterator[Finding]:
    storage = case.description.storage
    if storage.bytes_per_second and not storage.measured:
        evidence = f"The storage's {rate(storage.bytes_per_second)} is unmeasured."
        if storage.uplinks and storage.uplinks.bytes_per_second < storage.bytes_per_second:
            evidence += f" Its uplinks cannot carry more than {rate(storage.uplinks.bytes_per_second)} of it."
        yield Finding("storage.unmeasured", evidence, "Measure it with `iostall matrix DIR --phases C`.")
