"""Sums up the training of one phase: its speed, its idle time and its collectives."""

from collections import defaultdict

import numpy as np

from iostall.analysis.arrays import ratio
from iostall.bench.config import Training
from iostall.bench.matrix.result import CollectiveFigures, TrainingFigures
from iostall.bench.matrix.trials import Steps, Trial


def training_figures(
    trials: list[Trial], training: Training, p50_seconds: float, p95_seconds: float
) -> TrainingFigures:
    """The figures of the trials that have steps, given their median and p95 step."""
    trials = [trial for trial in trials if trial.steps]
    all_steps = [trial.steps for trial in trials if trial.steps]
    own_seconds_by_rank: dict[int, list[float]] = defaultdict(list)
    for trial in trials:
        for rank, seconds in trial.own_seconds.items():
            own_seconds_by_rank[rank].append(seconds)
    ranks = len(own_seconds_by_rank)
    samples_per_step: float = (training.samples_per_step or 0) * ranks
    if not samples_per_step:
        samples_per_step = float(np.median([trial.items_per_step for trial in trials]))
    tokens_per_step = (training.tokens_per_step or 0) * ranks
    idle_seconds = sum(steps.idle.sum() for steps in all_steps)
    queued_seconds = sum(trial.queued_seconds for trial in trials)
    queued_fraction = ratio(queued_seconds, sum(trial.record["seconds"] for trial in trials))
    collective_names = dict.fromkeys(name for steps in all_steps for name in steps.calls)
    return TrainingFigures(
        steps=sum(len(steps.seconds) for steps in all_steps),
        steps_per_second=1 / p50_seconds,
        samples_per_second=samples_per_step / p50_seconds or None,
        tokens_per_second=tokens_per_step / p50_seconds or None,
        step_p50_seconds=p50_seconds,
        step_p95_seconds=p95_seconds,
        gpu_idle_fraction=ratio(idle_seconds, sum(steps.seconds.sum() for steps in all_steps)),
        slowest_rank=max(own_seconds_by_rank, key=lambda rank: float(np.median(own_seconds_by_rank[rank]))),
        run_queue_seconds_per_step=queued_fraction * p50_seconds,
        collectives=[_collective_figures(name, all_steps, ranks) for name in collective_names],
    )


def bus_factor(name: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines them (doc/PERFORMANCE.md)."""
    passes = 2 if name == "all_reduce" else 1
    return passes * (ranks - 1) / ranks


def _collective_figures(name: str, all_steps: list[Steps], ranks: int) -> CollectiveFigures:
    seconds = np.concatenate([steps.calls[name] for steps in all_steps if name in steps.calls])
    size = max(steps.call_bytes.get(name, 0) for steps in all_steps) or None  # the tracer does not see a job's sizes
    algorithm_rate = size / float(seconds.mean()) if size else None
    return CollectiveFigures(
        name=name,
        calls=len(seconds),
        size_bytes=size,
        p50_seconds=float(np.median(seconds)),
        p95_seconds=float(np.quantile(seconds, 0.95)),
        algorithm_bytes_per_second=algorithm_rate,
        bus_bytes_per_second=None if algorithm_rate is None else algorithm_rate * bus_factor(name, ranks),
    )
