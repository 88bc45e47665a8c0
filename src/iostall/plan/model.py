"""Turns a description into a model: works out every size, and refuses contradictions."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from iostall.errors import IostallError
from iostall.plan.description import MOST_JOBS, STATE_BYTES, WEIGHT_BYTES, Description, JobEntry, Saves
from iostall.plan.quantities import Links, rate, span
from iostall.units import figure, format_size, plural

ASSUMED_GPUS_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    nodes: int
    size_bytes: float
    interval_seconds: float
    start_seconds: float = 0.0
    read_bytes_per_second: float = 0.0
    size_working: str = ""  # the calculation that gave the size, as text

    @property
    def bytes_per_node(self) -> float:
        return self.size_bytes / self.nodes

    @property
    def write_bytes_per_second(self) -> float:
        return self.size_bytes / self.interval_seconds


@dataclass(frozen=True, kw_only=True)
class Model:
    """A tree: nodes, leaves, the storage's uplinks, the storage. What is not described sets no limit."""

    jobs: tuple[Job, ...]
    nodes: int  # including idle ones
    gpus_per_node: int = ASSUMED_GPUS_PER_NODE
    node_mtbf_seconds: float = math.inf
    nics: Links | None = None
    client_bytes_per_second: float = math.inf
    leaves: int = 1  # a dual-homed pair is one leaf, with the uplinks of both
    leaf_uplinks: Links | None = None
    uplinks: Links | None = None
    other_traffic: float = 0.0
    storage_bytes_per_second: float = math.inf
    storage_read_bytes_per_second: float | None = None  # None if reads share the bandwidth of the writes

    @property
    def busy_nodes(self) -> int:
        return sum(job.nodes for job in self.jobs)

    @property
    def size_bytes(self) -> float:
        return sum(job.size_bytes for job in self.jobs)

    @property
    def write_bytes_per_second(self) -> float:
        return sum(job.write_bytes_per_second for job in self.jobs)

    @property
    def read_bytes_per_second(self) -> float:
        return sum(job.read_bytes_per_second for job in self.jobs)

    @property
    def node_bytes_per_second(self) -> float:
        return min(self.usable(self.nics), self.client_bytes_per_second)

    def usable(self, links: Links | None) -> float:
        return links.bytes_per_second * (1 - self.other_traffic) if links else math.inf

    @cached_property
    def placement(self) -> list[dict[int, int]]:
        """For each leaf in use, how many nodes each job has on it, by the job's index."""
        leaves: dict[int, dict[int, int]] = {}
        owners = (index for index, job in enumerate(self.jobs) for _ in range(job.nodes))
        for node, index in enumerate(owners):
            leaf = leaves.setdefault(node * self.leaves // self.nodes, {})
            leaf[index] = leaf.get(index, 0) + 1
        return list(leaves.values())


def build_model(description: Description) -> Model:
    cluster = description.cluster
    network = description.network
    storage = description.storage
    jobs = _with_reads(description, _jobs(description))
    busy = sum(job.nodes for job in jobs)
    nodes = cluster.nodes or busy
    if busy > nodes:
        raise IostallError(f"job.nodes add up to {busy:,}, and cluster.nodes is {nodes:,}")
    _check_network(description, nodes)
    switches_per_leaf = 2 if network.dual_homed else 1
    leaf_uplinks = network.leaf_uplinks
    if leaf_uplinks:
        leaf_uplinks = replace(leaf_uplinks, count=switches_per_leaf * leaf_uplinks.count)
    model = Model(
        jobs=jobs,
        nodes=nodes,
        gpus_per_node=cluster.gpus_per_node or ASSUMED_GPUS_PER_NODE,
        node_mtbf_seconds=cluster.node_mtbf_seconds or math.inf,
        nics=network.nics,
        client_bytes_per_second=network.node_bytes_per_second or math.inf,
        leaves=(network.leaves or 1) // switches_per_leaf,
        leaf_uplinks=leaf_uplinks,
        uplinks=storage.uplinks,
        other_traffic=network.other_traffic,
        storage_bytes_per_second=storage.bytes_per_second or math.inf,
        storage_read_bytes_per_second=storage.read_bytes_per_second,
    )
    _check_observed(description, model)
    return model


def _jobs(description: Description) -> list[Job]:
    _check_sizes(description.checkpoint, "checkpoint.")
    if not description.jobs:
        if not description.cluster.nodes:
            raise IostallError("cluster.nodes is missing; set it, or give --nodes")
        return [_job(description, JobEntry(name="the job", nodes=description.cluster.nodes), "checkpoint.")]
    if sum(entry.copies for entry in description.jobs) > MOST_JOBS:
        raise IostallError(f"job.copies: a plan takes at most {MOST_JOBS:,} jobs")
    jobs: dict[str, Job] = {}
    for number, entry in enumerate(description.jobs, 1):
        where = f"job number {number}: "
        _check_sizes(entry, where)
        job = _job(description, replace(entry, name=entry.name or f"job{number}"), where)
        names = [job.name]
        if entry.copies > 1:
            names = [f"{job.name}-{copy + 1}" for copy in range(entry.copies)]
        for name in names:
            if name in jobs:
                raise IostallError(f"{where}name {name!r} is already used by another job")
            jobs[name] = replace(job, name=name)
    return list(jobs.values())


def _check_sizes(saves: Saves, where: str) -> None:
    keys = saves.size_keys
    if len(keys) > 1:
        raise IostallError(f"{where}{keys[0]} and {keys[1]} are both set; keep one")


def _job(description: Description, entry: JobEntry, where: str) -> Job:
    common = description.checkpoint
    sized = entry if entry.size_keys else common
    interval = entry.interval_seconds or common.interval_seconds
    if not entry.nodes:
        raise IostallError(f"{where}nodes is missing")
    if not sized.size_keys:
        raise IostallError(
            f"{where}size is missing; set it, size_per_node or parameters, "
            "or give --checkpoint-size or --checkpoint-size-per-node"
        )
    if not interval:
        raise IostallError(f"{where}interval is missing; set it, or give --interval")
    if not sized.parameters and any(saves.optimizer or saves.precision for saves in (entry, sized)):
        raise IostallError(f"{where}optimizer and precision go with parameters, and {sized.size_keys[0]} is set")
    if entry.start_seconds >= interval:
        raise IostallError(f"{where}start, {span(entry.start_seconds)}, must be less than its interval")
    if common.target_seconds and common.target_seconds > interval:
        raise IostallError(
            f"checkpoint.target, {span(common.target_seconds)}, is longer than {where}interval, {span(interval)}"
        )
    optimizer = entry.optimizer or common.optimizer
    precision = entry.precision or common.precision
    size, working = _size(sized, entry.nodes, optimizer or "adam", precision or "mixed")
    return Job(
        name=entry.name or "",
        nodes=entry.nodes,
        size_bytes=size,
        interval_seconds=interval,
        start_seconds=entry.start_seconds,
        read_bytes_per_second=entry.read_bytes_per_second or 0.0,
        size_working=working,
    )


def _size(saves: Saves, nodes: int, optimizer: str, precision: str) -> tuple[float, str]:
    if saves.bytes_per_node:
        return saves.bytes_per_node * nodes, f"{format_size(saves.bytes_per_node)} per node x {plural(nodes, 'node')}"
    if saves.parameters:
        weights = WEIGHT_BYTES[precision]
        state = STATE_BYTES[optimizer][precision]
        each = f"{weights} B of {precision} weights"
        if state:
            each += f" + {state} B of {optimizer} state"
        return saves.parameters * (weights + state), f"{figure(saves.parameters / 1e9)} billion parameters x ({each})"
    return saves.size_bytes or 0, ""


def _with_reads(description: Description, jobs: list[Job]) -> tuple[Job, ...]:
    dataset = description.dataset
    gpus = description.cluster.gpus_per_node
    if dataset.bytes_per_second and dataset.gpu_bytes_per_second:
        raise IostallError("dataset.read_rate and read_rate_per_gpu are both set; keep one")
    if dataset.bytes_per_second and any(job.read_bytes_per_second for job in jobs):
        raise IostallError("dataset.read_rate covers all jobs together, and a job has a read_rate; keep one")
    per_node = (dataset.bytes_per_second or 0) / sum(job.nodes for job in jobs)
    per_node += (dataset.gpu_bytes_per_second or 0) * (gpus or ASSUMED_GPUS_PER_NODE)
    return tuple(replace(job, read_bytes_per_second=job.read_bytes_per_second or per_node * job.nodes) for job in jobs)


def _check_network(description: Description, nodes: int) -> None:
    network = description.network
    storage = description.storage
    if not (storage.bytes_per_second or storage.uplinks):
        raise IostallError("storage.bandwidth is missing; set it or storage.uplinks, or give --storage-bandwidth")
    if (storage.measured or storage.read_bytes_per_second) and not storage.bytes_per_second:
        raise IostallError("storage.measured and storage.read_bandwidth go with storage.bandwidth, which is missing")
    if storage.measured and storage.uplinks and (storage.bytes_per_second or 0) > storage.uplinks.bytes_per_second:
        raise IostallError("storage.bandwidth is more than storage.uplinks carry, so it cannot have been measured")
    if bool(network.leaves) != bool(network.leaf_uplinks):
        raise IostallError("network.leaves and network.leaf_uplinks go together, and one is missing")
    if network.dual_homed and (not network.leaves or network.leaves % 2 or (network.nics and network.nics.count % 2)):
        raise IostallError("network.dual_homed needs an even number of network.leaves and of network.nics")
    if (network.leaves or 0) > nodes * (2 if network.dual_homed else 1):
        raise IostallError(f"network.leaves is {network.leaves}, which leaves some without any of the {nodes} nodes")
    if network.other_traffic >= 1:
        raise IostallError("network.other_traffic must be less than 100%")
    if network.nics and (network.node_bytes_per_second or 0) > network.nics.bytes_per_second:
        raise IostallError(
            f"network.node_write_rate is more than the {rate(network.nics.bytes_per_second)} of network.nics"
        )


def _check_observed(description: Description, model: Model) -> None:
    observed = description.observed
    if len(model.jobs) > 1 and (observed.bytes_per_second or observed.checkpoint_seconds):
        raise IostallError("observed describes the checkpoint of one job, and there are several; plan that job alone")
    for key, links, times in (
        ("network.nics", model.nics, model.busy_nodes),
        ("network.leaf_uplinks", model.leaf_uplinks, model.leaves),
        ("storage.uplinks", model.uplinks, 1),
    ):
        if not links:
            continue
        most = times * links.bytes_per_second
        if (observed.bytes_per_second or 0) > most:
            raise IostallError(f"observed.write_rate is more than the {rate(most)} that {key} can carry")
