"""One rank's side of saving, restoring and draining. All ranks make the same calls in the same order."""

import contextlib
import logging
import math
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as HangError
from pathlib import Path
from typing import Any

from iostall.checkpoint.buffers import Threads
from iostall.checkpoint.flatten import Leaf
from iostall.checkpoint.loading import Wish
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.persisting import Persister
from iostall.checkpoint.restoring import Restorer
from iostall.checkpoint.snapshot import Snapshot
from iostall.checkpoint.store.link import Link
from iostall.checkpoint.store.local import LocalStore
from iostall.checkpoint.store.manifest import DCP, STATE, Order, new_name, serial_of, step_of
from iostall.checkpoint.store.settings import Settings
from iostall.errors import CheckpointError
from iostall.trace import api
from iostall.trace.pulse import Listener, pulse
from iostall.units import format_duration

log = logging.getLogger("iostall")
_THREADS = 4
_MOST_PINNED_WAITING = 4
_EXIT_PATIENCE_SECONDS, _WARN_AGAIN_SECONDS = 30.0, 600.0


class Engine:
    def __init__(self, local: Path, settings: Settings, keep: int | None, timeout_seconds: float) -> None:
        self.store = store = LocalStore.create(local, settings)
        self.destination, self.timeout_seconds = Path(settings.destination), timeout_seconds
        self._settings, self._keep = settings, keep
        self.open_writers: weakref.WeakSet[object] = weakref.WeakSet()  # that DCP has yet to call
        self._snapshot, self._threads, self._background = Snapshot(), Threads(_THREADS), Threads(1)
        self._started_ns = time.monotonic_ns()
        self._listener = Listener()
        self.link = Link(store, self._listener.take, self._record_flush)
        self._groups: dict[str, Peers] = {}
        self._persisters: dict[bool, Persister] = {}
        self._writing: tuple[Order, Future[None]] | None = None
        self._newest: str | None = None  # of those that this run has saved or restored
        self._serial = max((one.serial for one in store.folders()), default=0)
        self._reported = {one.name for one in store.sealed() if one.failure}
        self._warned: dict[str, float] = {}  # when each was last given

    def peers(self, purpose: str = "foreground") -> Peers:
        """Made at the first need, since the process group may be started after the Checkpointer."""
        if purpose not in self._groups or (self._groups[purpose].size == 1 and purpose != "alone"):
            self._groups[purpose] = Peers(self.timeout_seconds, alone=purpose == "alone")
        return self._groups[purpose]

    def persister(self, alone: bool = False) -> Persister:
        if alone not in self._persisters or (not alone and len(self._persisters[alone].node_of) != self.peers().size):
            self._persisters[alone] = Persister(
                self.store, self.peers("alone" if alone else "background"), self._threads
            )
        return self._persisters[alone]

    def save(
        self, step: int, leaves: Callable[[], list[Leaf]], *, pin: bool, kind: str = STATE, label: str | None = None
    ) -> tuple[str, Future[None]]:
        """With a label, this rank saves alone. An earlier failure is raised only once this save is under way."""
        sys.audit("iostall.checkpoint", self.destination)  # for isolate's guard, which cannot see the agent
        peers, earlier = self.peers("alone" if label else "foreground"), list[str]()

        def prepare() -> tuple[int, str, str | None]:
            earlier.extend(self._finish_writing(self.timeout_seconds))
            self.store.configure(self._settings)
            self._make_room(pin)
            self._snapshot.prepare(leaves, persister.nodes)
            return step, new_name(step, self._serial), next(iter(earlier + self._flush_failures()), None)

        with api.span("checkpoint"):
            if kind != DCP:
                self._await_writers()
            persister = self.persister(alone=bool(label))
            outcomes = peers.together(prepare)
            if len({step for step, _, _ in outcomes}) > 1:
                raise CheckpointError(f"the ranks save different steps: {sorted({step for step, _, _ in outcomes})}")
            self._snapshot.take(peers, persister.node_of)
            order = Order(
                name=max((name for _, name, _ in outcomes), key=serial_of),
                kind=kind,
                pinned=pin,
                keep=self._keep,
                label=label,
            )
            self._serial = serial_of(order.name)

            def persist() -> None:
                self._listener.is_deaf = True
                try:
                    persister.persist(order, self._snapshot)
                finally:
                    self._listener.is_deaf = False
                self._newest = order.name
                self.link.nudge()

            self._writing = (order, self._background.submit(persist))
        pulse().skip_step()
        self._pass_on_warnings(peers.rank)
        if failure := next(filter(None, (failure for _, _, failure in outcomes)), None):
            raise CheckpointError(f"{failure} (step {step} is being saved nevertheless)")
        return order.name, self._writing[1]

    def load(self, wish: Wish) -> int | None:
        self._await_writers()
        peers = self.peers()
        for failure in peers.together(lambda: self._finish_writing(self.timeout_seconds))[peers.rank]:
            log.warning("iostall: %s", failure)
        threads = Threads(_THREADS)  # not those that write, since a hung mount may keep them
        try:
            restorer = Restorer(
                self.store, self.destination, peers, threads, self._snapshot, self.link, self.timeout_seconds
            )
            name = restorer.restore(wish)
        except BaseException:
            self._snapshot.lend([])  # a read that hangs may yet land in these buffers
            raise
        finally:
            threads.close()
        self._serial = max(self._serial, restorer.newest_serial)
        self.persister(alone=bool(wish.label)).base = name
        if name and (local := self.store.checkpoint(name)) in self.store.pending() and local.serial == self._serial:
            self._newest = name
        pulse().skip_step()
        return None if name is None else step_of(name)

    @property
    def is_writing(self) -> bool:
        return self._writing is not None

    def remove(self, label: str) -> None:
        """Once the save that replaces it is durable."""
        sys.audit("iostall.checkpoint", self.destination)
        self.store.ask_removal(label, self._serial)

    def drain(self, timeout_seconds: float) -> None:
        with api.span("checkpoint"):
            self._await_writers()
            self.peers().together(lambda: self.drain_alone(timeout_seconds))
        pulse().skip_step()

    def drain_alone(self, timeout_seconds: float, patience_seconds: float | None = None) -> None:
        started = time.monotonic()
        deadline = started + timeout_seconds
        with self.link.hurried():
            if failures := self._finish_writing(timeout_seconds):
                raise CheckpointError(failures[0])
            self.link.await_all(deadline - time.monotonic(), patience_seconds, self._newest)
        # The newest save has just arrived, so an older complaint of the agent's is out of date.
        if failures := self._flush_failures(seen_after=started if self._newest else -math.inf):
            raise CheckpointError(failures[0])

    def at_exit(self) -> None:
        """A scheduler ends the agent with the job, and what is not flushed by then is lost with the node."""
        try:
            if self.store.root.exists():
                self.drain_alone(self.timeout_seconds, _EXIT_PATIENCE_SECONDS)
        except (CheckpointError, OSError) as error:
            log.error("iostall: at exit, %s", error)
        self.close()

    def close(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._finish_writing(self.timeout_seconds)
        self.link.close()
        self._threads.close()
        self._background.close()
        self._snapshot.lend([])
        self._groups, self._persisters = {}, {}

    def _await_writers(self) -> None:
        """dcp.async_save calls its writer from a thread, whose talk with the other ranks must not cross ours."""
        deadline = time.monotonic() + self.timeout_seconds
        while self.open_writers:
            if time.monotonic() > deadline:
                raise CheckpointError("a storage_writer has been made and not used")
            time.sleep(0.01)

    def _finish_writing(self, timeout_seconds: float) -> list[str]:
        """The buffers are free after this. Returns the failure of the last save, once."""
        if not self._writing:
            return []
        order, writing = self._writing
        try:
            error = writing.exception(timeout_seconds)
        except HangError:
            what = f"step {step_of(order.name)} is not on the local disks"
            raise CheckpointError(f"{what} after {format_duration(timeout_seconds)}") from None
        self._writing = None
        return [f"step {step_of(order.name)} was not saved: {error}"] if error else []

    def _make_room(self, pin: bool) -> None:
        """Pinned checkpoints are never skipped, so only waiting can bound their backlog."""
        waiting = self.store.pinned_of_latest_run() if pin else []
        if len(waiting) >= _MOST_PINNED_WAITING:
            with self.link.hurried():
                self.link.await_durable(waiting[0], True, self.timeout_seconds)

    def _flush_failures(self, seen_after: float = -math.inf) -> list[str]:
        failed = {
            one.name: one.failure for one in self.store.sealed() if one.name not in self._reported and one.failure
        }
        self._reported |= set(failed)
        status = self.link.status
        is_stuck = status.get("is_lasting") and status["problem_seen"] > seen_after and self.store.pending()
        lasting = [status["problem"]] if is_stuck else []
        return [f"step {step_of(name)} was not flushed: {why}" for name, why in failed.items()] + lasting

    def _record_flush(self, flush: dict[str, Any]) -> None:
        if flush["start_ns"] > self._started_ns:
            mode = max(flush["seconds_by_mode"], key=flush["seconds_by_mode"].get, default="free")
            api.flushed(flush["start_ns"], round(flush["seconds"] * 1e9), flush["bytes"], flush["step"], mode)

    def _pass_on_warnings(self, rank: int) -> None:
        status = self.link.status
        requalify = status.get("governor_reason") if status.get("governor") == "requalify" else None
        for warning in filter(None, [status.get("problem"), requalify, *status.get("warnings", [])]):
            if not rank and time.monotonic() - self._warned.get(warning, -math.inf) > _WARN_AGAIN_SECONDS:
                log.warning("iostall: %s", warning)
                self._warned[warning] = time.monotonic()
