"""What a check is given: its folders, and ways to start its PyTorch job, plain or traced."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iostall.selftest.result import CheckFailedError, CheckSkippedError, is_consequence, require
from iostall.system.programs import environment_for_iostall

# A job has its own ranks and store. It must not obey the cluster's policy, or take the coordinator's writer slots.
_WITHHELD = ("TORCHELASTIC_", "OMPI_COMM_WORLD_", "GROUP_", "ROLE_", "IOSTALL_POLICY", "IOSTALL_COORDINATOR")
_WARNING = "iostall: warning: "


@dataclass(frozen=True, kw_only=True)
class Job:
    """One rank of a job, as its process is told on the command line."""

    device: str  # cpu, or such as cuda:1
    rank: int
    ranks: int
    local_rank: int
    local: str  # a folder on this node's disk
    shared: str  # a folder that all ranks of the job see, where the check asks for one
    interface: str | None  # for gloo

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


@dataclass(frozen=True, kw_only=True)
class Context:
    jobs: list[Job]  # the ranks that this process starts
    variables: dict[str, str]
    own: Path  # a local folder that no other rank or check uses

    @property
    def job(self) -> Job:
        return self.jobs[0]

    @property
    def recording(self) -> Path:
        return Path(self.job.shared) / "recording"

    def run(self, function: str, *, traced: bool = False) -> Any:
        """Runs ``module.function`` of selftest/jobs on each rank, and returns what the first one returned."""
        processes = [_JobProcess(self, job, function, traced) for job in self.jobs]
        running = list(processes)
        consequence = None
        while running:
            time.sleep(0.05)
            for process in list(running):
                try:
                    if process.has_succeeded():
                        running.remove(process)
                except CheckFailedError as error:
                    if not is_consequence(str(error)):
                        raise
                    consequence = error
                    running.remove(process)
        if consequence:
            raise consequence
        return processes[0].outcome()["result"]


class _JobProcess:
    """One rank's process. It stays in the check's session, which is killed when the check ends."""

    def __init__(self, context: Context, job: Job, function: str, traced: bool) -> None:
        stem = context.own / os.urandom(4).hex()
        self._outcome_path = stem.with_suffix(".json")
        self._log_path = stem.with_suffix(".log")
        self._traced = traced
        command = [sys.executable, "-m", "iostall.selftest.jobs", function]
        command += [json.dumps(dataclasses.asdict(job)), str(self._outcome_path)]
        if traced:
            command = [sys.executable, "-m", "iostall", "run", "-o", str(context.recording), "--", *command]
        environment = {
            name: value for name, value in environment_for_iostall().items() if not name.startswith(_WITHHELD)
        }
        environment |= context.variables
        environment |= {"RANK": str(job.rank), "WORLD_SIZE": str(job.ranks), "LOCAL_RANK": str(job.local_rank)}
        with open(self._log_path, "wb") as log:
            self._process = subprocess.Popen(command, env=environment, cwd=context.own, stdout=log, stderr=log)

    def outcome(self) -> dict[str, Any]:
        return json.loads(self._outcome_path.read_text()) if self._outcome_path.exists() else {}

    def has_succeeded(self) -> bool:
        """False while it runs. Raises if it has ended in any other way."""
        code = self._process.poll()
        if code is None:
            return False
        outcome = self.outcome()
        if "skipped" in outcome:
            raise CheckSkippedError(outcome["skipped"])
        if "failed" in outcome:
            raise CheckFailedError(outcome["failed"])
        lines = [line.strip() for line in self._log_path.read_text(errors="replace").splitlines() if line.strip()]
        if code or not outcome:
            ending = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with exit code {code}"
            raise CheckFailedError(" ".join([f"the job {ending}.", *_crash_lines(lines)]))
        if self._traced:
            for line in lines:
                require(not line.startswith(_WARNING), f"`iostall run` warned: {line.removeprefix(_WARNING)}")
        return True


def _crash_lines(lines: list[str]) -> list[str]:
    """After a crash, the cause stands above a C++ backtrace or the summary of `iostall run`."""
    errors = [line for line in lines if "error" in line.lower() and not line.startswith("frame #")]
    return errors[-2:] or lines[-1:]
