"""Judges one phase against its baselines. A limit holds only if the whole interval is on its right side."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from iostall.analysis.arrays import share
from iostall.bench.config import Config
from iostall.bench.matrix.measures import Drawn, Measures
from iostall.bench.matrix.phases import ALONE, PHASES
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, PASS, Check, Phase, RampGroup, worst
from iostall.bench.requests import MOST_CACHED
from iostall.units import format_share, plural

_AT_CEILING = 0.85
_STEPS_TO_PASS, _STEPS_TO_FAIL = 40, 5  # fewer than 40 steps say little about a p95


def degradation(loaded: Drawn, baseline: Drawn) -> Drawn:
    """1 - Cx/C0, of two speeds."""
    return 1 - share(loaded, baseline)


def increase(loaded: Drawn, baseline: Drawn) -> Drawn:
    """Lx/L0 - 1, of two latencies."""
    return share(loaded, baseline) - 1


def interval(drawn: Drawn) -> tuple[float, float]:
    low, high = np.quantile(drawn[1:] if len(drawn) > 1 else drawn, [0.05, 0.95]).tolist()
    return min(low, float(drawn[0])), max(high, float(drawn[0]))


def check(name: str, drawn: Drawn | None, limit: float, unit: str, *, is_floor: bool = False) -> Check:
    if drawn is None:
        return Check(name, INCONCLUSIVE, None, None, None, limit, is_floor, unit, "it could not be measured")
    low, high = interval(drawn)
    kept, broken = (low >= limit, high < limit) if is_floor else (high <= limit, low > limit)
    return Check(
        name, PASS if kept else FAIL if broken else INCONCLUSIVE, float(drawn[0]), low, high, limit, is_floor, unit
    )


def judge_phase(
    name: str, measures_of: Callable[[str], Measures], unpaced: Measures, config: Config, own_command: bool
) -> Phase:
    """``unpaced`` is phase C without a policy, if the run has that."""
    traffic, own = PHASES[name], measures_of(name)
    if not own.trials:
        return Phase(str(traffic), INCONCLUSIVE, "not measured")
    ratios = _ratios(name, measures_of) if traffic.is_mixed else {}
    checks = [
        *_training_checks(name, own, measures_of("A"), ratios, config, own_command),
        *_storage_checks(own, config),
        *_floors(own, config),
    ]
    if name == "C" and _is_paced(own):
        checks += _paced_floors(unpaced, config)
    for key in ("storage_degradation", "storage_p99_increase"):
        if traffic.is_mixed and (limit := getattr(config.gate, key)) is not None:
            checks.append(check(key, ratios.get(key), limit, "fraction"))
    reason = _why_it_does_not_count(name, own, config)
    values = {key: float(drawn[0]) for key, drawn in ratios.items()}
    return Phase(
        traffic=str(traffic),
        verdict=INCONCLUSIVE if reason else worst([one.verdict for one in checks]),
        reason=reason,
        training_degradation=values.get("training_degradation"),
        step_p95_increase=values.get("step_p95_increase"),
        storage_degradation=values.get("storage_degradation"),
        storage_p99_increase=values.get("storage_p99_increase"),
        intervals={key: interval(drawn) for key, drawn in ratios.items()},
        checks=checks,
        training=own.training,
        checkpoint=own.checkpoint,
        hosts=own.hosts,
        periods_unix_seconds=own.periods,
        **own.loads,
    )


def judge_group(group: Measures, alone: Measures, config: Config) -> RampGroup:
    """One group of the ramp, against the first node alone."""
    nodes, total, single = group.trials[0].record["nodes"], group.throughput("writes"), alone.throughput("writes")
    assert total is not None and single is not None and group.checkpoint  # noqa: PT018
    checks = list(_storage_checks(group, config))
    # Where iostall itself holds the rate down, a smaller share says nothing about the path.
    held = group.checkpoint.max_writers or total[0] > _AT_CEILING * (config.safety.max_write_bytes_per_second or np.inf)
    if nodes > 1 and not held:
        checks.insert(
            0,
            check(
                "node_throughput_share",
                share(total / nodes, single),
                config.ramp.min_node_share,
                "fraction",
                is_floor=True,
            ),
        )
    verdict = worst([one.verdict for one in checks])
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


def _ratios(name: str, measures_of: Callable[[str], Measures]) -> dict[str, Drawn]:
    """With two kinds of storage traffic, those of the kind that suffers more."""
    own, baseline = measures_of(name), measures_of("A")
    found: dict[str, list[Drawn]] = {"storage_degradation": [], "storage_p99_increase": []}
    if own.step_count and baseline.step_count:
        (p50, p95), (quiet_p50, quiet_p95) = own.against(baseline), baseline.against_itself
        found["training_degradation"] = [degradation(1 / p50, 1 / quiet_p50)]
        found["step_p95_increase"] = [increase(p95, quiet_p95)]
    for kind, alone in ALONE.items():
        for key, figure, compare in (
            ("storage_degradation", Measures.median_speed, degradation),
            ("storage_p99_increase", Measures.p99, increase),
        ):
            loaded, before = figure(own, kind), figure(measures_of(alone), kind) if kind in own.loads else None
            if loaded is not None and before is not None and before[0]:
                found[key].append(compare(loaded, before))
    return {key: max(options, key=lambda drawn: float(drawn[0])) for key, options in found.items() if options}


def _training_checks(
    name: str, own: Measures, baseline: Measures, ratios: dict[str, Drawn], config: Config, own_command: bool
) -> Iterator[Check]:
    gate, traffic = config.gate, PHASES[name]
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
            loaded, before = own.all_reduce_p95(), baseline.all_reduce_p95()
            yield check(
                "all_reduce_factor",
                None if loaded is None or before is None else share(loaded, before),
                gate.all_reduce_factor,
                "factor",
            )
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
        if (limit := gate.metadata_p99_seconds if kind == "metadata" else gate.storage_p99_seconds) is not None:
            yield check(f"{kind.removesuffix('s')}_p99", own.p99(kind), limit, "seconds")


def _floors(own: Measures, config: Config) -> Iterator[Check]:
    gate = config.gate
    for kind, name, floor, figure, unit in (
        ("reads", "read_throughput", gate.read_bytes_per_second, own.throughput, "bytes_per_second"),
        ("reads", "read_iops", gate.read_iops, own.iops, "per_second"),
        ("writes", "write_throughput", gate.write_bytes_per_second, own.throughput, "bytes_per_second"),
        ("writes", "write_iops", gate.write_iops, own.iops, "per_second"),
        ("metadata", "metadata_iops", gate.metadata_iops, own.iops, "per_second"),
    ):
        if floor is not None and kind in own.loads and not (kind == "writes" and _is_paced(own)):
            result = check(name, figure(kind), floor, unit, is_floor=True)
            excuse = "the load generator was the limit; add clients, or measure with fio"
            if is_held := (result.value or 0) > _AT_CEILING * _ceiling(name, config, own.ranks):
                excuse = "the configuration holds the load below the floor"
            excused = result.verdict == FAIL and (is_held or own.loads[kind].engine_limited)
            yield replace(result, verdict=INCONCLUSIVE, note=excuse) if excused else result


def _is_paced(own: Measures) -> bool:
    return bool(own.checkpoint and own.checkpoint.paced_bytes_per_second)


def _paced_floors(unpaced: Measures, config: Config) -> list[Check]:
    """Paced writes say nothing about what the storage can take."""
    if unpaced.checkpoint and not _is_paced(unpaced):
        return list(_floors(unpaced, config))
    floors = (
        ("write_throughput", config.gate.write_bytes_per_second, "bytes_per_second"),
        ("write_iops", config.gate.write_iops, "per_second"),
    )
    note = "the policy paced the writes; test this floor without one"
    return [replace(check(name, None, floor, unit, is_floor=True), note=note) for name, floor, unit in floors if floor]


def _ceiling(floor: str, config: Config, ranks: int) -> float:
    """What the load was allowed to ask for."""
    safety = config.safety
    own = {
        "read_throughput": [safety.max_read_bytes_per_second, (config.dataset.rank_bytes_per_second or 0) * ranks],
        "write_throughput": [safety.max_write_bytes_per_second],
        "metadata_iops": [safety.max_iops, config.metadata.rank_operations_per_second * ranks],
    }
    return min(filter(None, own.get(floor, [safety.max_iops])), default=np.inf)


def _why_it_does_not_count(name: str, own: Measures, config: Config) -> str | None:
    traffic = PHASES[name]
    if any(member["topology"]["in_memory"] for trial in own.trials for _, member in trial.loads):
        return "served from memory (the page cache): the folder is not on storage"
    if "reads" in own.loads and (cached := own.loads["reads"].cached_fraction or 0) > MOST_CACHED:
        return f"{format_share(cached)} of the reads were served from the page cache"
    if traffic.reads and config.dataset.cache == "warm":
        return "the page cache was warmed on purpose"
    idle = [
        kind
        for kind in ALONE
        if getattr(traffic, kind) and kind not in own.loads and not (kind == "reads" and "updates" in own.loads)
    ]
    if idle or (traffic.training and not own.step_count):
        return f"no {idle[0] if idle else 'steps'} were completed during it"
    return None
