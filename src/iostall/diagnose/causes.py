"""The causes that a report can name. Their codes are public."""

from dataclasses import dataclass
from enum import Enum

from iostall.analysis.arrays import Floats


class Cause(Enum):
    HEALTHY = ("healthy", False, "the job is not held up")
    BANDWIDTH = ("storage.bandwidth", True, "the storage or its link is at its bandwidth limit")
    LATENCY = ("storage.latency", True, "storage requests take too long")
    METADATA = ("storage.metadata", True, "opening and listing files takes too long")
    CONCURRENCY = ("storage.concurrency", True, "too few requests are in flight")
    CONTENTION = ("storage.contention", True, "other traffic slows the reads")
    HUNG = ("storage.hung", True, "a storage request hangs")
    CHECKPOINT_WRITE = ("checkpoint.write", True, "the loop waits while checkpoints are written")
    FABRIC_CONTENTION = ("fabric.contention", True, "storage traffic slows the collectives")
    FABRIC_CONGESTION = ("fabric.congestion", True, "the path to the storage loses or holds back packets")
    SERIALIZE = ("checkpoint.serialize", False, "checkpoints cost CPU time, not write time")
    LOADER_CPU = ("loader.cpu", False, "making batches takes too much CPU time")
    LOADER_STARTUP = ("loader.startup", False, "workers start again each epoch")
    LOADER_BLOCKED = ("loader.blocked", False, "the loader waits, but not for a file system")
    CPU_STARVED = ("host.cpu_starved", False, "the job is runnable but gets no CPU")
    GC = ("host.gc", False, "Python collects garbage")
    TRANSFER = ("host.transfer", False, "the GPU waits for copies from the host")
    THROTTLED = ("gpu.throttled", False, "a GPU's clock is held down by heat or power")
    STRAGGLER = ("rank.straggler", False, "one rank computes more slowly")
    UNKNOWN = ("unknown", None, "the evidence does not say why")

    def __init__(self, code: str, storage: bool | None, meaning: str) -> None:
        self.code = code
        self.storage = storage
        self.meaning = meaning


@dataclass(frozen=True)
class RankLoss:
    """What a rule returns: the seconds in each of a rank's steps that one cause took, with evidence and a remedy."""

    cause: Cause
    seconds: Floats
    evidence: list[str]
    remedy: str
    mount: str | None = None
