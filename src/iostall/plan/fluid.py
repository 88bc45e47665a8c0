"""A day of checkpoints as a fluid: at every moment, the nodes share the path max-min fairly.

Rates change only when a checkpoint begins or some nodes finish, so time jumps from one such event to the next.
A job pauses, and stops reading, until its last node has finished.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass

from iostall.plan.model import Model
from iostall.plan.quantities import DAY_SECONDS
from iostall.plan.tiers import reachable_reads, tiers_of

_MOST_CHECKPOINTS = 20_000
_MOST_WORK = 1_000_000  # checkpoints times jobs, to which the running time is proportional
_TOGETHER = 1 + 1e-9  # flows that end this close to each other end in one event

Demand = tuple[float, int]  # the rate that a node could use, and how many such nodes there are


@dataclass(frozen=True)
class Day:
    """One job's simulated day."""

    pauses_seconds: list[float]
    read_speed: float  # between its checkpoints, the share of its read demand that was met


@dataclass(frozen=True)
class _Flow:
    """Nodes of one job that always get the same rate."""

    job: int
    nodes: int
    most_bytes_per_second: float  # for each node
    shared_leaf: int | None


def simulated_seconds(model: Model) -> float:
    """A day, unless that holds too many checkpoints to follow."""
    per_second = sum(1 / job.interval_seconds for job in model.jobs)
    return min(DAY_SECONDS, min(_MOST_CHECKPOINTS, _MOST_WORK / len(model.jobs)) / per_second)


def simulate(model: Model, seconds: float | None = None) -> list[Day]:
    """Simulates every job's first checkpoint, and all that begin within ``seconds``, to their end."""
    return _Simulation(model, simulated_seconds(model) if seconds is None else seconds).run()


def fair_level(demands: list[Demand], bytes_per_second: float) -> float:
    """The rate at which a link caps its nodes, once those that want less are served. Infinite if it has room."""
    left = sum(nodes for _, nodes in demands)
    for wanted, nodes in sorted(demands):
        if wanted * left >= bytes_per_second:
            return bytes_per_second / left
        bytes_per_second -= wanted * nodes
        left -= nodes
    return math.inf


def _flows(model: Model) -> list[_Flow]:
    """A leaf that one job has to itself only caps its nodes, so all such leaves of one size make one flow."""
    found = Counter[tuple[int, float, int | None]]()
    node_rate = model.node_bytes_per_second
    leaf_rate = model.usable(model.leaf_uplinks)
    for leaf, nodes_by_job in enumerate(model.placement):
        is_contested = len(nodes_by_job) > 1 and sum(nodes_by_job.values()) * node_rate > leaf_rate
        for job, nodes in nodes_by_job.items():
            found[job, min(node_rate, leaf_rate / nodes), leaf if is_contested else None] += nodes
    return [_Flow(job, nodes, most, leaf) for (job, most, leaf), nodes in found.items()]


class _Simulation:
    def __init__(self, model: Model, seconds: float) -> None:
        self._model = model
        self._jobs = model.jobs
        self._seconds = seconds
        self._now = 0.0
        self._flows = _flows(model)
        self._flows_of: list[list[int]] = [[] for _ in model.jobs]
        for number, flow in enumerate(self._flows):
            self._flows_of[flow.job].append(number)
        self._leaf_rate = model.usable(model.leaf_uplinks)
        self._uplink_rate = model.usable(model.uplinks)
        self._reachable = reachable_reads(tiers_of(model))
        self._reads: dict[int, Demand] = {  # by job, the reads that compete with the writes for the storage
            index: (self._reachable * job.read_bytes_per_second / job.nodes, job.nodes)
            for index, job in enumerate(model.jobs)
            if job.read_bytes_per_second and not model.storage_read_bytes_per_second
        }
        self._reading_nodes = Counter[float]()  # counted by their read demand, which many jobs have in common
        for index in self._reads:
            self._count_readers(index, +1)
        self._largest_read = max(self._reading_nodes, default=0.0)
        self._due = sorted((job.start_seconds, index) for index, job in enumerate(model.jobs))
        self._left_bytes: dict[int, float] = {}  # for each node, by flow
        self._began: dict[int, float] = {}  # when each paused job began its checkpoint
        self._between: set[int] = set()  # the jobs that are training after a simulated checkpoint
        self._pauses: list[list[float]] = [[] for _ in model.jobs]
        self._starved_seconds = [0.0] * len(model.jobs)

    def run(self) -> list[Day]:
        while self._due or self._left_bytes:
            while self._due and self._due[0][0] <= self._now:
                self._begin(heapq.heappop(self._due)[1])
            if self._due or self._left_bytes:
                self._advance()
        days = []
        for job, pauses, starved in zip(self._jobs, self._pauses, self._starved_seconds, strict=True):
            training = sum(max(0.0, job.interval_seconds - pause) for pause in pauses)
            days.append(Day(pauses, self._reachable * (1 - min(1.0, starved / training) if training else 1.0)))
        return days

    def _begin(self, job: int) -> None:
        self._between.discard(job)
        if self._now * _TOGETHER < self._seconds or not self._pauses[job]:
            self._began[job] = self._now
            self._count_readers(job, -1)
            self._left_bytes.update(dict.fromkeys(self._flows_of[job], self._jobs[job].bytes_per_node))

    def _count_readers(self, job: int, sign: int) -> None:
        if job in self._reads:
            wanted, nodes = self._reads[job]
            self._reading_nodes[wanted] += sign * nodes

    def _advance(self) -> None:
        rates, read_level = self._share()
        ends = [left / rate for left, rate in zip(self._left_bytes.values(), rates, strict=True)]
        next_due = self._due[0][0] if self._due else math.inf
        step = min([next_due - self._now, *ends])
        self._now = next_due if step == next_due - self._now else self._now + step
        if read_level < self._largest_read:
            for job in self._between & self._reads.keys():
                self._starved_seconds[job] += step * max(0.0, 1 - read_level / self._reads[job][0])
        for flow, rate, end in zip(list(self._left_bytes), rates, ends, strict=True):
            if end > step * _TOGETHER:
                self._left_bytes[flow] -= rate * step
            else:
                self._finish(flow)

    def _finish(self, flow: int) -> None:
        del self._left_bytes[flow]
        job = self._flows[flow].job
        if self._left_bytes.keys().isdisjoint(self._flows_of[job]):
            began = self._began.pop(job)
            self._pauses[job].append(self._now - began)
            self._between.add(job)
            self._count_readers(job, +1)
            heapq.heappush(self._due, (began + self._jobs[job].interval_seconds, job))

    def _share(self) -> tuple[list[float], float]:
        """A node's rate in each active flow, and the cap on a node's reads.

        In a tree, max-min fairness results when each link caps the traffic that the links below it let through.
        """
        flows = [self._flows[number] for number in self._left_bytes]
        on_leaf: dict[int | None, list[Demand]] = {}
        for flow in flows:
            if flow.shared_leaf is not None:
                on_leaf.setdefault(flow.shared_leaf, []).append((flow.most_bytes_per_second, flow.nodes))
        levels = {leaf: fair_level(demands, self._leaf_rate) for leaf, demands in on_leaf.items() if len(demands) > 1}
        writes = [
            (min(flow.most_bytes_per_second, levels.get(flow.shared_leaf, math.inf)), flow.nodes) for flow in flows
        ]
        level = fair_level(writes, self._uplink_rate)
        writes = [(min(wanted, level), nodes) for wanted, nodes in writes]
        reads = [(wanted, nodes) for wanted, nodes in self._reading_nodes.items() if nodes]
        level = fair_level(writes + reads, self._model.storage_bytes_per_second)
        return [min(wanted, level) for wanted, _ in writes], level
