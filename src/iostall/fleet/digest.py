"""What the fleet needs of one recording. It is small, so that it can be cached."""

import msgspec
import numpy as np

from iostall.analysis.arrays import Floats
from iostall.fleet.result import Job


class Storage(msgspec.Struct, frozen=True, order=True):
    """A file system, by what every job that mounts it has in common."""

    fstype: str
    source: str
    host: str  # of a local disk, and otherwise empty

    @property
    def server(self) -> str:
        """The exports of one NFS server share its disks and its link."""
        if self.host:
            return f"{self.source} of {self.host}"
        return self.source.rpartition(":/")[0] or self.source if self.fstype.startswith("nfs") else self.source


class Loss(msgspec.Struct):
    cause: str
    gpu_hours: float
    point: str | None
    storage: Storage | None
    hosts: dict[str, float]  # each one's share of the blame


class Stalls(msgspec.Struct):
    """When one attempt lost time on one server, other than to its own writes."""

    server: str
    point: str
    ranks: int
    start: float
    end: float
    curve: bytes  # pairs of a Unix time and the seconds lost until then


class JobDigest(msgspec.Struct):
    job: Job
    identity: str  # equal in copies of the recording
    losses: list[Loss]
    stalls: list[Stalls]
    saves: dict[str, bytes]  # by server: pairs of Unix times between which the job saved there


class Digest(msgspec.Struct):
    jobs: list[JobDigest]
    problems: list[str]


def as_pairs(data: bytes) -> Floats:
    return np.frombuffer(data, np.float64).reshape(-1, 2)
