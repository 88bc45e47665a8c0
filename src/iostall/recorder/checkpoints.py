"""`run --checkpoints` in the supervisor: it prepares each folder, keeps the agent informed, and drains at the end."""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from iostall.checkpoint.store.local_saves import LocalSaves, check_folders, earlier_saves
from iostall.errors import CheckpointError
from iostall.pacing.settings import Settings
from iostall.recorder.earlier_nodes import await_earlier_nodes, fence
from iostall.recorder.interrupted_plans import finish_interrupted_plans
from iostall.recorder.signals import RELAYED, take_signal
from iostall.recorder.step_receiver import StepReceiver
from iostall.recording.writer import PartWriter
from iostall.system.children import say, warn
from iostall.units import format_duration

VARIABLE = "_IOSTALL_CHECKPOINTS"
_WATCH_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.03
_PATIENCE_SECONDS = 120.0  # without any progress, after a job that has succeeded
_SHORT_PATIENCE_SECONDS = 30.0  # after one that has failed, and may have lost a node
_SAME_SIGNAL_SECONDS = 1.0
_STOPPING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

Show = Callable[[int, int, str], None]  # is given the bytes that are done, all bytes, and what the agent does
Progress = Callable[[], contextlib.AbstractContextManager[Show]]


@dataclass(frozen=True, kw_only=True)
class RedirectSettings:
    folders: list[tuple[Settings, list[str]]]  # each with the spellings of its path
    local: Path
    grace_seconds: float
    progress: Progress

    @classmethod
    def checked(
        cls, folders: Sequence[str], local: str, grace_seconds: float, progress: Progress
    ) -> "RedirectSettings":
        return cls(
            folders=check_folders(folders, local), local=Path(local), grace_seconds=grace_seconds, progress=progress
        )


class Redirect:
    def __init__(self, settings: RedirectSettings) -> None:
        """Returns when the checkpoints that earlier runs left on this node are durable, or have been given up."""
        self._settings = settings
        self._saves: list[LocalSaves] = []
        self._unused: list[tuple[str, str]] = []  # the folders that are written directly, and why
        self._terminated_at: float | None = None
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="checkpoints", daemon=True)
        self._flush_earlier_saves()
        for destination, spellings in settings.folders:
            try:
                self._saves.append(LocalSaves.create(settings.local, destination, spellings))
            except (OSError, CheckpointError) as error:
                reason = f"{settings.local} cannot be used: {getattr(error, 'strerror', None) or error}"
                self._unused.append((destination.destination, reason))
                warn(f"checkpoints go directly to {destination.destination}, because {reason}")
        self._steps = StepReceiver()
        folders = [saves.setting for saves in self._saves]
        setting = {"pid": os.getpid(), "steps": self._steps.address, "folders": folders}
        self.variables = {VARIABLE: json.dumps(setting)} if self._saves else {}

    def start(self) -> None:
        """Call it after the last fork."""
        self._thread.start()

    def on_signal(self, number: int) -> None:
        """SIGTERM starts the grace time, and the flush need no longer give way."""
        if number == signal.SIGTERM and self._terminated_at is None:
            self._terminated_at = time.monotonic()

    def finish(self, exit_code: int, writer: PartWriter | None) -> bool:
        """Drains, and records what became of each save. Returns whether all that was saved whole is durable."""
        ended_ns = time.monotonic_ns()
        self._has_ended.set()
        self._steps.wake()
        self._thread.join()
        for saves in self._saves:
            saves.end_job(is_ok=exit_code == 0)
        cause = self._drain(self._saves, _SHORT_PATIENCE_SECONDS if exit_code else _PATIENCE_SECONDS)
        problems = [problem for saves in self._saves for problem in saves.conclude(cause)]
        if writer:
            with contextlib.suppress(OSError):
                self._record(writer, ended_ns)
        for problem in problems:
            say(f"error: {problem}")
        return not problems

    def discard(self) -> None:
        """For a job that could not be started."""
        for saves in self._saves:
            saves.conclude(None)

    def _record(self, writer: PartWriter, time_ns: int) -> None:
        for folder, reason in self._unused:
            writer.note(
                "checkpoints", time_ns=time_ns, path=folder, saves=[], direct=[{"path": folder, "reason": reason}]
            )
        for saves in self._saves:
            writer.note("checkpoints", time_ns=time_ns, **saves.account())
        writer.flush()

    def _flush_earlier_saves(self) -> None:
        earlier = []
        for destination, _ in self._settings.folders:
            earlier += earlier_saves(self._settings.local, destination)
        if any(saves.pending_bytes for saves in earlier):
            say("first flushing the checkpoints that an earlier run has left on this node")
        cause = self._drain(earlier, _SHORT_PATIENCE_SECONDS)
        for saves in earlier:
            for problem in saves.conclude(cause, gives_up=True):
                warn(problem)
        for destination, _ in self._settings.folders:
            stalled = await_earlier_nodes(destination.destination, _SHORT_PATIENCE_SECONDS)
            finish_interrupted_plans(destination.destination)
            fence(stalled)

    def _watch(self) -> None:
        while not self._has_ended.is_set():
            steps = self._steps.receive(_WATCH_SECONDS)
            for saves in self._saves:
                saves.follow(steps, is_urgent=self._terminated_at is not None)

    def _drain(self, queues: list[LocalSaves], patience_seconds: float) -> str | None:
        """Returns why it has stopped early, or None."""
        started = time.monotonic()
        total_bytes = 0
        with contextlib.ExitStack() as stack:
            show = None
            while True:
                for saves in queues:
                    saves.follow([], is_urgent=True)
                waiting = [saves for saves in queues if not saves.is_finished]
                if not waiting:
                    return None
                obstacles = [saves.obstacle(started, patience_seconds) for saves in waiting]
                if all(obstacles):
                    return obstacles[0]
                left_bytes = sum(saves.left_bytes for saves in waiting)
                total_bytes = max(total_bytes, left_bytes)
                if total_bytes and time.monotonic() - started > _WATCH_SECONDS:
                    show = show or stack.enter_context(self._settings.progress())
                    show(total_bytes - left_bytes, total_bytes, waiting[0].activity)
                if cause := self._pause():
                    return cause

    def _pause(self) -> str | None:
        """Before the job has started, signals are not blocked, and end `run` as they would any program."""
        if not self._has_ended.is_set():
            time.sleep(_DRAIN_POLL_SECONDS)
            return None
        info = take_signal(RELAYED, _DRAIN_POLL_SECONDS)
        now = time.monotonic()
        if info and info.si_signo in _STOPPING:
            if info.si_signo != signal.SIGTERM or now - (self._terminated_at or now) > _SAME_SIGNAL_SECONDS:
                return f"the wait was ended by {signal.Signals(info.si_signo).name}"
            self.on_signal(info.si_signo)
        grace_seconds = self._settings.grace_seconds
        if self._terminated_at is not None and now - self._terminated_at > grace_seconds:
            return f"the grace time of {format_duration(grace_seconds)} has run out"
        return None
