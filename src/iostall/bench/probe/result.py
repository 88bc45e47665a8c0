"""The result of a probe, as plain data. Field names are the keys of `probe --json`, and so are public."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    operation: str  # read or write
    request_bytes: int
    depth: int
    bytes_per_second: float
    iops: float
    p50_seconds: float | None
    p99_seconds: float | None
    cached_fraction: float | None
    engine_limited: bool


@dataclass(frozen=True)
class Knee:
    operation: str
    request_bytes: int
    depth: int | None  # null if the deepest queue still gained
    bytes_per_second: float
    p50_seconds: float | None
    engine_limited: bool


@dataclass(frozen=True)
class Job:
    """What one rank of a traced job asks of the storage."""

    request_bytes: int
    depth: int
    bytes_per_second: float | None


@dataclass(frozen=True)
class Link:
    source: str
    destination: str
    bytes_per_second: float | None
    round_trip_p50_seconds: float | None
    round_trip_p99_seconds: float | None
    path_mtu_bytes: int | None
    host_mtu_bytes: int | None
    problem: str | None


@dataclass(frozen=True)
class Gpu:
    name: str | None
    pageable_bytes_per_second: float | None
    pinned_bytes_per_second: float | None
    direct_bytes_per_second: float | None  # GPUDirect Storage
    bounce_bytes_per_second: float | None
    problem: str | None


@dataclass(frozen=True)
class Probe:
    path: str
    mount: str
    fstype: str
    source: str
    host: str
    started_unix_seconds: float
    wall_seconds: float
    engine: str
    direct: bool
    working_set_bytes: int | None
    measurable: bool  # false if it was cut short, or served from memory
    stopped: str | None
    points: list[Point]
    knees: list[Knee]
    job: Job | None
    network: list[Link]
    gpu: Gpu | None
    findings: list[str]
    fio_job: str
    recording: str | None = None
