"""Tells one job from another, a restart from a second job, and a dead process from a live one."""

import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

_PF_EXITING = 0x4  # in the flags of /proc/PID/stat
_tokens: dict[int, str] = {}


@dataclass(frozen=True, kw_only=True)
class Job:
    token: str
    host: str = ""
    pid: int | None = None  # None where an agent stands in for a job that never reached shared storage
    pid_space: str = ""  # the boot and the namespace in which that number means something
    start_ticks: int | None = None
    attempts: dict[str, int] = field(default_factory=dict)  # the restart count of each launcher
    entries: list[str] = field(default_factory=list)  # the top-level keys of the state that it saves

    def is_alive(self) -> bool | None:
        """Whether the job still runs. None if this process cannot see the job's process."""
        if self.pid is None or self.pid_space != _pid_space():
            return None
        try:
            os.kill(self.pid, 0)
            return _start_ticks(self.pid) == self.start_ticks
        except ProcessLookupError:
            return False
        except OSError:
            return None

    def is_restart_of(self, other: "Job") -> bool:
        """Whether a launcher has started this job in place of ``other``, which may still hang on a cut-off node."""
        return any(count > other.attempts.get(launcher, count) for launcher, count in self.attempts.items())

    def is_rival_of(self, other: "Job") -> bool:
        """Whether the two must not use one destination at the same time."""
        return self.token != other.token and not self.is_restart_of(other)

    def describe(self) -> str:
        return f"process {self.pid} on {self.host}"


def process_token() -> str:
    """All Checkpointers that one process makes belong to one job, and so do their copies in its children."""
    return _tokens.setdefault(os.getpid(), os.urandom(8).hex())


def this_job(token: str) -> Job:
    return Job(
        token=token,
        host=socket.gethostname(),
        pid=os.getpid(),
        pid_space=_pid_space(),
        start_ticks=_start_ticks(os.getpid()),
        attempts=_attempts(),
    )


def _attempts() -> dict[str, int]:
    attempts = {}
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
    if "SLURM_JOB_ID" in os.environ and restarts.isdecimal():
        attempts[f"slurm:{os.environ.get('SLURM_CLUSTER_NAME', '')}:{os.environ['SLURM_JOB_ID']}"] = int(restarts)
    # Unrelated jobs often share a torchrun run id, but each torchrun process makes a log folder with a random name.
    found = re.fullmatch(r"(.+)/attempt_(\d+)/\d+/error\.json", os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if found:
        attempts[f"torchrun:{found[1]}"] = int(found[2])
    return attempts


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}:{os.stat('/proc/self/ns/pid').st_ino}"


def _start_ticks(pid: int) -> int | None:
    """When a process started. None once it has begun to exit, which takes seconds if it holds much memory."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    if int(fields[6]) & _PF_EXITING:
        return None
    return int(fields[19])
