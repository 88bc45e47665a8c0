"""The figures of one phase over all its trials.

A figure that can be judged is ``Resampled``: an array of its measured value, followed by its bootstrap resamples.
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
from iostall.bench.matrix.result import CheckpointFigures, HostFigures, LoadFigures, TrainingFigures
from iostall.bench.matrix.training_figures import training_figures
from iostall.bench.matrix.trials import Steps, Trial
from iostall.bench.requests import WINDOW_SECONDS, Requests
from iostall.recording.reader import Record
from iostall.recording.schema import Operation

Resampled = Floats
OPERATIONS = {
    "reads": Operation.READ,
    "updates": Operation.UPDATE,
    "writes": Operation.WRITE,
    "metadata": Operation.METADATA,
}
_ROUNDS = 300
_WINDOWS_PER_SECOND = round(1 / WINDOW_SECONDS)


class Measures:
    def __init__(self, trials: list[Trial], config: Config, seed: int) -> None:
        self.trials = trials
        self._config = config
        self._seed = seed
        self._steps = [(trial.record["visit"], trial.steps) for trial in trials if trial.steps]
        self.step_count = sum(len(steps.seconds) for _, steps in self._steps)
        self.ranks = len({member["rank"] for trial in trials for _, member in trial.loads})

    @cached_property
    def step_p50(self) -> Resampled:
        return self._over_steps(lambda steps: steps.seconds, np.median)

    @cached_property
    def step_p95(self) -> Resampled:
        return self._over_steps(lambda steps: steps.seconds, _p95)

    def against(self, baseline: "Measures") -> tuple[Resampled, Resampled]:
        """The p50 and p95 step, with each step in units of its own visit's median baseline. So drift cancels."""
        visits: dict[int, list[Floats]] = defaultdict(list)
        for visit, steps in baseline._steps:
            visits[visit].append(steps.seconds)
        units: dict[int, float] = defaultdict(lambda: float(baseline.step_p50[0]))
        units.update({visit: float(np.median(np.concatenate(pieces))) for visit, pieces in visits.items()})
        groups = self._by_visit(lambda visit, steps: steps.seconds / units[visit])
        return self._resample(groups, np.median), self._resample(groups, _p95)

    @cached_property
    def against_itself(self) -> tuple[Resampled, Resampled]:
        return self.against(self)

    def gpu_idle(self) -> Resampled:
        return self._over_steps(
            lambda s: np.column_stack([s.idle, s.seconds]), lambda both: both[:, 0].sum() / both[:, 1].sum()
        )

    def waits_over_1s(self) -> Resampled | None:
        groups = [trial.long_waits for trial in self.trials if trial.long_waits is not None]
        return self._resample(groups, np.mean) if groups else None

    def reads_over_1s(self) -> Resampled | None:
        return self._over_requests(
            "reads", lambda windows: windows.latencies, lambda rows: requests.share_over(rows.sum(axis=0), 1)
        )

    def all_reduce_p95(self) -> Resampled | None:
        """The p95 of the all-reduce or, for the user's own command, of the wait for the gradients."""
        for name in ("gradients", "all_reduce"):
            if any(name in steps.calls for _, steps in self._steps):
                return self._resample([steps.calls[name] for _, steps in self._steps if name in steps.calls], _p95)
        return None

    def throughput(self, kind: str) -> Resampled | None:
        if kind == "writes":
            return self._over_checkpoints(lambda checkpoint: checkpoint["bytes"])
        return self._over_requests(kind, lambda windows: windows.sizes / WINDOW_SECONDS, np.mean)

    def iops(self, kind: str) -> Resampled | None:
        if kind == "writes":
            request_bytes = ratio(
                sum(windows.sizes.sum() for windows in self._requests(kind)),
                sum(windows.counts.sum() for windows in self._requests(kind)),
            )
            return self._over_checkpoints(lambda checkpoint: ratio(checkpoint["bytes"], request_bytes))
        return self._over_requests(kind, lambda windows: windows.counts / WINDOW_SECONDS, np.mean)

    def median_speed(self, kind: str) -> Resampled | None:
        """The median speed of the checkpoints, or of one-second spans. Sparse bursts, with median 0, get their mean."""
        if kind == "writes":
            return self._over_checkpoints(lambda checkpoint: checkpoint["bytes"], np.median)
        return self._over_requests(
            kind, lambda windows: _by_second(windows.counts), lambda rates: np.median(rates) or rates.mean()
        )

    def p99(self, kind: str) -> Resampled | None:
        return self._over_requests(
            kind, lambda windows: windows.latencies, lambda rows: requests.latency_seconds(rows.sum(axis=0), 0.99)
        )

    @cached_property
    def hosts(self) -> list[HostFigures]:
        return host_figures([host for trial in self.trials for host in trial.hosts])

    @cached_property
    def periods(self) -> list[tuple[float, float]]:
        periods = []
        for trial in self.trials:
            origin = trial.record["start_unix_seconds"]
            periods.append((origin + float(trial.judged.start[0]), origin + float(trial.judged.end[-1])))
        return periods

    @cached_property
    def training(self) -> TrainingFigures | None:
        if not self._steps:
            return None
        return training_figures(self.trials, self._config.training, float(self.step_p50[0]), float(self.step_p95[0]))

    @cached_property
    def checkpoint(self) -> CheckpointFigures | None:
        records = [record for trial in self.trials for record in trial.record["checkpoints"]]
        if not records:
            return None
        last = self.trials[-1].record
        size = (self._config.checkpoint.bytes_per_node or 0) * last["nodes"]
        seconds = [_projected_seconds(record, size) for record in records]
        complete = all(record["complete"] for record in records)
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
        return max((_seconds(record) for trial in self.trials for record in trial.record["checkpoints"]), default=0.0)

    @cached_property
    def loads(self) -> dict[str, LoadFigures]:
        return {
            kind: self._load(kind)
            for kind in OPERATIONS
            if any(windows.histogram.any() for windows in self._requests(kind))
        }

    def node_rates(self) -> dict[str, float]:
        """The rate of the checkpoint writes, by host. A node has finished when its last rank has."""
        sizes = Counter[int]()
        seconds: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by node, then by rank
        hosts = {}
        for load, member in self._records(Operation.WRITE):
            sizes[member["node"]] += load["bytes"]
            seconds[member["node"]][member["rank"]] += load["seconds"]
            hosts[member["node"]] = member["host"]
        return {hosts[node]: ratio(sizes[node], max(seconds[node].values())) for node in sorted(sizes)}

    def _load(self, kind: str) -> LoadFigures:
        histogram = np.sum([windows.histogram for windows in self._requests(kind)], axis=0)
        records = self._records(Operation.READ if kind == "updates" else OPERATIONS[kind])
        speeds: dict[int, list[float]] = defaultdict(list)
        together: dict[tuple[int, int], dict[int, Record]] = defaultdict(dict)  # by trial and node, then by rank
        for load, member in records:
            speeds[member["rank"]].append(ratio(load["bytes"], load["seconds"]))
            together[load["trial"], member["node"]][member["rank"]] = load
        cpus = min((member.get("cpus", 1) for _, member in records), default=1)
        limited = [requests.is_engine_limited(list(loads.values()), cpus) for loads in together.values()]
        throughput = self.throughput(kind)
        iops = self.iops(kind)
        assert throughput is not None and iops is not None  # noqa: PT018
        p50, p95, p99, longest = (requests.latency_seconds(histogram, fraction) for fraction in (0.5, 0.95, 0.99, 1))
        cached_fraction = None
        if kind == "reads":
            cached_fraction = requests.cached_fraction([(load, member["topology"]) for load, member in records])
        return LoadFigures(
            bytes_per_second=float(throughput[0]),
            iops=float(iops[0]),
            p50_seconds=p50,
            p95_seconds=p95,
            p99_seconds=p99,
            max_seconds=longest,
            histogram=requests.by_octave(histogram),
            slowest_rank=min(speeds, key=lambda rank: float(np.mean(speeds[rank])), default=None),
            cached_fraction=cached_fraction,
            engine_limited=2 * sum(limited) > len(limited),
        )

    def _records(self, operation: int) -> list[tuple[Record, Record]]:
        return [pair for trial in self.trials for pair in trial.loads if pair[0]["operation"] == operation]

    def _requests(self, kind: str) -> list[Requests]:
        return [trial.requests[OPERATIONS[kind]] for trial in self.trials if OPERATIONS[kind] in trial.requests]

    def _over_steps(self, column: Callable[[Steps], NDArray[Any]], statistic: Callable[[Any], Any]) -> Resampled:
        return self._resample(self._by_visit(lambda _, steps: column(steps)), statistic)

    def _by_visit(self, column: Callable[[int, Steps], NDArray[Any]]) -> list[NDArray[Any]]:
        """The two baselines of one visit are one group."""
        visits: dict[int, list[NDArray[Any]]] = defaultdict(list)
        for visit, steps in self._steps:
            visits[visit].append(column(visit, steps))
        return [np.concatenate(pieces) for pieces in visits.values()]

    def _over_requests(
        self, kind: str, column: Callable[[Requests], NDArray[Any]], statistic: Callable[[Any], Any]
    ) -> Resampled | None:
        groups = [column(windows) for windows in self._requests(kind)]
        return self._resample(groups, statistic) if groups else None

    def _over_checkpoints(
        self, amount: Callable[[Record], float], statistic: Callable[[Any], Any] | None = None
    ) -> Resampled | None:
        """A rate: that of all checkpoints together, or a statistic of each one's."""
        groups = []
        for trial in self.trials:
            if records := trial.record["checkpoints"]:
                groups.append(np.array([(amount(record), _seconds(record)) for record in records]))
        if not groups:
            return None

        def rate(rows: NDArray[Any]) -> Any:
            if statistic:
                return statistic(rows[:, 0] / rows[:, 1])
            return rows[:, 0].sum() / rows[:, 1].sum()

        return self._resample(groups, rate)

    def _resample(self, groups: list[NDArray[Any]], statistic: Callable[[Any], Any]) -> Resampled:
        values = np.concatenate(groups)
        resamples = grouped_resamples(tuple(map(len, groups)), _ROUNDS, self._seed)
        return np.array([statistic(values), *(statistic(values[chosen]) for chosen in resamples)], np.float64)


def _p95(values: Floats) -> float:
    return float(np.quantile(values, 0.95))


def _seconds(checkpoint: Record) -> float:
    return float(checkpoint["end_seconds"] - checkpoint["start_seconds"])


def _projected_seconds(checkpoint: Record, size_bytes: int) -> float:
    """For a checkpoint that was cut off, how long all of it would have taken at the same speed."""
    if checkpoint["complete"]:
        return _seconds(checkpoint)
    return _seconds(checkpoint) * (size_bytes / max(1, checkpoint["bytes"]))


def _by_second(amounts: Floats) -> Floats:
    width = min(len(amounts), _WINDOWS_PER_SECOND)
    return np.convolve(amounts, np.full(width, 1 / width / WINDOW_SECONDS), "valid").astype(np.float64)
