"""Starts a watcher on every node of a running Slurm job, as one more step of it."""

import math
import os
import re
import select
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from iostall.errors import IostallError, NotMeasurableError
from iostall.system.deadline import run_command
from iostall.system.programs import environment_for_iostall
from iostall.units import format_duration
from iostall.watch import relay

_ANSWER_SECONDS = 30.0  # for Slurm's controller, and for the nodes to start
_END_SECONDS = 10.0
_POLL_SECONDS = 0.2
_SRUN_INFO_LINE = re.compile(r"srun: (?!error|fatal)")
# Slurm's other variables describe the caller's own allocation, or hold defaults that are meant for real work.
_KEPT_VARIABLES = re.compile(r"(?!SLURM_|SRUN_|SQUEUE_)|SLURM_(CONF|CLUSTERS|JWT)")


@dataclass(frozen=True)
class SlurmJob:
    id: str  # the job's own id, even if the user named it as an array's task
    nodes: list[str]


def find_job(name: str) -> SlurmJob:
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", name):
        raise IostallError(f"--job {name!r} is not a Slurm job's id, such as 4711 or 4711_3")
    if missing := [program for program in ("squeue", "scontrol", "srun") if not shutil.which(program)]:
        raise IostallError(f"--job needs Slurm's {missing[0]}, which is not on PATH; on the job's node, use --pid")
    listed = _run_slurm_command("squeue", "--noheader", "--states=all", f"--jobs={name}", "--format=%A %T %U %u %N")
    jobs = [line.split() for line in listed.splitlines()]
    if not jobs:
        raise IostallError(f"Slurm knows no job {name}")
    if len(jobs) > 1:
        raise IostallError(f"job {name} has {len(jobs)} tasks or components; name one as squeue shows it")
    number, state, uid, user, *nodes = jobs[0]
    if state != "RUNNING":
        raise IostallError(f"job {name} is {state.lower()}, not running")
    if uid != str(os.getuid()):  # Slurm refuses even root
        raise IostallError(f"only its owner can add a step to job {name}: sudo -u {user} iostall watch --job {name}")
    return SlurmJob(number, _run_slurm_command("scontrol", "show", "hostnames", *nodes).split())


class Step:
    """The srun step. Each node's watcher ends when its time is up or its input closes, as when this process dies."""

    def __init__(self, job: SlurmJob, duration_seconds: float) -> None:
        self.job = job
        self._duration_seconds = duration_seconds
        self._unfinished = set(job.nodes)
        self._answered: set[str] = set()
        self._decoder = relay.Decoder()
        self._errors: deque[str] = deque(maxlen=3)
        self._damaged: set[str] = set()
        count = len(job.nodes)
        command = ["srun", f"--jobid={job.id}", "--overlap", f"--nodes={count}", f"--ntasks={count}"]
        command += ["--ntasks-per-node=1", "--job-name=iostall-watch", "--mpi=none", "--cpu-bind=none", "--quiet"]
        command += ["--kill-on-bad-exit=0", "--wait=0", "--chdir=/"]  # the job's own folder may be what hangs
        command += [sys.executable, "-m", "iostall.watch.node", job.id, str(duration_seconds)]
        pipe = subprocess.PIPE
        self._srun = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=_environment(), start_new_session=True
        )

    def messages(self, stop: threading.Event) -> Iterator[tuple[str, dict[str, Any]]]:
        """Raises NotMeasurableError if no node has answered."""
        assert self._srun.stdin
        started = time.monotonic()
        deadline = started + _ANSWER_SECONDS
        try:
            for line in self._lines():
                if found := self._decode(line):
                    node, message = found
                    if node not in self._answered and not stop.is_set():  # this node's duration starts now
                        deadline = time.monotonic() + self._duration_seconds + _END_SECONDS
                    self._answered.add(node)
                    if "ended" in message:
                        self._unfinished.discard(node)
                    yield node, message
                if stop.is_set() and not self._srun.stdin.closed:
                    self._srun.stdin.close()
                    deadline = min(deadline, time.monotonic() + _END_SECONDS) if self._answered else -math.inf
                if not self._unfinished or time.monotonic() > deadline:
                    break
        finally:
            self._end()
        if not self._answered:
            reason = self._error_suffix() or f" within {format_duration(time.monotonic() - started)}"
            raise NotMeasurableError(f"no node of job {self.job.id} answered{reason}")

    def gaps(self) -> list[str]:
        gaps = []
        if silent := sorted(set(self.job.nodes) - self._answered):
            gaps.append(f"no answer from {', '.join(silent)}{self._error_suffix()}")
        if cut_off := sorted(self._unfinished & self._answered):
            gaps.append(f"the watch broke off on {', '.join(cut_off)}{self._error_suffix()}")
        return gaps

    def _decode(self, line: bytes) -> tuple[str, dict[str, Any]] | None:
        """A node's messages build on each other, so all that follow a damaged one are dropped."""
        try:
            found = self._decoder.feed(line)
        except relay.DamagedMessageError as error:
            self._damaged.add(error.node)
            self._errors.append(str(error))
            return None
        return found if found and found[0] not in self._damaged else None

    def _lines(self) -> Iterator[bytes]:
        """The lines of srun's output, and an empty line at each poll, so that the caller can check its deadline."""
        assert self._srun.stdout
        assert self._srun.stderr
        partial_lines = {self._srun.stdout: b"", self._srun.stderr: b""}
        while partial_lines:
            yield b""
            for stream in select.select(list(partial_lines), [], [], _POLL_SECONDS)[0]:
                data = stream.read(1 << 16)
                *lines, partial_lines[stream] = (partial_lines[stream] + data).split(b"\n")
                if not data:
                    del partial_lines[stream]
                if stream is self._srun.stdout:
                    yield from lines
                else:
                    texts = (line.decode(errors="replace").strip() for line in lines)
                    self._errors += [text for text in texts if text and not _SRUN_INFO_LINE.match(text)]

    def _error_suffix(self) -> str:
        return f": {'; '.join(dict.fromkeys(self._errors))}" if self._errors else ""

    def _end(self) -> None:
        """On SIGTERM, srun cancels its own step and nothing else."""
        with self._srun:
            for end in (self._srun.terminate, self._srun.kill):
                try:
                    self._srun.wait(2)
                except subprocess.TimeoutExpired:
                    end()


def _run_slurm_command(*command: str) -> str:
    try:
        result = run_command(command, timeout_seconds=_ANSWER_SECONDS, environment=_environment())
    except TimeoutError:
        raise NotMeasurableError(f"{command[0]} has not answered for {format_duration(_ANSWER_SECONDS)}") from None
    if result.returncode:
        raise IostallError(f"`{' '.join(command)}` failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout.decode(errors="replace")


def _environment() -> dict[str, str]:
    return {name: value for name, value in environment_for_iostall().items() if _KEPT_VARIABLES.match(name)}
