"""The figures of one phase over all its trials.

A figure that can be judged is *drawn*: an array of its value as measured, and then of its resamples.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iostall.analysis.arrays import Floats, ratio
from iostall.analysis.bootstrap import grouped_resamples
from iostall.bench import requests
from iostall.bench.config import Config
from iostall.bench.matrix.hosts import host_figures
from iostall.bench.matrix.result import CheckpointFigures, CollectiveFigures, HostFigures, LoadFigures, TrainingFigures
from iostall.bench.matrix.trials import Steps, Trial
from iostall.bench.requests import WINDOW_SECONDS, Requests
from iostall.recording.reader import Record
from iostall.recording.schema import Operation

Drawn = Floats
OPERATIONS = {
    "reads": Operation.READ,
    "updates": Operation.UPDATE,
    "writes": Operation.WRITE,
    "metadata": Operation.METADATA,
}
_ROUNDS = 300
_WINDOWS_PER_SECOND = round(1 / WINDOW_SECONDS)


def bus_factor(name: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines them (doc/PERFORMANCE.md)."""
    return (2 if name == "all_reduce" else 1) * (ranks - 1) / ranks


class Measures:
    def __init__(self, trials: list[Trial], config: Config, seed: int) -> None:
        self.trials, self._config, self._seed = trials, config, seed
        self._steps = [(trial.record["visit"], trial.steps) for trial in trials if trial.steps]
        self.step_count = sum(len(steps.seconds) for _, steps in self._steps)
        self.ranks = len({member["rank"] for trial in trials for _, member in trial.loads})

    @cached_property
    def step_p50(self) -> Drawn:
        return self._over_steps(lambda steps: steps.seconds, np.median)

    @cached_property
    def step_p95(self) -> Drawn:
        return self._over_steps(lambda steps: steps.seconds, _p95)

    def against(self, baseline: "Measures") -> tuple[Drawn, Drawn]:
        """The p50 and p95 step, with each step in units of its own visit's median baseline. So drift cancels."""
        visits: dict[int, list[Floats]] = defaultdict(list)
        for visit, steps in baseline._steps:
            visits[visit].append(steps.seconds)
        units: dict[int, float] = defaultdict(lambda: float(baseline.step_p50[0]))
        units.update({visit: float(np.median(np.concatenate(pieces))) for visit, pieces in visits.items()})
        groups = self._by_visit(lambda visit, steps: steps.seconds / units[visit])
        return self._draw(groups, np.median), self._draw(groups, _p95)

    @cached_property
    def against_itself(self) -> tuple[Drawn, Drawn]:
        return self.against(self)

    def gpu_idle(self) -> Drawn:
        return self._over_steps(
            lambda s: np.column_stack([s.idle, s.seconds]), lambda both: both[:, 0].sum() / both[:, 1].sum()
        )

    def waits_over_1s(self) -> Drawn | None:
        groups = [trial.long_waits for trial in self.trials if trial.long_waits is not None]
        return self._draw(groups, np.mean) if groups else None

    def reads_over_1s(self) -> Drawn | None:
        return self._over_requests(
            "reads", lambda one: one.latencies, lambda rows: requests.share_over(rows.sum(axis=0), 1)
        )

    def all_reduce_p95(self) -> Drawn | None:
        """In a job of the user's, the wait for the gradients."""
        for name in ("gradients", "all_reduce"):
            if any(name in steps.calls for _, steps in self._steps):
                return self._draw([steps.calls[name] for _, steps in self._steps if name in steps.calls], _p95)
        return None

    def throughput(self, kind: str) -> Drawn | None:
        if kind == "writes":
            return self._over_checkpoints(lambda one: one["bytes"])
        return self._over_requests(kind, lambda one: one.sizes / WINDOW_SECONDS, np.mean)

    def iops(self, kind: str) -> Drawn | None:
        if kind == "writes":
            request_bytes = ratio(
                sum(one.sizes.sum() for one in self._requests(kind)),
                sum(one.counts.sum() for one in self._requests(kind)),
            )
            return self._over_checkpoints(lambda one: ratio(one["bytes"], request_bytes))
        return self._over_requests(kind, lambda one: one.counts / WINDOW_SECONDS, np.mean)

    def median_speed(self, kind: str) -> Drawn | None:
        """Of the checkpoints, or of the seconds. Bursts further apart than that have no median, and get their mean."""
        if kind == "writes":
            return self._over_checkpoints(lambda one: one["bytes"], np.median)
        return self._over_requests(
            kind, lambda one: _by_second(one.counts), lambda rates: np.median(rates) or rates.mean()
        )

    def p99(self, kind: str) -> Drawn | None:
        return self._over_requests(
            kind, lambda one: one.latencies, lambda rows: requests.latency_seconds(rows.sum(axis=0), 0.99)
        )

    @cached_property
    def hosts(self) -> list[HostFigures]:
        return host_figures([host for trial in self.trials for host in trial.hosts])

    @cached_property
    def periods(self) -> list[tuple[float, float]]:
        return [
            (trial.record["start_unix_seconds"] + start, trial.record["start_unix_seconds"] + end)
            for trial in self.trials
            for start, end in [(float(trial.judged.start[0]), float(trial.judged.end[-1]))]
        ]

    @cached_property
    def training(self) -> TrainingFigures | None:
        if not self._steps:
            return None
        trials, step_seconds = [trial for trial in self.trials if trial.steps], float(self.step_p50[0])
        own: dict[int, list[float]] = defaultdict(list)
        for trial in trials:
            for rank, seconds in trial.own_seconds.items():
                own[rank].append(seconds)
        training, every = self._config.training, [steps for _, steps in self._steps]
        samples = (training.samples_per_step or 0) * len(own) or float(
            np.median([trial.items_per_step for trial in trials])
        )
        return TrainingFigures(
            steps=self.step_count,
            steps_per_second=1 / step_seconds,
            samples_per_second=samples / step_seconds or None,
            tokens_per_second=(training.tokens_per_step or 0) * len(own) / step_seconds or None,
            step_p50_seconds=step_seconds,
            step_p95_seconds=float(self.step_p95[0]),
            gpu_idle_fraction=ratio(
                sum(steps.idle.sum() for steps in every), sum(steps.seconds.sum() for steps in every)
            ),
            slowest_rank=max(own, key=lambda rank: float(np.median(own[rank]))),
            run_queue_seconds_per_step=ratio(
                sum(t.queued_seconds for t in trials), sum(t.record["seconds"] for t in trials)
            )
            * step_seconds,
            collectives=[
                _collective(name, every, len(own))
                for name in dict.fromkeys(name for steps in every for name in steps.calls)
            ],
        )

    @cached_property
    def checkpoint(self) -> CheckpointFigures | None:
        records = [one for trial in self.trials for one in trial.record["checkpoints"]]
        if not records:
            return None
        last = self.trials[-1].record
        size = (self._config.checkpoint.bytes_per_node or 0) * last["nodes"]
        seconds = [_seconds(one) * (1 if one["complete"] else size / max(1, one["bytes"])) for one in records]
        complete = all(one["complete"] for one in records)
        return CheckpointFigures(
            len(records),
            size,
            float(np.median(seconds)),
            max(seconds),
            complete,
            last["writers"],
            last["bytes_per_second"],
        )

    @cached_property
    def longest_write_seconds(self) -> float:
        return max((_seconds(one) for trial in self.trials for one in trial.record["checkpoints"]), default=0.0)

    @cached_property
    def loads(self) -> dict[str, LoadFigures]:
        return {
            kind: self._load(kind) for kind in OPERATIONS if any(one.histogram.any() for one in self._requests(kind))
        }

    def node_rates(self) -> dict[str, float]:
        """Of the checkpoint writes, by host. A node has finished when its last rank has."""
        sizes, seconds, hosts = Counter[int](), defaultdict[int, dict[int, float]](lambda: defaultdict(float)), {}
        for load, member in self._records(Operation.WRITE):
            sizes[member["node"]] += load["bytes"]
            seconds[member["node"]][member["rank"]] += load["seconds"]
            hosts[member["node"]] = member["host"]
        return {hosts[node]: ratio(sizes[node], max(seconds[node].values())) for node in sorted(sizes)}

    def _load(self, kind: str) -> LoadFigures:
        histogram = np.sum([one.histogram for one in self._requests(kind)], axis=0)
        records = self._records(Operation.READ if kind == "updates" else OPERATIONS[kind])
        speeds: dict[int, list[float]] = defaultdict(list)
        together: dict[tuple[int, int], dict[int, Record]] = defaultdict(dict)  # by trial and node, then by rank
        for load, member in records:
            speeds[member["rank"]].append(ratio(load["bytes"], load["seconds"]))
            together[load["trial"], member["node"]][member["rank"]] = load
        cpus = min((member.get("cpus", 1) for _, member in records), default=1)
        limited = [requests.is_engine_limited(list(loads.values()), cpus) for loads in together.values()]
        throughput, iops = self.throughput(kind), self.iops(kind)
        assert throughput is not None and iops is not None  # noqa: PT018
        p50, p95, p99, longest = (requests.latency_seconds(histogram, fraction) for fraction in (0.5, 0.95, 0.99, 1))
        return LoadFigures(
            bytes_per_second=float(throughput[0]),
            iops=float(iops[0]),
            p50_seconds=p50,
            p95_seconds=p95,
            p99_seconds=p99,
            max_seconds=longest,
            histogram=requests.by_octave(histogram),
            slowest_rank=min(speeds, key=lambda rank: float(np.mean(speeds[rank])), default=None),
            cached_fraction=requests.cached_fraction([(load, member["topology"]) for load, member in records])
            if kind == "reads"
            else None,
            engine_limited=2 * sum(limited) > len(limited),
        )

    def _records(self, operation: int) -> list[tuple[Record, Record]]:
        return [pair for trial in self.trials for pair in trial.loads if pair[0]["operation"] == operation]

    def _requests(self, kind: str) -> list[Requests]:
        return [trial.requests[OPERATIONS[kind]] for trial in self.trials if OPERATIONS[kind] in trial.requests]

    def _over_steps(self, column: Callable[[Steps], NDArray[Any]], statistic: Callable[[Any], Any]) -> Drawn:
        return self._draw(self._by_visit(lambda _, steps: column(steps)), statistic)

    def _by_visit(self, column: Callable[[int, Steps], NDArray[Any]]) -> list[NDArray[Any]]:
        """The two baselines of one visit are one group."""
        visits: dict[int, list[NDArray[Any]]] = defaultdict(list)
        for visit, steps in self._steps:
            visits[visit].append(column(visit, steps))
        return [np.concatenate(pieces) for pieces in visits.values()]

    def _over_requests(
        self, kind: str, column: Callable[[Requests], NDArray[Any]], statistic: Callable[[Any], Any]
    ) -> Drawn | None:
        groups = [column(one) for one in self._requests(kind)]
        return self._draw(groups, statistic) if groups else None

    def _over_checkpoints(
        self, amount: Callable[[Record], float], statistic: Callable[[Any], Any] | None = None
    ) -> Drawn | None:
        """A rate: that of all checkpoints together, or a statistic of each one's."""
        groups = [
            np.array([(amount(one), _seconds(one)) for one in t.record["checkpoints"]])
            for t in self.trials
            if t.record["checkpoints"]
        ]
        if not groups:
            return None
        return self._draw(
            groups,
            lambda both: statistic(both[:, 0] / both[:, 1]) if statistic else both[:, 0].sum() / both[:, 1].sum(),
        )

    def _draw(self, groups: list[NDArray[Any]], statistic: Callable[[Any], Any]) -> Drawn:
        values = np.concatenate(groups)
        resamples = grouped_resamples(tuple(map(len, groups)), _ROUNDS, self._seed)
        return np.array([statistic(values), *(statistic(values[chosen]) for chosen in resamples)], np.float64)


def _p95(values: Floats) -> float:
    return float(np.quantile(values, 0.95))


def _seconds(checkpoint: Record) -> float:
    return float(checkpoint["end_seconds"] - checkpoint["start_seconds"])


def _by_second(amounts: Floats) -> Floats:
    width = min(len(amounts), _WINDOWS_PER_SECOND)
    return np.convolve(amounts, np.full(width, 1 / width / WINDOW_SECONDS), "valid").astype(np.float64)


def _collective(name: str, every: list[Steps], ranks: int) -> CollectiveFigures:
    seconds = np.concatenate([steps.calls[name] for steps in every if name in steps.calls])
    size = max(steps.call_bytes.get(name, 0) for steps in every) or None  # the tracer does not see a job's sizes
    algorithm = size / float(seconds.mean()) if size else None
    return CollectiveFigures(
        name,
        len(seconds),
        size,
        float(np.median(seconds)),
        _p95(seconds),
        algorithm,
        algorithm and algorithm * bus_factor(name, ranks),
    )
