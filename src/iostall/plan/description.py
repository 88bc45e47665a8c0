"""The cluster and its jobs, as the user describes them. The keys of its TOML file are public."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from iostall.errors import IostallError
from iostall.formats import settings
from iostall.formats.settings import FLAG, SHARE, TEXT, Table, Unit, choice, count, setting
from iostall.plan.quantities import DURATION, LINKS, OFFSET, PARAMETERS, RATE, SIZE, Links

MOST_JOBS = 1000
_NODES = count(1, 100_000)
# Bytes for each parameter. Mixed precision keeps 16-bit weights and a 32-bit master copy.
WEIGHT_BYTES = {"mixed": 6, "fp32": 4, "bf16": 2}
STATE_BYTES = {
    "adam": {"mixed": 8, "fp32": 8, "bf16": 4},
    "adamw": {"mixed": 8, "fp32": 8, "bf16": 4},
    "adam-8bit": {"mixed": 2, "fp32": 2, "bf16": 2},
    "momentum": {"mixed": 4, "fp32": 4, "bf16": 2},
    "none": {"mixed": 0, "fp32": 0, "bf16": 0},
}
_SIZE_KEYS = ("size", "size_per_node", "parameters")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    nodes: int | None = setting(None, _NODES, "Unless set, those of the jobs.")
    gpus_per_node: int | None = setting(None, count(1, 1024), "")
    node_mtbf_seconds: float | None = setting(None, DURATION, "Between failures of one node.", key="node_mtbf")


@dataclass(frozen=True, kw_only=True)
class Network:
    nics: Links | None = setting(None, LINKS, "Of one node, those that carry storage traffic.")
    node_bytes_per_second: float | None = setting(None, RATE, "What one node alone can write.", key="node_write_rate")
    leaves: int | None = setting(None, count(1, 4096), "The nodes are spread evenly over them, in order.")
    leaf_uplinks: Links | None = setting(None, LINKS, "Of one leaf.")
    dual_homed: bool = setting(False, FLAG, "Leaves are in pairs, and each node has half of its NICs on either.")
    other_traffic: float = setting(0.0, SHARE, "Of every link, what collectives, backup or PXE take.")


@dataclass(frozen=True, kw_only=True)
class Storage:
    uplinks: Links | None = setting(None, LINKS, "Between the network and the file system.")
    bytes_per_second: float | None = setting(None, RATE, "For writes and reads together.", key="bandwidth")
    read_bytes_per_second: float | None = setting(
        None, RATE, "If reads have a bandwidth of their own.", key="read_bandwidth"
    )
    measured: bool = setting(False, FLAG, "The bandwidth was measured, and is not just promised.")


@dataclass(frozen=True, kw_only=True)
class Local:
    size_bytes: int | None = setting(None, SIZE, "Free on the disks of one node.", key="size")
    write_bytes_per_second: float | None = setting(None, RATE, "", key="write_rate")
    read_bytes_per_second: float | None = setting(None, RATE, "", key="read_rate")


@dataclass(frozen=True, kw_only=True)
class Saves:
    """What a job can set for itself, or take from [checkpoint]."""

    size_bytes: int | None = setting(None, SIZE, "Of the whole job.", key="size")
    bytes_per_node: int | None = setting(None, SIZE, "", key="size_per_node")
    parameters: float | None = setting(None, PARAMETERS, "")
    optimizer: str | None = setting(None, choice(*STATE_BYTES), "")
    precision: str | None = setting(None, choice(*WEIGHT_BYTES), "")
    interval_seconds: float | None = setting(None, DURATION, "From one start to the next.", key="interval")

    @property
    def size_keys(self) -> list[str]:
        values = (self.size_bytes, self.bytes_per_node, self.parameters)
        return [key for key, value in zip(_SIZE_KEYS, values, strict=True) if value]


S = TypeVar("S", bound=Saves)


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Saves):
    target_seconds: float | None = setting(None, DURATION, "What a checkpoint is meant to take.", key="target")


@dataclass(frozen=True, kw_only=True)
class Dataset:
    bytes_per_second: float | None = setting(None, RATE, "Of the whole cluster.", key="read_rate")
    gpu_bytes_per_second: float | None = setting(None, RATE, "", key="read_rate_per_gpu")
    size_bytes: int | None = setting(None, SIZE, "", key="size")
    volume_bytes_per_second: float | None = setting(None, RATE, "Of one node's cloud volumes.", key="volume_rate")


@dataclass(frozen=True, kw_only=True)
class Observed:
    bytes_per_second: float | None = setting(None, RATE, "Of all nodes, during a checkpoint.", key="write_rate")
    checkpoint_seconds: float | None = setting(None, DURATION, "", key="checkpoint_time")
    retries: int | None = setting(None, count(0, 1000), "The most that one checkpoint needed.")


@dataclass(frozen=True, kw_only=True)
class JobEntry(Saves):
    name: str | None = setting(None, TEXT, "")
    nodes: int | None = setting(None, _NODES, "")
    copies: int = setting(1, count(1, MOST_JOBS), "So many jobs alike.")
    start_seconds: float = setting(0.0, OFFSET, "Of its first checkpoint.", key="start")
    read_bytes_per_second: float | None = setting(None, RATE, "Of the whole job.", key="read_rate")


def _read_jobs(value: Any) -> tuple[JobEntry, ...]:
    if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
        raise IostallError("each job is a table that starts with the line [[job]]")
    return tuple(settings.apply(JobEntry(), table, f"number {number}") for number, table in enumerate(value, 1))


@dataclass(frozen=True, kw_only=True)
class Description:
    cluster: Cluster = field(default_factory=Cluster)
    network: Network = field(default_factory=Network)
    storage: Storage = field(default_factory=Storage)
    local: Local = field(default_factory=Local)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    dataset: Dataset = field(default_factory=Dataset)
    observed: Observed = field(default_factory=Observed)
    jobs: tuple[JobEntry, ...] = setting((), Unit(_read_jobs), "", key="job")


def describe(layers: list[tuple[str, Table]]) -> Description:
    """Merges layers, each with a name for errors. A layer overrides earlier ones, including their jobs' own keys."""
    description = Description()
    for source, table in layers:
        given = table.get("checkpoint")
        if isinstance(given, dict):
            jobs = tuple(_without(job, given) for job in description.jobs)
            description = replace(description, checkpoint=_without(description.checkpoint, given), jobs=jobs)
        storage = table.get("storage")
        if isinstance(storage, dict) and "bandwidth" in storage:  # an earlier `measured` was about another figure
            description = replace(description, storage=replace(description.storage, measured=False))
        description = settings.apply(description, table, source)
    return description


def _without(saves: S, given: Table) -> S:
    """Clears the settings that ``given`` replaces. A size in any form replaces a size in any other form."""
    if given.keys() & _SIZE_KEYS:
        saves = replace(saves, size_bytes=None, bytes_per_node=None, parameters=None)
        if "parameters" not in given:
            saves = replace(saves, optimizer=None, precision=None)
    if "optimizer" in given:
        saves = replace(saves, optimizer=None)
    return replace(saves, interval_seconds=None) if "interval" in given else saves
