"""A rank's state and its wait loop, which exchanges heartbeats with the leader and checks the rank's children."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from iostall.bench.ranks.cleanup import CleanupProcess
from iostall.bench.ranks.placement import Placement
from iostall.recording.writer import PartWriter
from iostall.system.channel import Channel, Message, Readable, StoppedError, readable
from iostall.system.child_task import STOP_SIGNALS, ChildTask
from iostall.system.deadline import no_answer_error

HEARTBEAT_SECONDS = 0.5
_TICK_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What each rank takes from its own command line. No order can name a path or a command."""

    kind: str  # matrix or probe
    directory: str
    command: list[str]
    placement: Placement
    timeout_seconds: float
    start_timeout_seconds: float


class Interrupts:
    """The first signal asks for an orderly end. A second SIGINT exits at once; the cleanup processes still run."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._is_reported = False
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    def check(self) -> None:
        if self._name and not self._is_reported:
            self._is_reported = True
            raise StoppedError(f"interrupted by {self._name}", "interrupt")

    def _on_signal(self, number: int, _: object) -> None:
        if self._name == "SIGINT" == signal.Signals(number).name:
            os._exit(128 + number)
        self._name = signal.Signals(number).name


class OrderSupersededError(Exception):
    """The leader has given a new order, or has gone, before the last one was done."""


class RankContext:
    def __init__(self, setup: Setup, leader: Channel, rank: int, check_signals: Callable[[], None]) -> None:
        self.setup = setup
        self.leader = leader
        self.rank = rank
        self.cleanup = CleanupProcess()
        self.writer = PartWriter(Path())  # never flushed: its records go to the leader
        self.orders: list[Message] = []
        self.watchers: list[Callable[[], None]] = [check_signals]
        self.tasks: list[ChildTask] = []
        self.trial = 0  # 0 between trials
        self.trial_start_ns = time.monotonic_ns()
        self._last_message_at = time.monotonic()
        self._last_heartbeat_at = self._last_message_at

    def log(self, text: str) -> None:
        self.writer.note("log", text=text)

    def start(self, name: str, work: Callable[[Channel], Message]) -> ChildTask:
        task = ChildTask(name, work)
        self.tasks.append(task)
        return task

    def run(self, work: Callable[[], Message], subject: object, extra_seconds: float = 0) -> Message:
        """Call ``work`` in a child while the heartbeats go on. The error for a timeout names ``subject``."""
        task = self.start("iostall-task", lambda _: work())
        self.wait(lambda: task.result is not None, subject, self.setup.timeout_seconds + extra_seconds)
        return task.result or {}

    def wait(
        self,
        done: Callable[[], object],
        subject: object = "",
        seconds: float | None = None,
        also: Readable | None = None,
    ) -> None:
        """Tick until ``done`` is true. Without ``seconds``, the awaited work must have a watchdog of its own."""
        started = time.monotonic()
        while not done():
            if self.orders or not self.leader.is_open:
                raise OrderSupersededError
            if seconds is not None and time.monotonic() - started > seconds:
                raise no_answer_error(subject, seconds)
            self.tick(also)

    def tick(self, also: Readable | None = None) -> None:
        sources: list[Readable] = [self.leader, *(task.channel for task in self.tasks)]
        if also:
            sources.append(also)
        readable(sources, _TICK_SECONDS)
        now = time.monotonic()
        messages = self.leader.receive()
        self.orders += [message for message in messages if message]  # an empty message is a heartbeat
        if messages:
            self._last_message_at = now
        if now - self._last_heartbeat_at > HEARTBEAT_SECONDS:
            self._last_heartbeat_at = now
            self.leader.send({})
        allowed_silence_seconds = self.setup.timeout_seconds
        if not self.trial:  # between trials the leader may be busy with its statistics
            allowed_silence_seconds += self.setup.start_timeout_seconds
        if now - self._last_message_at > allowed_silence_seconds:
            self.leader.close()
        for task in self.tasks[:]:
            self.tasks.remove(task)  # first, so that a task whose is_done raises is dropped too
            if not task.is_done():
                self.tasks.append(task)
        for watch in self.watchers:
            watch()

    def stop_load(self) -> None:
        """Kill all tasks, and drop the watchers so that they raise no more errors."""
        self.watchers = []
        self.trial = 0
        while self.tasks:
            self.tasks.pop().kill()
