"""Two matrix runs side by side. Field names are the keys of `compare --json` on them, and so are public."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass

from iostall.bench.matrix.evaluation import Evaluation
from iostall.bench.matrix.measures import Drawn, Measures
from iostall.bench.matrix.phases import PHASES
from iostall.bench.recorded import Recorded
from iostall.diagnose.comparison import Change, outcome_of, ratio_of
from iostall.errors import NotMeasurableError
from iostall.pacing.policy import Policy


@dataclass(frozen=True)
class Side:
    recording: str
    ranks: int
    verdict: str


@dataclass(frozen=True)
class PhaseChange:
    before: str  # the verdicts
    after: str
    outcome: str
    judged_by: str
    metrics: dict[str, Change]


@dataclass(frozen=True)
class MatrixComparison:
    outcome: str  # faster, slower, mixed or indistinguishable
    judged_by: str
    before: Side
    after: Side
    phases: dict[str, PhaseChange]
    differences: list[str]  # in the topology and the workload


def compare_matrices(before: tuple[str, Recorded], after: tuple[str, Recorded]) -> MatrixComparison:
    """By the training's speed where there is any: pacing slows the writes on purpose."""
    evaluations = [Evaluation(recorded, seed=1000 * index) for index, (_, recorded) in enumerate((before, after))]
    results, phases = [evaluation.result() for evaluation in evaluations], {}
    for name in PHASES:
        then, now = (dict(_metrics(evaluation.measures(evaluation.stage, name))) for evaluation in evaluations)
        if metrics := {key: ratio_of(then[key], now[key]) for key in then if key in now}:
            speed = next(iter(metrics))
            phases[name] = PhaseChange(
                results[0].phases[name].verdict,
                results[1].phases[name].verdict,
                outcome_of(metrics[speed]),
                speed,
                metrics,
            )
    if not phases:
        raise NotMeasurableError(f"{before[0]} and {after[0]} have no measured phase in common")
    decisive = [phase for phase in phases.values() if phase.judged_by == "steps_per_second"] or list(phases.values())
    outcomes = {phase.outcome for phase in decisive} - {"indistinguishable"}
    sides = [
        Side(name, result.cluster.ranks, result.verdict)
        for (name, _), result in zip((before, after), results, strict=True)
    ]
    differences = Policy(fingerprint=evaluations[0].fingerprint()).stale_reasons(
        evaluations[1].fingerprint(), datetime.date.min
    )
    outcome = "mixed" if len(outcomes) > 1 else next(iter(outcomes), "indistinguishable")
    return MatrixComparison(outcome, decisive[0].judged_by, sides[0], sides[1], phases, differences)


def _metrics(measures: Measures) -> Iterator[tuple[str, Drawn]]:
    if measures.step_count:
        yield from (("steps_per_second", 1 / measures.step_p50), ("step_p95_seconds", measures.step_p95))
    for kind in measures.loads:
        noun = kind.removesuffix("s")
        speed = (
            (f"{noun}_iops", measures.iops(kind))
            if kind == "metadata"
            else (f"{noun}_bytes_per_second", measures.throughput(kind))
        )
        yield from (
            (name, drawn) for name, drawn in (speed, (f"{noun}_p99_seconds", measures.p99(kind))) if drawn is not None
        )
