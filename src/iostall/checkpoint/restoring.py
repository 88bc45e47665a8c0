"""Chooses the checkpoint to restore: the newest that is whole, on all ranks together."""

import logging
from pathlib import Path

from iostall.checkpoint.buffers import Threads
from iostall.checkpoint.finding import Finder, IncompleteError
from iostall.checkpoint.loading import Loader, Wish
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.snapshot import Snapshot
from iostall.checkpoint.store.link import Link
from iostall.checkpoint.store.local import DURABLE, LocalStore
from iostall.checkpoint.store.manifest import serial_of, step_of
from iostall.errors import CheckpointError, DamageError

log = logging.getLogger("iostall")


class Restorer:
    def __init__(
        self,
        store: LocalStore,
        destination: Path,
        peers: Peers,
        threads: Threads,
        snapshot: Snapshot,
        link: Link,
        timeout_seconds: float,
    ) -> None:
        self._store = store
        self._destination = destination
        self._peers = peers
        self._snapshot = snapshot
        self._finder = Finder(store, destination, peers, threads, timeout_seconds)
        self._loader = Loader(store, destination, peers, threads, snapshot, link, self._finder, timeout_seconds)
        self.newest_serial = 0

    def restore(self, wish: Wish) -> str | None:
        """The name of what was restored."""
        nodes = self._peers.together(lambda: self._store.node_id)
        were_durable = {one.name for one in self._store.sealed() if one.has(DURABLE)}  # before the survey begins
        candidates, survey = self._finder.candidates(
            nodes.index(nodes[self._peers.rank]) == self._peers.rank,
            lambda: self._finder.read_ahead(self._snapshot.lend) if wish.step is None and not wish.label else None,
        )
        self.newest_serial, damaged = max((serial_of(one.name) for one in candidates), default=0), []
        for candidate in candidates:
            if wish.step in (None, step := step_of(candidate.name)):
                try:
                    manifest = self._finder.manifest(candidate)
                    if wish.label in (None, manifest.label):
                        self._loader.load(candidate, manifest, wish, len(set(nodes)))
                        for note in self._finder.notes:
                            self._warn(f"{note}, so another copy was used")
                        if survey.problem:
                            self._warn(f"step {step} was restored from the local disks, because {survey.problem}")
                        elif not candidate.is_shared and candidate.name in were_durable:
                            self._warn(
                                f"step {step} has been removed from {self._destination}, and was restored from "
                                f"{self._store.root}"
                            )
                        if wish.step is None and (highest := max(step_of(one.name) for one in candidates)) > step:
                            self._warn(f"step {step} was restored, although there is a step {highest}")
                        return candidate.name
                except IncompleteError as error:
                    self._warn(f"step {step} is passed over: {error}")
                except DamageError as error:
                    damaged.append(f"step {step} is damaged: {error}")
                    self._warn(damaged[-1])
        if survey.problem or damaged:
            raise CheckpointError(
                f"no checkpoint can be restored: {'; '.join(filter(None, [survey.problem, *damaged[:3]]))}"
            )
        if wish.step is not None or wish.label:
            steps = ", ".join(map(str, sorted({step_of(one.name) for one in candidates}))) or "none"
            raise CheckpointError(f"{self._destination} has no {wish.label or f'step {wish.step}'}; its steps: {steps}")
        if survey.foreign:
            found = self._destination / survey.foreign[0]
            raise CheckpointError(
                f"{found} is a checkpoint that iostall did not write; read it with dcp.load, or name another folder"
            )
        return None

    def _warn(self, text: str) -> None:
        if not self._peers.rank:
            log.warning("iostall: %s", text)
