"""Chooses the checkpoint to restore: the newest that is whole, on all ranks together."""

import logging
from pathlib import Path

from iostall.checkpoint.blocks import memory
from iostall.checkpoint.blocks.buffers import Block, Threads
from iostall.checkpoint.ownership import Ownership
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.restore.finding import Candidate, Finder, IncompleteError
from iostall.checkpoint.restore.loading import Loader, RestoreRequest
from iostall.checkpoint.save.snapshot import Snapshot
from iostall.checkpoint.store import lineage
from iostall.checkpoint.store.agent_session import AgentSession
from iostall.checkpoint.store.local import LocalStore
from iostall.checkpoint.store.manifest import serial_of, step_of
from iostall.checkpoint.store.survey import Survey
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
        link: AgentSession,
        ownership: Ownership | None,
        timeout_seconds: float,
    ) -> None:
        """Without ``ownership`` it only reads, whoever else saves there."""
        self._ownership = ownership
        self._store = store
        self._destination = destination
        self._peers = peers
        self._snapshot = snapshot
        self._finder = Finder(store, destination, peers, threads, timeout_seconds)
        self._loader = Loader(store, destination, peers, threads, snapshot, link, self._finder, timeout_seconds)
        self.newest_serial = 0

    def restore(self, wish: RestoreRequest) -> str | None:
        """The name of what was restored."""
        nodes = self._peers.together(lambda: self._store.node_id)
        leads_node = nodes.index(nodes[self._peers.rank]) == self._peers.rank
        candidates, survey = self._candidates(wish, leads_node)
        if self._await_turn(wish, survey):
            candidates, survey = self._candidates(wish, leads_node)
        self.newest_serial, damaged = max((serial_of(one.name) for one in candidates), default=0), []
        for candidate in candidates:
            if wish.step in (None, step := step_of(candidate.name)):
                try:
                    manifest = self._finder.manifest(candidate)
                    if reason := lineage.too_late_reason(manifest, self._destination, survey.claims):
                        raise IncompleteError(reason)
                    if wish.label in (None, manifest.label):
                        self._loader.load(candidate, manifest, wish, len(set(nodes)))
                        for note in self._finder.notes:
                            self._warn(f"{note}, so another copy was used")
                        if survey.problem:
                            self._warn(f"step {step} was restored from the local disks, because {survey.problem}")
                        if wish.step is None and (highest := max(step_of(one.name) for one in candidates)) > step:
                            self._warn(f"step {step} was restored, although there is a step {highest}")
                        if self._ownership:
                            self._ownership.loaded(survey, manifest.identity)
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
        if self._ownership:
            self._ownership.loaded(survey, None)
        return None

    def _candidates(self, wish: RestoreRequest, leads_node: bool) -> tuple[list[Candidate], Survey]:
        def read_ahead() -> None:
            if wish.step is None and not wish.label:
                self._finder.read_ahead(self._lend_if_there_is_room)

        return self._finder.candidates(leads_node, read_ahead)

    def _lend_if_there_is_room(self, sizes: list[int]) -> list[Block]:
        """Without room nothing is read ahead, and the restore itself names the shortage."""
        free_bytes = min(limit.free_bytes for limit in memory.read_limits())
        if sum(sizes) - self._snapshot.held_bytes > free_bytes:
            return []
        return self._snapshot.lend(sizes)

    def _await_turn(self, wish: RestoreRequest, survey: Survey) -> bool:
        """Raises if another job is live on the destination. Returns whether it had to wait for one to end."""
        ownership = self._ownership
        if not ownership:
            return False
        entries = None if wish.label else {str(key) for key in wish.state}
        if survey.problem:
            token = self._peers.from_rank(0, lambda: ownership.job.token)
            self._peers.together(lambda: ownership.check_node(token, entries))
            return False
        return self._peers.from_rank(0, lambda: ownership.await_turn(survey, entries))

    def _warn(self, text: str) -> None:
        if not self._peers.rank:
            log.warning("iostall: %s", text)
