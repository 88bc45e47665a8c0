"""One rank's side of saving, restoring and draining. All ranks make the same calls in the same order."""

import contextlib
import logging
import math
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from iostall.checkpoint.blocks.buffers import Threads
from iostall.checkpoint.ownership import Ownership
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.restore.loading import RestoreRequest
from iostall.checkpoint.restore.restoring import Restorer
from iostall.checkpoint.save.delivery import Delivery
from iostall.checkpoint.save.partners import Partners
from iostall.checkpoint.save.persisting import Persister
from iostall.checkpoint.save.snapshot import Snapshot
from iostall.checkpoint.state.flatten import FlatState
from iostall.checkpoint.store.agent_session import AgentSession
from iostall.checkpoint.store.local import LocalStore
from iostall.checkpoint.store.manifest import DCP, STATE, Order, new_name, serial_of, step_of
from iostall.errors import CheckpointError
from iostall.inject.steps import StepSubscriber, step_clock
from iostall.inject.variables import ISOLATION_VARIABLE
from iostall.pacing.agent_protocol import FlushRecord
from iostall.pacing.settings import Settings
from iostall.storage.locations import location_of
from iostall.storage.s3.variables import secret_variables
from iostall.trace import api

log = logging.getLogger("iostall")
_THREADS = 4
_MOST_PINNED_WAITING = 4
_WARN_AGAIN_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class Options:
    local: Path
    settings: Settings
    keep: int | None
    timeout_seconds: float
    grace_seconds: float
    read_only: bool
    peer_copy: bool
    job_token: str
    overlap: bool | None


class Engine:
    def __init__(self, options: Options) -> None:
        store = LocalStore.create(options.local, options.settings)
        self.store = store
        self.destination = location_of(options.settings.destination)
        self.timeout_seconds = options.timeout_seconds
        self._options = options
        self.open_writers: weakref.WeakSet[object] = weakref.WeakSet()  # storage writers that DCP has yet to call
        self._snapshot = Snapshot(options.overlap)
        self._threads = Threads(_THREADS)
        self._background = Threads(1)
        self._started_ns = time.monotonic_ns()
        self._step_subscriber = StepSubscriber()
        self.agent = AgentSession(store, self._step_subscriber.take, self._record_flush)
        self.partners = Partners(store, self.agent, options.peer_copy)
        self._groups: dict[str, Peers] = {}
        self._persisters: dict[bool, Persister] = {}
        self._serial = max((checkpoint.serial for checkpoint in store.folders()), default=0)
        self._warned: dict[str, float] = {}  # when each warning was last logged
        self._ownership = Ownership(store, self.destination, options.job_token, self.timeout_seconds)
        self.delivery = Delivery(
            store, self.destination, self.agent, self._ownership, self.timeout_seconds, options.grace_seconds
        )
        self._at_exit = self._register_at_exit()
        self._is_closed = False

    def peers(self, purpose: str = "foreground") -> Peers:
        """Connects at first use, since the job may start its process group after creating the Checkpointer."""
        if purpose not in self._groups or (self._groups[purpose].size == 1 and purpose != "alone"):
            self._groups[purpose] = Peers(self.timeout_seconds, alone=purpose == "alone")
        return self._groups[purpose]

    def persister(self, alone: bool = False) -> Persister:
        persister = self._persisters.get(alone)
        if persister is None or (not alone and len(persister.node_of) != self.peers().size):
            persister = Persister(self.store, self.peers("alone" if alone else "background"), self._threads)
            self._persisters[alone] = persister
        return persister

    def save(
        self,
        step: int,
        leaves: Callable[[], FlatState],
        *,
        pin: bool,
        kind: str = STATE,
        label: str | None = None,
        entries: Mapping[Any, Any] | None = None,
        write_file: Callable[[Snapshot, Path], None] | None = None,
    ) -> tuple[str, Future[None]]:
        """With a label, this rank saves alone. An earlier failure is raised only once this save is under way.

        ``entries`` is the state before it is flattened, if it is known. ``write_file`` writes the snapshot as one file,
        and goes with a label.
        """
        self._check_may_write()
        peers = self.peers("alone" if label else "foreground")
        earlier_failures: list[str] = []
        keys = sorted(map(str, entries or {}))

        def prepare() -> tuple[int, str, str | None]:
            """Returns this rank's step, its proposal for the checkpoint's name, and its first earlier failure."""
            if persister.leads_node:
                self._ownership.occupy_node(permit, keys)
            earlier_failures.extend(self.delivery.finish_writing(self.timeout_seconds))
            self.store.configure(self._options.settings)
            self._give_agent_secrets()
            self._make_room(pin)
            self._snapshot.prepare(leaves, entries or {}, persister.nodes)
            name = new_name(step, max(self._serial, permit.serial))
            failures = earlier_failures + self.delivery.flush_failures()
            return step, name, failures[0] if failures else None

        with api.saving(self.destination, step), contextlib.ExitStack() as stack:
            if kind != DCP:
                self._await_writers()
            stack.enter_context(self.delivery.saving())
            if not self._at_exit.still_active():  # multiprocessing drops the finalizers that a child made on import
                self._at_exit = self._register_at_exit()
            persister = self.persister(alone=bool(label))
            permit = peers.from_rank(0, lambda: self._ownership.claim(self._serial, keys))
            outcomes = peers.together(prepare)
            steps = {step for step, _, _ in outcomes}
            if len(steps) > 1:
                raise CheckpointError(f"the ranks save different steps: {sorted(steps)}")
            self._snapshot.take(peers, persister.node_of)
            order = Order(
                name=max((name for _, name, _ in outcomes), key=serial_of),
                kind=kind,
                pinned=pin,
                keep=self._options.keep,
                label=label,
                identity=permit.identity,
                job=permit.job,
            )
            self._serial = serial_of(order.name)
            background = self.peers("alone" if label else "background")

            def persist() -> None:
                self._step_subscriber.is_paused = True
                try:
                    if write_file:
                        persister.persist_file(order, partial(write_file, self._snapshot))
                    else:
                        self.partners.prepare(background, persister.node_of, serial_of(order.name) - 1)
                        persister.persist(order, self._snapshot)
                finally:
                    self._step_subscriber.is_paused = False
                self.agent.nudge()

            writing = self._background.submit(persist)
            self.delivery.began(order, writing)
        step_clock().skip_step()
        self._pass_on_warnings(peers.rank)
        for _, _, failure in outcomes:
            if failure:
                raise CheckpointError(f"{failure} (step {step} is being saved nevertheless)")
        return order.name, writing

    def load(self, request: RestoreRequest) -> int | None:
        start_ns = time.monotonic_ns()
        self._await_writers()
        peers = self.peers()
        # isolate stops its runs before they save, so they may load beside the live job that they examine.
        only_reads = self._options.read_only or ISOLATION_VARIABLE in os.environ
        for failure in peers.together(lambda: self.delivery.finish_writing(self.timeout_seconds))[peers.rank]:
            log.warning("iostall: %s", failure)
        threads = Threads(_THREADS)  # not the writing threads, since a hung mount may block these for good
        try:
            ownership = None if only_reads else self._ownership
            restorer = Restorer(
                self.store,
                self.destination,
                peers,
                threads,
                self._snapshot,
                self.agent,
                ownership,
                self.timeout_seconds,
            )
            name = restorer.restore(request)
        except BaseException:
            self._snapshot.lend([])  # drops the buffers, since a read that hangs may still write into them
            raise
        finally:
            threads.close()
        self._serial = max(self._serial, restorer.newest_serial)
        self.persister(alone=bool(request.label)).base = name
        if restorer.is_resuming and name:
            self.partners.prepare(peers, self.persister().node_of, self._serial, restored=name)
        if not only_reads:
            is_next = name is not None and (serial_of(name) == self._serial or restorer.was_made_whole)
            is_unflushed = is_next and any(pending.name == name for pending in self.store.pending())
            if is_unflushed:
                self._give_agent_secrets()
            self.delivery.restored(name, is_unflushed=is_unflushed)
        step_clock().skip_step()
        if name is None:
            return None
        api.restored(self.destination, step_of(name), start_ns)
        return step_of(name)

    def remove(self, label: str) -> None:
        """Asks the agent to remove a labelled checkpoint, once the save that replaces it is durable."""
        self._check_may_write()
        self.store.ask_removal(label, self._serial, self._options.job_token)

    def drain(self, timeout_seconds: float) -> None:
        with api.span("checkpoint"), self.delivery.reporting_to_job():
            self._await_writers()
            self.peers().together(self.delivery.check_not_refused)
            self.peers().together(lambda: self.delivery.drain(timeout_seconds))
        step_clock().skip_step()

    def drain_alone(self, timeout_seconds: float) -> None:
        with self.delivery.reporting_to_job():
            self.delivery.drain(timeout_seconds)

    def announce_end(self) -> None:
        self._ownership.announce_end()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if not self.delivery.close():
            self._at_exit.cancel()
        self._ownership.close()
        self.partners.close()
        self.agent.close()
        self._threads.close()
        self._background.close()
        self._snapshot.lend([])
        self._groups = {}
        self._persisters = {}

    def _register_at_exit(self) -> "multiprocessing.util.Finalize[None]":
        """Unlike atexit, this also runs in a process that multiprocessing has forked, and never in its children."""

        def at_exit() -> None:
            self.delivery.at_exit()
            self.close()

        return multiprocessing.util.Finalize(None, at_exit, exitpriority=10)

    def _check_may_write(self) -> None:
        if self._options.read_only:
            raise CheckpointError("this Checkpointer is read-only")
        sys.audit("iostall.checkpoint", str(self.destination))  # for isolate's guard, which cannot see the agent

    def _give_agent_secrets(self) -> None:
        """Only a job with something to flush does so. One that only loads may have keys that cannot write."""
        if self._options.settings.aws is not None:
            self.agent.aws_secrets = secret_variables()

    def _await_writers(self) -> None:
        """dcp.async_save calls its writer from a thread, whose collectives must not interleave with this thread's."""
        deadline = time.monotonic() + self.timeout_seconds
        while self.open_writers:
            if time.monotonic() > deadline:
                raise CheckpointError("a storage_writer has been made and not used")
            time.sleep(0.01)

    def _make_room(self, pin: bool) -> None:
        """Pinned checkpoints are never skipped, so only waiting can bound their backlog."""
        waiting = self.store.pinned_of_latest_run() if pin else []
        if len(waiting) >= _MOST_PINNED_WAITING:
            with self.agent.urgent():
                self.agent.await_durable(waiting[0], True, self.timeout_seconds)

    def _record_flush(self, flush: FlushRecord) -> None:
        if flush["start_ns"] > self._started_ns:
            seconds_by_mode = flush["seconds_by_mode"]
            mode = max(seconds_by_mode, key=seconds_by_mode.__getitem__, default="free")
            api.flushed(flush["start_ns"], round(flush["seconds"] * 1e9), flush["bytes"], flush["step"], mode)

    def _pass_on_warnings(self, rank: int) -> None:
        status = self.agent.status
        requalify = status.get("governor_reason") if status.get("governor") == "requalify" else None
        for warning in filter(None, [status.get("problem"), requalify, *status.get("warnings", [])]):
            if not rank and time.monotonic() - self._warned.get(warning, -math.inf) > _WARN_AGAIN_SECONDS:
                log.warning("iostall: %s", warning)
                self._warned[warning] = time.monotonic()
