"""A thread that keeps one queue's agent alive and informed. Nothing that a trainer does waits for the agent."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from iostall.checkpoint.store.local import SKIPPED, LocalStore
from iostall.checkpoint.store.manifest import MANIFEST, step_of
from iostall.errors import CheckpointError
from iostall.pacing.agent_client import AgentClient
from iostall.pacing.agent_protocol import FlushRecord, QueueStatus
from iostall.units import format_duration

_INTERVAL_SECONDS, _POLL_SECONDS = 0.2, 0.01


class AgentSession:
    def __init__(
        self,
        store: LocalStore,
        take_steps: Callable[[], list[Any]] = list,
        on_flush: Callable[[FlushRecord], None] = lambda _: None,
        *,
        has_thread: bool = True,
    ) -> None:
        """Without a thread, which Python 3.12 cannot start at exit, it talks to the agent only during its waits."""
        self._store, self._take_steps, self._on_flush = store, take_steps, on_flush
        self.status: QueueStatus = {}
        self._urgent_waits = 0
        self._wake, self._closed = threading.Event(), False
        self._client: AgentClient | None = None
        self._thread = threading.Thread(target=self._run, name="iostall-link", daemon=True) if has_thread else None
        if self._thread:
            self._thread.start()

    def nudge(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self.nudge()
        if self._thread:
            self._thread.join(1)
        else:
            self._hang_up()

    @contextlib.contextmanager
    def urgent(self, is_urgent: bool = True) -> Iterator[None]:
        """Nothing trains within this block, so the flush need not give way."""
        if is_urgent:
            self._urgent_waits += 1
        self.nudge()
        try:
            yield
        finally:
            if is_urgent:
                self._urgent_waits -= 1

    def await_durable(
        self, name: str, pinned: bool, timeout_seconds: float, patience_seconds: float | None = None
    ) -> None:
        """With ``patience_seconds``, it also gives up on a problem that has lasted so long."""
        started = time.monotonic()
        checkpoint, what = self._store.checkpoint(name), f"step {step_of(name)} is not on shared storage"
        while not self._store.is_durable(name, pinned):
            waited, status = time.monotonic() - started, self.status
            if failure := checkpoint.failure:
                raise CheckpointError(f"{what}: {failure}")
            if pinned and checkpoint.has(SKIPPED):
                raise CheckpointError(f"{what}: not every node had its share")
            if not checkpoint.has(MANIFEST) and not self._store.sealed():
                raise CheckpointError(f"{what}, and {checkpoint.path} has been removed")
            # What was mended just now gets one more try, which a hurry brings forward.
            if status.get("is_lasting") and status["problem_seen"] > started:
                raise CheckpointError(f"{what}: {status['problem']}")
            hopeless = patience_seconds and min(waited, status.get("stalled_seconds", waited)) > patience_seconds
            if hopeless or waited > timeout_seconds:
                why = status.get("problem") or status.get("activity") or "the agent has not answered"
                raise CheckpointError(f"{what} after {format_duration(waited)}: {why}")
            self._pause()

    def await_all(
        self, timeout_seconds: float, patience_seconds: float | None = None, newest: str | None = None
    ) -> None:
        """The pinned ones and the newest, and then the removals that waited for them."""
        deadline, pinned = time.monotonic() + timeout_seconds, self._store.pinned_of_latest_run()
        for name in dict.fromkeys([*pinned, *filter(None, [newest])]):
            self.await_durable(name, name in pinned, deadline - time.monotonic(), patience_seconds)
        while self._store.removals() and time.monotonic() < deadline and not self.status.get("problem"):
            self._pause()

    def _pause(self) -> None:
        if self._thread:
            time.sleep(_POLL_SECONDS)
        else:
            self._exchange(may_connect=True)
            time.sleep(_INTERVAL_SECONDS)

    def _run(self) -> None:
        while not self._closed:
            self._exchange(may_connect=True)
            self._wake.wait(_INTERVAL_SECONDS)
            self._wake.clear()
        self._exchange(may_connect=False)  # one more exchange brings the last flush's record
        self._hang_up()

    def _exchange(self, may_connect: bool) -> None:
        try:
            if may_connect and not self._client:
                self._client = AgentClient.starting_one()
            if self._client:
                self.status = self._client.update_queue(self._store.root, self._take_steps(), self._urgent_waits > 0)
                for flush in self.status.pop("flushes", []):
                    self._on_flush(flush)
        except (OSError, ValueError, CheckpointError) as error:
            self._hang_up()
            self.status = {"problem": f"the agent cannot be reached: {error}"}

    def _hang_up(self) -> None:
        if self._client:
            self._client.close()
        self._client = None
