"""The result of a matrix run, as plain data. Field names are the keys of `matrix --json`, and so are public."""

from dataclasses import dataclass, field
from typing import Any

PASS = "pass"
FAIL = "fail"
INCONCLUSIVE = "inconclusive"


def worst(verdicts: list[str]) -> str:
    return next((verdict for verdict in (FAIL, INCONCLUSIVE) if verdict in verdicts), PASS)


@dataclass(frozen=True)
class Check:
    name: str
    verdict: str
    value: float | None
    low: float | None  # the 90% interval: each bound holds with 95%
    high: float | None
    limit: float
    is_floor: bool
    unit: str  # fraction, factor, seconds, bytes_per_second, per_second or count
    note: str | None = None


@dataclass(frozen=True)
class CollectiveFigures:
    name: str
    calls: int
    size_bytes: int | None
    p50_seconds: float
    p95_seconds: float
    algorithm_bytes_per_second: float | None
    bus_bytes_per_second: float | None


@dataclass(frozen=True)
class TrainingFigures:
    steps: int
    steps_per_second: float
    samples_per_second: float | None
    tokens_per_second: float | None
    step_p50_seconds: float
    step_p95_seconds: float
    gpu_idle_fraction: float
    slowest_rank: int
    run_queue_seconds_per_step: float
    collectives: list[CollectiveFigures]


@dataclass(frozen=True)
class LoadFigures:
    bytes_per_second: float
    iops: float
    p50_seconds: float
    p95_seconds: float
    p99_seconds: float
    max_seconds: float
    histogram: list[tuple[float, int]]
    slowest_rank: int | None
    cached_fraction: float | None
    engine_limited: bool


@dataclass(frozen=True)
class CheckpointFigures:
    count: int
    size_bytes: int
    p50_seconds: float  # of one that was cut off, what it would have taken at that speed
    max_seconds: float
    complete: bool
    max_writers: int | None
    paced_bytes_per_second: float | None


@dataclass(frozen=True)
class LinkFigures:
    name: str
    rx_bytes_per_second: float
    tx_bytes_per_second: float
    capacity_bytes_per_second: float | None


@dataclass(frozen=True)
class HostFigures:
    """A counter that the host lacks is null."""

    host: str
    cpu_busy_fraction: float | None
    cpu_stolen_fraction: float | None
    retransmits: int | None
    retransmit_fraction: float | None
    drops: int | None
    pause_frames: int | None
    pause_seconds: float | None
    ecn_marks: int | None
    disk_bytes_per_second: dict[str, float]
    links: list[LinkFigures]


@dataclass(frozen=True)
class Phase:
    traffic: str
    verdict: str
    reason: str | None = None  # why it does not count, or was not measured
    training_degradation: float | None = None
    step_p95_increase: float | None = None
    storage_degradation: float | None = None
    storage_p99_increase: float | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    training: TrainingFigures | None = None
    reads: LoadFigures | None = None
    updates: LoadFigures | None = None
    writes: LoadFigures | None = None
    metadata: LoadFigures | None = None
    checkpoint: CheckpointFigures | None = None
    hosts: list[HostFigures] = field(default_factory=list)
    periods_unix_seconds: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class RampGroup:
    nodes: int
    verdict: str
    checks: list[Check]
    bytes_per_second: float
    node_bytes_per_second: dict[str, float]
    checkpoint_seconds: float  # the pause of a job that saves straight to this storage
    hosts: list[HostFigures]
    periods_unix_seconds: list[tuple[float, float]]


@dataclass(frozen=True)
class Constraint:
    code: str
    phases: list[str]
    links: list[str]  # as host:interface, the fullest first
    evidence: list[str]
    remedy: str


@dataclass(frozen=True)
class Attempt:
    """One rate that the search tried."""

    writers: int
    bytes_per_second: float | None
    training_degradation: float | None
    step_p95_increase: float | None
    accepted: bool


@dataclass(frozen=True)
class Tuning:
    confirmed: bool
    summary: str
    attempts: list[Attempt]
    policy: dict[str, Any] | None
    unpaced: dict[str, str]  # each phase's verdict without the policy


@dataclass(frozen=True)
class Storage:
    path: str
    mount: str
    fstype: str
    source: str
    shared: bool | None
    data_path: str  # direct, cold or warm
    working_set_bytes: int | None
    files: int | None
    checkpoint_bytes: int | None


@dataclass(frozen=True)
class Cluster:
    ranks: int
    hosts: list[str]
    backend: str | None
    command: list[str] | None
    started_unix_seconds: float
    wall_seconds: float


@dataclass(frozen=True)
class Matrix:
    verdict: str
    summary: str
    qualifies_cluster: bool
    stopped: str | None
    phases: dict[str, Phase]
    ramp: list[RampGroup]
    constraints: list[Constraint]
    interfaces: dict[str, list[str]]  # by kind of traffic
    caveats: list[str]
    tuning: Tuning | None
    storage: Storage
    cluster: Cluster
    fingerprint: dict[str, Any]
    config: dict[str, Any]
    recording: str | None = None
