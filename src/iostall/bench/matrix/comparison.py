"""Two matrix runs side by side. Field names are the keys of `compare --json` on them, and so are public."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass

from iostall.bench.matrix.evaluation import Evaluation
from iostall.bench.matrix.measures import Measures, Resampled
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
    """The training's speed decides wherever there is training, because pacing slows the writes on purpose."""
    evaluations = [Evaluation(before[1], seed=0), Evaluation(after[1], seed=1000)]
    results = [evaluation.result() for evaluation in evaluations]
    phases = {}
    for name in PHASES:
        then, now = (dict(_metrics(evaluation.measures(evaluation.stage, name))) for evaluation in evaluations)
        metrics = {key: ratio_of(then[key], now[key]) for key in then if key in now}
        if metrics:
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


def _metrics(measures: Measures) -> Iterator[tuple[str, Resampled]]:
    if measures.step_count:
        yield "steps_per_second", 1 / measures.step_p50
        yield "step_p95_seconds", measures.step_p95
    for kind in measures.loads:
        noun = kind.removesuffix("s")
        if kind == "metadata":
            figures = {f"{noun}_iops": measures.iops(kind)}
        else:
            figures = {f"{noun}_bytes_per_second": measures.throughput(kind)}
        figures[f"{noun}_p99_seconds"] = measures.p99(kind)
        for name, resampled in figures.items():
            if resampled is not None:
                yield name, resampled
