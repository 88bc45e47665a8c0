"""Where a rank stands while it waits: it stays in touch with the leader and watches all that it has started."""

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
    """The first signal asks for an orderly end. The second does not wait for it; the janitors still clean up."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._told = False
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    def check(self) -> None:
        if self._name and not self._told:
            self._told = True
            raise StoppedError(f"interrupted by {self._name}", "interrupt")

    def _on_signal(self, number: int, _: object) -> None:
        if self._name == "SIGINT" == signal.Signals(number).name:
            os._exit(128 + number)
        self._name = signal.Signals(number).name


class OverruledError(Exception):
    """The leader has given a new order, or has gone, before the last one was done."""


class RankContext:
    def __init__(self, setup: Setup, leader: Channel, rank: int, check_signals: Callable[[], None]) -> None:
        self.setup, self.leader, self.rank = setup, leader, rank
        self.janitor = CleanupProcess()
        self.writer = PartWriter(Path())  # never flushed: its records go to the leader
        self.orders: list[Message] = []
        self.watchers: list[Callable[[], None]] = [check_signals]
        self.errands: list[ChildTask] = []
        self.trial, self.trial_start_ns = 0, time.monotonic_ns()  # 0 between trials
        self._heard = self._spoke = time.monotonic()

    def log(self, text: str) -> None:
        self.writer.note("log", text=text)

    def start(self, name: str, work: Callable[[Channel], Message]) -> ChildTask:
        self.errands.append(ChildTask(name, work))
        return self.errands[-1]

    def run(self, work: Callable[[], Message], what: object, extra_seconds: float = 0) -> Message:
        errand = self.start("iostall-errand", lambda _: work())
        self.wait(lambda: errand.result is not None, what, self.setup.timeout_seconds + extra_seconds)
        return errand.result or {}

    def wait(
        self, done: Callable[[], object], what: object = "", seconds: float | None = None, also: Readable | None = None
    ) -> None:
        """Without ``seconds``, what is waited for must have a watchdog of its own."""
        started = time.monotonic()
        while not done():
            if self.orders or not self.leader.is_open:
                raise OverruledError
            if seconds is not None and time.monotonic() - started > seconds:
                raise no_answer_error(what, seconds)
            self.tick(also)

    def tick(self, also: Readable | None = None) -> None:
        readable([self.leader, *(errand.channel for errand in self.errands), *filter(None, [also])], _TICK_SECONDS)
        now, messages = time.monotonic(), self.leader.receive()
        self.orders += filter(None, messages)
        self._heard = now if messages else self._heard
        if now - self._spoke > HEARTBEAT_SECONDS:
            self._spoke = now
            self.leader.send({})
        # Between trials the leader may be busy with its statistics.
        if now - self._heard > self.setup.timeout_seconds + (0 if self.trial else self.setup.start_timeout_seconds):
            self.leader.close()
        for errand in self.errands[:]:
            self.errands.remove(errand)  # also if it raises
            if not errand.is_done():
                self.errands.append(errand)
        for watch in self.watchers:
            watch()

    def stand_down(self) -> None:
        """No more load, and nothing more to complain about."""
        self.watchers, self.trial = [], 0
        while self.errands:
            self.errands.pop().kill()
