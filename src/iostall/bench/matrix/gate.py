"""Judges one phase against its baselines, and one group of the ramp against a single node."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from iostall.analysis.arrays import share
from iostall.bench.config import Config
from iostall.bench.matrix.checks import check, interval
from iostall.bench.matrix.floors import AT_CEILING_FRACTION, floor_checks, is_paced, paced_floor_checks
from iostall.bench.matrix.measures import Measures, Resampled
from iostall.bench.matrix.phases import ALONE, PHASES
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, Check, Phase, RampGroup, worst
from iostall.bench.requests import MAX_CACHED_FRACTION
from iostall.units import format_share, plural

_STEPS_TO_PASS = 40  # fewer steps say little about a p95
_STEPS_TO_FAIL = 5


def degradation(loaded: Resampled, baseline: Resampled) -> Resampled:
    """1 - Cx/C0, of two speeds."""
    return 1 - share(loaded, baseline)


def increase(loaded: Resampled, baseline: Resampled) -> Resampled:
    """Lx/L0 - 1, of two latencies."""
    return share(loaded, baseline) - 1


def judge_phase(
    name: str, measures_of: Callable[[str], Measures], unpaced: Measures, config: Config, own_command: bool
) -> Phase:
    """``unpaced`` is phase C without a policy, if the run has that."""
    traffic = PHASES[name]
    own = measures_of(name)
    if not own.trials:
        return Phase(str(traffic), INCONCLUSIVE, "not measured")
    ratios = _ratios(name, measures_of) if traffic.is_mixed else {}
    checks = [
        *_training_checks(name, own, measures_of("A"), ratios, config, own_command),
        *_storage_checks(own, config),
        *floor_checks(own, config),
    ]
    if name == "C" and is_paced(own):
        checks += paced_floor_checks(unpaced, config)
    for key in ("storage_degradation", "storage_p99_increase"):
        limit = getattr(config.gate, key)
        if traffic.is_mixed and limit is not None:
            checks.append(check(key, ratios.get(key), limit, "fraction"))
    reason = _invalid_reason(name, own, config)
    values = {key: float(resampled[0]) for key, resampled in ratios.items()}
    return Phase(
        traffic=str(traffic),
        verdict=INCONCLUSIVE if reason else worst([result.verdict for result in checks]),
        reason=reason,
        training_degradation=values.get("training_degradation"),
        step_p95_increase=values.get("step_p95_increase"),
        storage_degradation=values.get("storage_degradation"),
        storage_p99_increase=values.get("storage_p99_increase"),
        intervals={key: interval(resampled) for key, resampled in ratios.items()},
        checks=checks,
        training=own.training,
        checkpoint=own.checkpoint,
        hosts=own.hosts,
        periods_unix_seconds=own.periods,
        **own.loads,
    )


def judge_group(group: Measures, alone: Measures, config: Config) -> RampGroup:
    """One group of the ramp, against the first node alone."""
    nodes = group.trials[0].record["nodes"]
    total = group.throughput("writes")
    single = alone.throughput("writes")
    assert total is not None and single is not None and group.checkpoint  # noqa: PT018
    checks = list(_storage_checks(group, config))
    # Where iostall itself holds the rate down, a smaller share says nothing about the path.
    write_ceiling = config.safety.max_write_bytes_per_second or np.inf
    is_held = group.checkpoint.max_writers or total[0] > AT_CEILING_FRACTION * write_ceiling
    if nodes > 1 and not is_held:
        node_share = share(total / nodes, single)
        checks.insert(
            0, check("node_throughput_share", node_share, config.ramp.min_node_share, "fraction", is_floor=True)
        )
    verdict = worst([result.verdict for result in checks])
    return RampGroup(
        nodes,
        verdict,
        checks,
        float(total[0]),
        group.node_rates(),
        group.checkpoint.p50_seconds,
        group.hosts[:nodes],
        group.periods,
    )


def _ratios(name: str, measures_of: Callable[[str], Measures]) -> dict[str, Resampled]:
    """A mixed phase's figures against its baselines. Of two kinds of storage traffic, the worse figure counts."""
    own = measures_of(name)
    baseline = measures_of("A")
    found: dict[str, list[Resampled]] = {"storage_degradation": [], "storage_p99_increase": []}
    if own.step_count and baseline.step_count:
        p50, p95 = own.against(baseline)
        quiet_p50, quiet_p95 = baseline.against_itself
        found["training_degradation"] = [degradation(1 / p50, 1 / quiet_p50)]
        found["step_p95_increase"] = [increase(p95, quiet_p95)]
    for kind, alone in ALONE.items():
        for key, figure, compare in (
            ("storage_degradation", Measures.median_speed, degradation),
            ("storage_p99_increase", Measures.p99, increase),
        ):
            loaded = figure(own, kind)
            before = figure(measures_of(alone), kind) if kind in own.loads else None
            if loaded is not None and before is not None and before[0]:
                found[key].append(compare(loaded, before))
    return {key: max(options, key=lambda resampled: float(resampled[0])) for key, options in found.items() if options}


def _training_checks(
    name: str, own: Measures, baseline: Measures, ratios: dict[str, Resampled], config: Config, own_command: bool
) -> Iterator[Check]:
    gate = config.gate
    traffic = PHASES[name]
    if traffic.is_mixed:
        steps = min(own.step_count, baseline.step_count)
        for key in ("training_degradation", "step_p95_increase"):
            result = check(key, ratios.get(key), getattr(gate, key), "fraction")
            if steps < (_STEPS_TO_FAIL if result.verdict == FAIL else _STEPS_TO_PASS):
                result = replace(
                    result,
                    verdict=INCONCLUSIVE,
                    note=f"only {plural(steps, 'step')}, and a pass needs {_STEPS_TO_PASS}",
                )
            yield result
        if gate.all_reduce_factor is not None:
            loaded = own.all_reduce_p95()
            before = baseline.all_reduce_p95()
            factor = None if loaded is None or before is None else share(loaded, before)
            yield check("all_reduce_factor", factor, gate.all_reduce_factor, "factor")
    if traffic.training and gate.gpu_idle is not None:
        yield check("gpu_idle", own.gpu_idle() if own.step_count else None, gate.gpu_idle, "fraction")
    if gate.waits_over_1s is not None and own_command and traffic.training:
        yield check("waits_over_1s", own.waits_over_1s(), gate.waits_over_1s, "fraction")
    elif gate.waits_over_1s is not None and traffic.reads:
        yield check("waits_over_1s", own.reads_over_1s(), gate.waits_over_1s, "fraction")


def _storage_checks(own: Measures, config: Config) -> Iterator[Check]:
    gate = config.gate
    if checkpoint := own.checkpoint:
        result = check(
            "recovery_objective", np.array([checkpoint.max_seconds]), config.recovery_objective_seconds, "seconds"
        )
        if not checkpoint.complete:
            verdict = FAIL if own.longest_write_seconds > result.limit else INCONCLUSIVE
            result = replace(result, verdict=verdict, note="projected from a checkpoint that was cut off to save time")
        yield result
    if gate.retries is not None:
        counts = [host.retransmits for host in own.hosts if host.retransmits is not None]
        yield check("retries", np.array([sum(counts)]) if counts else None, gate.retries, "count")
    for kind in own.loads:
        limit = gate.metadata_p99_seconds if kind == "metadata" else gate.storage_p99_seconds
        if limit is not None:
            yield check(f"{kind.removesuffix('s')}_p99", own.p99(kind), limit, "seconds")


def _invalid_reason(name: str, own: Measures, config: Config) -> str | None:
    """Why the phase's figures say nothing about the storage, if that is so."""
    traffic = PHASES[name]
    if any(member["topology"]["in_memory"] for trial in own.trials for _, member in trial.loads):
        return "served from memory (the page cache): the folder is not on storage"
    if "reads" in own.loads:
        cached = own.loads["reads"].cached_fraction or 0
        if cached > MAX_CACHED_FRACTION:
            return f"{format_share(cached)} of the reads were served from the page cache"
    if traffic.reads and config.dataset.cache == "warm":
        return "the page cache was warmed on purpose"
    completed = set(own.loads)
    if "updates" in completed:  # the dataset's load may consist of writes alone
        completed.add("reads")
    for kind in ALONE:
        if getattr(traffic, kind) and kind not in completed:
            return f"no {kind} were completed during it"
    if traffic.training and not own.step_count:
        return "no steps were completed during it"
    return None
