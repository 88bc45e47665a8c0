"""The public face of checkpointing. Importing it needs neither PyTorch nor iostall's other dependencies."""

from __future__ import annotations

import operator
import os
import signal as signals
import threading
import time
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future
from concurrent.futures import TimeoutError as HangError
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iostall.errors import CheckpointError, IostallError

if TYPE_CHECKING:
    from iostall.checkpoint.engine import Engine


class Saved:
    """One save on its way."""

    def __init__(self, engine: Engine, name: str, pinned: bool, writing: Future[None], timeout: float) -> None:
        self._engine, self._name, self._pinned, self._writing = engine, name, pinned, writing
        self._timeout, self._thread = timeout, threading.current_thread()

    @property
    def path(self) -> Path:
        """Its folder on shared storage, for ``dcp.load``. A checkpoint that is skipped never gets there."""
        return self._engine.destination / self._name

    def wait(self, where: str = "shared", timeout: float | None = None) -> None:
        """Until it is synced on every node's disk (``"local"``), or on shared storage (``"shared"``).

        Unless it is pinned, a newer checkpoint on shared storage counts in its place. Any rank may wait alone.
        """
        if where not in ("local", "shared"):
            raise CheckpointError(f'wait takes "local" or "shared", not {where!r}')
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)
        with self._engine.delivery.telling_job():
            try:
                self._writing.result(deadline - time.monotonic())
            except HangError:
                raise CheckpointError(f"{self._name} is not on the local disks yet") from None
            if where == "shared":
                is_trainer = threading.current_thread() is self._thread  # which then does not train
                with self._engine.link.urgent(is_trainer):
                    self._engine.link.await_durable(self._name, self._pinned, deadline - time.monotonic())


class Checkpointer:
    """Saves to the node's own disk, and lets its agent flush to ``destination`` when that does not hurt.

    Every rank makes one, and makes the same calls. Where one rank fails, all raise CheckpointError.

    Args:
        destination: The run's folder on shared storage. The folder above it must exist.
        local: A folder on each node's own disk.
        keep: How many checkpoints stay on shared storage, besides pinned ones. None keeps all. One that was saved
            under a larger ``keep`` stays as long as that allows.
        policy: A policy.toml from `iostall matrix --tune`. The default is IOSTALL_POLICY.
        coordinator: The URL of a Valkey or Redis server that jobs share. The default is IOSTALL_COORDINATOR.
        signal: The signal that makes ``preempted`` save.
        grace: The seconds between that signal, or a SIGTERM, and the job's end.
        timeout: The seconds after which any wait gives up.
        read_only: Only loads, and may do so while another job saves to ``destination``.
    """

    def __init__(
        self,
        destination: str | os.PathLike[str],
        local: str | os.PathLike[str],
        keep: int | None = 3,
        policy: str | os.PathLike[str] | None = None,
        *,
        coordinator: str | None = None,
        signal: int | None = None,
        grace: float = 120,
        timeout: float = 600,
        read_only: bool = False,
    ) -> None:
        from iostall.checkpoint.engine import Options
        from iostall.checkpoint.store.jobs import process_token
        from iostall.pacing.settings import folder_path, settings_for

        if keep is not None and _whole("keep", keep) < 1:
            raise CheckpointError("keep must be at least 1, or None to keep every checkpoint")
        for name, seconds in (("grace", grace), ("timeout", timeout)):
            if not isinstance(seconds, (int, float)) or not 0 < seconds < 1e8:
                raise CheckpointError(f"{name} must be a number of seconds above zero, not {seconds!r}")
        try:
            settings = settings_for(destination, policy, coordinator)
            local_folder = folder_path(local, "local")
        except IostallError as error:
            raise CheckpointError(str(error)) from None
        self._grace, self._timeout, self._signal = grace, timeout, signal
        self._signalled: float | None = None
        self._vote: Callable[[], bool] = lambda: False
        if signal is not None:
            self._handler_before = signals.signal(signal, self._on_signal)
        self._options = Options(
            local=local_folder,
            settings=settings,
            keep=keep and int(keep),
            timeout_seconds=timeout,
            grace_seconds=grace,
            read_only=bool(read_only),
            job_token=process_token(),
        )
        self._engines: dict[int, Engine] | None = {}
        _ = self._engine

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process, as under Lightning's ddp_spawn, starts afresh there as the same job."""
        return {
            "_options": self._options,
            "_grace": self._grace,
            "_timeout": self._timeout,
            "_signal": None,
            "_engines": {},
        }

    def save(self, step: int, state: Mapping[str, Any], pin: bool = False) -> Saved:
        """Returns once ``state`` may change again. A pinned checkpoint is never skipped or removed."""
        from iostall.checkpoint.state.flatten import flatten

        entries = state if isinstance(state, Mapping) else ()
        name, writing = self._engine.save(_whole("step", step), lambda: flatten(state), pin=bool(pin), entries=entries)
        return Saved(self._engine, name, bool(pin), writing, self._timeout)

    def load(
        self, state: MutableMapping[str, Any], step: int | None = None, *, from_rank: int | None = None
    ) -> int | None:
        """Restores the newest whole checkpoint, or that of ``step``, in place, and returns its step.

        It returns None only when there is certainly no checkpoint. While another job saves to the destination, it
        refuses to resume that job. Where the ranks that saved differed, each rank gets its own state, or that of
        ``from_rank``.
        """
        from iostall.checkpoint.restore.loading import RestoreRequest

        if not isinstance(state, MutableMapping):
            raise CheckpointError(
                f"the state must be a dict, such as {{'model': model}}, and not a {type(state).__name__}"
            )
        if step is not None:
            step = _whole("step", step)
        if from_rank is not None:
            from_rank = _whole("from_rank", from_rank)
        return self._engine.load(RestoreRequest(state=state, step=step, from_rank=from_rank))

    def drain(self, timeout: float = 600) -> None:
        """Returns once the newest checkpoint and all pinned ones are durable on shared storage, or raises."""
        self._engine.drain(timeout)

    def preempted(self, step: int, state: Mapping[str, Any] | Callable[[], Mapping[str, Any]]) -> bool:
        """Call it after every step. Once any rank has had the signal, all save this step, drain, and get True.

        ``state`` may be a function, which is called only then. The ranks' vote is read one call later, so none waits.
        """
        if self._signal is None:
            raise CheckpointError("preempted needs a Checkpointer with a signal, such as signal=signal.SIGUSR1")
        peers = self._engine.peers("signal")
        if not (self._vote() or (peers.size == 1 and self._signalled)):
            self._vote = peers.start_vote(self._signalled is not None)
            return False
        used = max(peers.gather(time.monotonic() - self._signalled if self._signalled else 0.0))
        deadline, self._signalled, self._vote = time.monotonic() + self._grace - used, None, lambda: False
        self._engine.announce_end()
        with self._engine.link.urgent():
            try:
                self.save(step, state() if callable(state) else state)
            except CheckpointError:
                if not self._engine.delivery.is_writing:  # else it was an earlier save that failed
                    raise
            self.drain(max(1.0, deadline - time.monotonic()))
        return True

    def storage_writer(self, step: int, pin: bool = False) -> Any:
        """For ``dcp.save(state, storage_writer=...)`` and ``dcp.async_save``. Each writes one step."""
        from iostall.checkpoint.integrations.dcp_writer import Writer

        return Writer(self._engine, _whole("step", step), bool(pin))

    def lightning_io(self) -> Any:
        """For ``Trainer(plugins=[...])``, with ``ModelCheckpoint(dirpath=destination)``."""
        from iostall.checkpoint.integrations.lightning_io import make_plugin

        return make_plugin(self)

    def close(self) -> None:
        """Frees the buffers and the threads. It does not drain: the agent goes on flushing, and the exit waits."""
        if self._engines and (engine := self._engines.get(os.getpid())):
            engine.close()
            if self._signal is not None:
                signals.signal(self._signal, self._handler_before)
            self._engines = None

    @property
    def _engine(self) -> Engine:
        """A forked child has none of its parent's threads or buffers, so it gets its own."""
        from iostall.checkpoint.engine import Engine

        if self._engines is None:
            raise CheckpointError("this Checkpointer is closed")
        if os.getpid() not in self._engines:
            self._engines[os.getpid()] = Engine(self._options)
        return self._engines[os.getpid()]

    def _on_signal(self, *_: object) -> None:
        self._signalled = self._signalled or time.monotonic()


def _whole(name: str, value: Any) -> int:
    try:
        if (number := operator.index(value)) >= 0:
            return number
    except TypeError:
        pass
    raise CheckpointError(
        f"{name} must be a whole number, not {value if isinstance(value, (int, float)) else type(value).__name__}"
    )
