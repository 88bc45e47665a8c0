"""One bounded, guarded run of the user's command."""

import contextlib
import json
import os
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iostall.inject.variables import ISOLATION_VARIABLE
from iostall.isolate.hooks.events import BATCHES, FOLDER, LOG, REPLAYED, STOP, IsolationEvents
from iostall.isolate.hooks.run import ENOUGH
from iostall.recorder.spool import make_socket_folder
from iostall.recorder.supervisor import RunSettings, run_job
from iostall.stage.settings import Settings
from iostall.system import children
from iostall.system.procfs import read_optional
from iostall.units import format_duration

SCRATCH_VARIABLE = "IOSTALL_SCRATCH"
_POLL_SECONDS = 0.05
_LAST_RANK_SECONDS = 0.3


@dataclass(frozen=True, kw_only=True)
class Trial:
    command: list[str]
    recording: Path
    steps: int
    timeout_seconds: float
    allowed: list[str]
    stage: Settings | None = None
    replayed_batches: int = 0
    own_logs: Sequence[str] = ()  # log files that earlier runs made, and that this run may write again


@dataclass(frozen=True)
class Ending:
    problem: str | None  # why the job took fewer steps than were asked, unless it simply finished
    was_guarded: bool
    was_replayed: bool
    counted_batches: bool
    exit_code: int
    own_logs: list[str]


def run_trial(trial: Trial, log: Path) -> Ending:
    scratch = make_socket_folder()  # short, since sockets are made in TMPDIR
    try:
        for name in ("events", "job"):
            (scratch / name).mkdir()
        events = IsolationEvents(str(scratch / "events"))
        for path in trial.own_logs:
            events.report(LOG, path)
        supervisor = children.fork("iostall-trial", lambda: _run(trial, scratch, log))
        try:
            reason = _await_stop(supervisor, events, trial.timeout_seconds)
        finally:
            _kill_job(supervisor)
            exit_code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
        _remove_empty(events.texts(FOLDER))
        problem = _problem(reason, exit_code)
        return Ending(
            problem=problem,
            was_guarded=bool(problem and events.texts(STOP)),
            was_replayed=events.has(REPLAYED),
            counted_batches=events.has(BATCHES),
            exit_code=exit_code,
            own_logs=events.texts(LOG),
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _problem(stop_reason: str | None, exit_code: int) -> str | None:
    if stop_reason == ENOUGH:
        return None
    if stop_reason:
        return stop_reason
    return f"it exited with {exit_code}" if exit_code else None


def _run(trial: Trial, scratch: Path, log: Path) -> None:
    os.setpgid(0, 0)  # Ctrl-C must not reach the job, whose handler might save
    children.redirect_to_null((0,))
    log.touch(0o600)  # a job may print its secrets
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    allowed = [os.path.realpath(scratch), *trial.allowed]
    if trial.stage:
        allowed.append(trial.stage.local)
    plan = {"steps": trial.steps, "replayed_batches": trial.replayed_batches, "events": str(scratch / "events")}
    os.environ |= {ISOLATION_VARIABLE: json.dumps({**plan, "allowed": allowed}), "PYTHONHASHSEED": "0"}
    os.environ |= dict.fromkeys(("TMPDIR", SCRATCH_VARIABLE), str(scratch / "job"))
    try:
        code = run_job(RunSettings(command=trial.command, output=trial.recording, stage=trial.stage)).exit_code
    except children.CannotStartError as error:
        children.say(str(error))
        code = error.exit_code
    os._exit(code if code >= 0 else 128 - code)


def _await_stop(supervisor: int, events: IsolationEvents, timeout_seconds: float) -> str | None:
    """Returns why the job must be killed, or None if it ended by itself."""
    deadline = time.monotonic() + timeout_seconds
    while not os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if events.texts(STOP):
            time.sleep(_LAST_RANK_SECONDS)
            return min(events.texts(STOP), key=lambda reason: reason == ENOUGH)
        if time.monotonic() > deadline:
            return f"it was stopped after {format_duration(timeout_seconds)}"
        time.sleep(_POLL_SECONDS)
    return None


def _kill_job(supervisor: int) -> None:
    """Freezes all processes before it kills any, so that no shell runs its next line and no launcher restarts one."""
    frozen: set[int] = set()
    while fresh := set(_job_processes(supervisor)) - frozen:
        _signal_all(fresh, signal.SIGSTOP)
        frozen |= fresh
    _signal_all(frozen, signal.SIGKILL)


def _job_processes(supervisor: int) -> list[int]:
    """The supervisor's descendants, except iostall's helpers, which finish the recording."""
    below: dict[int, list[tuple[int, str]]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        head, _, tail = read_optional(f"/proc/{pid}/stat").rpartition(")")
        if tail:
            below.setdefault(int(tail.split()[1]), []).append((int(pid), head.partition("(")[2]))
    found = [pid for pid, name in below.get(supervisor, []) if not name.startswith("iostall-")]
    helpers = [pid for pid, _ in below.get(supervisor, []) if pid not in found]
    for helper in helpers:
        found += [pid for pid, _ in below.get(helper, [])]
    for parent in found:
        found += [pid for pid, _ in below.get(parent, [])]
    return found


def _remove_empty(folders: list[str]) -> None:
    """Removes the empty folders that the run made. A framework would try to resume from an empty checkpoint-500."""
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _signal_all(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
