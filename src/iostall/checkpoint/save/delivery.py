"""Tracks one rank's checkpoints until they are on shared storage, and delays or fails the process's exit until then."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as HangError

from iostall.checkpoint.ownership import Ownership
from iostall.checkpoint.save.exit_status import fail_at_exit
from iostall.checkpoint.save.signal_hold import signal_hold
from iostall.checkpoint.store.agent_session import AgentSession
from iostall.checkpoint.store.local import DURABLE, REFUSED, STALE, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import Order, serial_of, step_of
from iostall.checkpoint.store.survey import survey
from iostall.errors import CheckpointError
from iostall.storage.locations import Location
from iostall.units import format_duration

log = logging.getLogger("iostall")
# How long a flush may make no progress before the process gives up on it.
_EXIT_PATIENCE_SECONDS = 30.0
_SIGNAL_PATIENCE_SECONDS = 10.0
_closed: dict[tuple[int, Location], "Delivery"] = {}  # by process and destination: closed, with an unflushed checkpoint


class Delivery:
    def __init__(
        self,
        store: LocalStore,
        destination: Location,
        agent: AgentSession,
        ownership: Ownership,
        timeout_seconds: float,
        grace_seconds: float,
    ) -> None:
        self._store = store
        self._destination = destination
        self._agent = agent
        self._ownership = ownership
        self._timeout_seconds = timeout_seconds
        self._grace_seconds = grace_seconds
        self._is_between_saves = threading.Event()
        self._is_between_saves.set()
        self._writing: tuple[Order, Future[None]] | None = None  # until its outcome has been read
        self._unflushed: str | None = None  # the newest checkpoint that this job saved, or restored before its flush
        self._unsaved: str | None = None  # why the last save never reached the local disks
        self._own: set[str] = set()
        self._restored_serial = 0
        self._reported = {checkpoint.name for checkpoint in store.sealed() if checkpoint.failure}
        self._failure_was_raised = False  # whether the job got an error because that checkpoint was not flushed
        self._is_closed = False
        signal_hold.start()

    @property
    def is_writing(self) -> bool:
        return self._writing is not None

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Signals are held from the start of a save, since it may return on another rank first."""
        if self._is_closed:
            raise CheckpointError("this Checkpointer is closed")
        signal_hold.hold(self, self._is_between_saves.clear)
        try:
            yield
        finally:
            self._is_between_saves.set()

    @contextlib.contextmanager
    def reporting_to_job(self) -> Iterator[None]:
        """Wraps a wait whose failure is raised to the job, so that the exit does not report it again."""
        try:
            yield
        except CheckpointError:
            self._failure_was_raised = True
            raise

    def began(self, order: Order, writing: Future[None]) -> None:
        self._writing = (order, writing)
        self._own.add(order.name)
        self._expect_flush(order.name)

    def restored(self, name: str | None, *, is_unflushed: bool) -> None:
        """``is_unflushed`` says that the restored checkpoint is the newest, and has yet to reach shared storage."""
        self._restored_serial = serial_of(name) if name else 0
        if is_unflushed or not self._unflushed:
            self._expect_flush(name if is_unflushed else None)
        elif self._store.checkpoint(self._unflushed).has(STALE):
            self._expect_flush(None)

    def finish_writing(self, timeout_seconds: float) -> list[str]:
        """The buffers are free after this. Returns the failure of the last save, once."""
        if not self._writing:
            return []
        self._unsaved = self._await_write(*self._writing, timeout_seconds)
        self._writing = None
        return [self._unsaved] if self._unsaved else []

    def check_not_refused(self) -> None:
        """Only rank 0 knows of a refusal, and the others would wait in vain."""
        refusal = self._ownership.refusal
        if refusal and self._unflushed and not self._store.checkpoint(self._unflushed).has(DURABLE):
            raise CheckpointError(f"step {step_of(self._unflushed)} is not on shared storage: {refusal}")

    def drain(self, timeout_seconds: float) -> None:
        started = time.monotonic()
        self.finish_writing(timeout_seconds)
        self._await_arrival(self._agent, started + timeout_seconds, None)
        # The newest save has just arrived, so an older complaint of the agent's is out of date.
        if failures := self.flush_failures(seen_after=started if self._unflushed else -math.inf):
            raise CheckpointError(failures[0])

    def flush_failures(self, seen_after: float = -math.inf) -> list[str]:
        """Each failed checkpoint is returned once."""
        failures = [_describe_failure(checkpoint) for checkpoint in self._take_failed()]
        status = self._agent.status
        if status.get("is_lasting") and status["problem_seen"] > seen_after and self._store.pending():
            failures.append(str(status["problem"]))
        return failures

    def is_safe(self) -> bool:
        writing = self._writing
        if not self._is_between_saves.is_set() or (writing and not writing[1].done()):
            return False
        try:
            return not self._unflushed or self._unflushed not in {
                checkpoint.name for checkpoint in self._store.pending()
            }
        except (OSError, CheckpointError):
            return True

    def make_safe(self) -> None:
        """Runs on the signal thread after a signal has come. The trainer's thread goes on meanwhile."""
        deadline = time.monotonic() + self._grace_seconds
        try:
            self._ownership.announce_end()
            self._is_between_saves.wait(self._grace_seconds)
            writing = self._writing
            if writing:
                failure = self._await_write(*writing, deadline - time.monotonic())
                if failure:
                    raise CheckpointError(failure)
            self._await_arrival(self._agent, deadline, _SIGNAL_PATIENCE_SECONDS)
        except (CheckpointError, OSError) as error:
            log.error("iostall: ending on a signal, and %s", error)

    def await_local_write(self) -> None:
        if writing := self._writing:
            with contextlib.suppress(HangError):
                writing[1].exception(min(self._grace_seconds, _SIGNAL_PATIENCE_SECONDS))

    def close(self) -> bool:
        """Returns whether the exit must still wait for a checkpoint's flush."""
        with contextlib.suppress(CheckpointError):
            self.finish_writing(self._timeout_seconds)
        signal_hold.release(self)
        self._is_closed = True
        if self._failure_was_raised or (self._unflushed and self._store.checkpoint(self._unflushed).has(DURABLE)):
            self._unflushed = None
        if self._unflushed:
            _closed[os.getpid(), self._destination] = self
        return self._unflushed is not None

    def at_exit(self) -> None:
        """A scheduler ends the agent with the job, and what is not flushed by then is lost with the node."""
        deadline = time.monotonic() + self._timeout_seconds
        while self._unflushed:
            try:
                self._ownership.announce_end()
                self._finish_at_exit(deadline)
            except SystemExit:  # from the job's own signal handler, and the process is exiting already
                continue
            except (CheckpointError, OSError, KeyboardInterrupt) as error:
                fail_at_exit()
                log.error("iostall: exiting with status 1, because %s", str(error) or "the last flush was interrupted")
            self._unflushed = None

    def _finish_at_exit(self, deadline: float) -> None:
        self.finish_writing(deadline - time.monotonic())
        if not self._store.root.exists():
            self._look_on_shared_storage()
        elif self._is_closed:
            agent = AgentSession(self._store, has_thread=False, aws_secrets=self._agent.aws_secrets)
            with contextlib.closing(agent):
                self._await_arrival(agent, deadline, _EXIT_PATIENCE_SECONDS)
        else:
            self._await_arrival(self._agent, deadline, _EXIT_PATIENCE_SECONDS)
        if self._store.root.exists():
            for checkpoint in self._take_failed():
                if checkpoint.name in self._own and checkpoint.is_failed_pin:
                    raise CheckpointError(_describe_failure(checkpoint))

    def _look_on_shared_storage(self) -> None:
        assert self._unflushed
        found = survey(self._destination, None, _EXIT_PATIENCE_SECONDS)
        has_arrived = any(serial_of(name) >= serial_of(self._unflushed) for name in found.complete)
        is_cleaned_up = self._ownership.has_held_claim and not found.claims and (found.is_missing or not found.problem)
        if not has_arrived and not is_cleaned_up:
            what = f"step {step_of(self._unflushed)} is not on shared storage"
            raise CheckpointError(f"{what}, and {self._store.root} has been removed")

    def _await_arrival(self, agent: AgentSession, deadline: float, patience_seconds: float | None) -> None:
        if self._unsaved:
            raise CheckpointError(self._unsaved)
        self.check_not_refused()
        with agent.urgent():
            agent.await_all(deadline - time.monotonic(), patience_seconds, self._unflushed)

    def _await_write(self, order: Order, writing: Future[None], timeout_seconds: float) -> str | None:
        try:
            error = writing.exception(timeout_seconds)
        except HangError:
            what = f"step {step_of(order.name)} is not on the local disks"
            raise CheckpointError(f"{what} after {format_duration(timeout_seconds)}") from None
        return f"step {step_of(order.name)} was not saved: {error}" if error else None

    def _expect_flush(self, name: str | None) -> None:
        self._unflushed = name
        self._unsaved = None
        self._failure_was_raised = False
        if earlier := _closed.pop((os.getpid(), self._destination), None):
            earlier._unflushed = None

    def _take_failed(self) -> list[LocalCheckpoint]:
        """The failed checkpoints not yet reported, without those that another run or job left on this disk."""
        failed = [found for found in self._store.sealed() if found.name not in self._reported and found.failure]
        self._reported |= {found.name for found in failed}
        return [found for found in failed if found.name in self._own or self._concerns_job(found)]

    def _concerns_job(self, inherited: LocalCheckpoint) -> bool:
        """A newer checkpoint replaces an unpinned one, and its flush may remove that while earlier nodes commit it."""
        if inherited.has(STALE) or inherited.has(REFUSED):
            return False
        is_replaced = bool(self._own) or inherited.serial < self._restored_serial
        return inherited.is_failed_pin or not is_replaced


def _describe_failure(checkpoint: LocalCheckpoint) -> str:
    return f"step {step_of(checkpoint.name)} was not flushed: {checkpoint.failure}"
