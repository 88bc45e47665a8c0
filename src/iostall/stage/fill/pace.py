"""When, and how fast, a node may read a source in the background."""

import contextlib
import math
import os
import time
from collections.abc import Callable

from iostall.errors import IostallError
from iostall.pacing.admission import OUTAGE_RATE_SHARE, Admission, Proceed, Wait
from iostall.pacing.agent_client import AgentClient
from iostall.pacing.governor import NORMAL, REQUALIFY, STOP
from iostall.pacing.limits import DestinationLimits
from iostall.pacing.settings import settings_for
from iostall.stage import counters as board
from iostall.stage.job import Job
from iostall.stage.store.locks import BusyError, Lock

_POLL_SECONDS = 0.02
_AGENT_POLL_SECONDS = 0.5
_HUNGRY_SECONDS = 2.0  # after the job has waited for the source, what it reads next counts as its own reads
_YIELDING_SECONDS = 0.25  # and for this long, nothing else is read


class FillPace:
    """Threads share it. ``is_training`` says whether a job on this node must not be disturbed."""

    def __init__(self, job: Job, source: str, is_training: Callable[[], bool], most_rate: float = math.inf) -> None:
        self._job, self._is_training, self._most_rate = job, is_training, most_rate
        self.limits = limits = DestinationLimits(settings_for(source, job.settings.policy, None))
        self._is_inspected = False
        # Without a coordinator the nodes cannot take turns, so each takes its share of the whole.
        self._sharers = limits.max_writers if limits.coordinator else _nodes(job, limits)
        self._admission = Admission(_POLL_SECONDS)
        self._turn: Lock | None = None
        self._asked = self.admitted = -math.inf
        self._is_flushing = self._agent_has_steps = self._agent_says_stop = False
        self.held_by: str | None = None

    def admit(self, size_bytes: int, is_next: bool = False) -> None:
        """Returns when the piece may be read. ``is_next`` is for what the sampler is about to ask for."""
        self._admission.admit(size_bytes, lambda: self._decide(is_next))
        self.admitted = time.monotonic()

    def owe(self, size_bytes: int) -> None:
        """For what was read beyond the size that was admitted."""
        self._admission.book_extra(size_bytes)

    def rest(self) -> None:
        """It never waits."""
        if self._admission.lock.acquire(blocking=False):
            try:
                self._let_go()
            finally:
                self._admission.lock.release()

    def _decide(self, is_next: bool) -> Proceed | Wait:
        rate = min(self._choose(is_next), self._most_rate)
        return Proceed(rate) if rate else Wait(_POLL_SECONDS)

    def _choose(self, is_next: bool) -> float:
        limits, governor = self.limits, self.limits.governor
        if not self._is_inspected:  # only now, since it may hang
            limits.inspect()
            self._admission.slot = limits.new_slot(f"fill-{self._job.generation}")
            self._is_inspected = True
        waited_ago = (time.monotonic_ns() - self._job.board.words[board.JOB_WAITED_NS]) / 1e9
        if is_next and waited_ago < _HUNGRY_SECONDS and governor.state in (NORMAL, REQUALIFY):
            return limits.ceiling(self._sharers)
        self._ask_agent()
        is_training = self._agent_has_steps or self._is_training()
        self.held_by = self._reason_to_hold(is_training, not is_next and waited_ago < _YIELDING_SECONDS)
        if self.held_by:
            self._let_go()
            return 0.0
        self.held_by = self._take_turn()
        if self.held_by:
            return 0.0
        continuous, free = limits.rates(self._sharers)
        if self._admission.outage is not None:
            return continuous * OUTAGE_RATE_SHARE
        return min(free, continuous * governor.scale) if is_training else limits.ceiling(self._sharers)

    def _reason_to_hold(self, is_training: bool, job_is_reading: bool) -> str | None:
        if job_is_reading:
            return "the job's own reads"
        if self._is_flushing:
            return "a checkpoint's flush"
        if self._agent_says_stop or self.limits.governor.state == STOP:
            return "the governor"
        return "the policy, which allows no reads beside training" if is_training and not self.limits.may_read else None

    def _take_turn(self) -> str | None:
        """What it waits for, if it does."""
        if self._turn is None:
            try:
                self._turn = self._job.cache.turn_to_fill()
            except BusyError:
                return "another fill on this node"
        answer = self._admission.request_slot()
        if answer is not None and not answer.granted:
            return "a slot from the coordinator"
        return None

    def _let_go(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None
            self._admission.release_slot()

    def _ask_agent(self) -> None:
        if time.monotonic() - self._asked > _AGENT_POLL_SECONDS:
            queues = []
            with contextlib.suppress(OSError, ValueError, IostallError), contextlib.closing(AgentClient()) as client:
                queues = list(client.node_status()["queues"].values())
            self._asked = time.monotonic()
            self._is_flushing = any(queue["mode"] for queue in queues)
            self._agent_has_steps = any(queue.get("has_trainer") for queue in queues)
            self._agent_says_stop = any(queue["governor"] == STOP for queue in queues)


def _nodes(job: Job, limits: DestinationLimits) -> int:
    slurm, world, local = (os.environ.get(n, "") for n in ("SLURM_JOB_NUM_NODES", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    by_ranks = int(world) // max(1, int(local)) if world.isdecimal() and local.isdecimal() else 0
    return len(job.settings.peers) or (int(slurm) if slurm.isdecimal() else by_ranks) or limits.measured_nodes or 1
