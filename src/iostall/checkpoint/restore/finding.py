"""Finds the checkpoints that exist anywhere, and gets each rank its files: from its disk, a peer, or shared storage."""

import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import TimeoutError as HangError
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from iostall.checkpoint.blocks.buffers import Block, Threads
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.store import lineage
from iostall.checkpoint.store.local import DURABLE, REFUSED, STALE, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import FOLDER, MANIFEST, STATE, Manifest, decode, serial_of
from iostall.checkpoint.store.survey import Survey, survey
from iostall.errors import CheckpointError, DamageError
from iostall.units import format_duration

_PATIENCE_SECONDS = 15.0  # for shared storage, where the local disks have something to offer


class IncompleteError(CheckpointError):
    """It never reached shared storage, and some of its nodes are gone. That is no damage."""


@dataclass(frozen=True)
class Candidate:
    name: str
    is_shared: bool
    holders: list[int]  # one rank of each node that has it


class Finder:
    """All ranks make the same calls, and get the same answers and errors."""

    def __init__(
        self, store: LocalStore, destination: Path, peers: Peers, threads: Threads, timeout_seconds: float
    ) -> None:
        self._store, self._destination, self._peers, self._threads = store, destination, peers, threads
        self._timeout_seconds = timeout_seconds
        # The checkpoint and the file that were read ahead into each block.
        self._in_memory: weakref.WeakKeyDictionary[Block, tuple[str, str]] = weakref.WeakKeyDictionary()
        self.notes: list[str] = []  # on damage that another copy made up for

    def candidates(self, leads_node: bool, meanwhile: Callable[[], None]) -> tuple[list[Candidate], Survey]:
        """Newest first. ``meanwhile`` runs while shared storage is asked."""
        store, peers = self._store, self._peers
        # The marks are read before the survey, so one that arrives meanwhile is not taken for deleted.
        sealed = store.sealed() if leads_node else []
        were_durable = {one.name for one in sealed if one.has(DURABLE)}
        nodes = peers.together(lambda: (bool(sealed), store.mount))
        seconds = self._timeout_seconds
        if any(has_checkpoints for has_checkpoints, _ in nodes):
            seconds = min(seconds, _PATIENCE_SECONDS)
        mount = next(filter(None, (mount for _, mount in nodes)), None)
        asking = self._threads.submit(lambda: None if peers.rank else survey(self._destination, mount, seconds))
        self._in_memory.clear()
        peers.together(meanwhile)
        found: Survey = peers.from_rank(0, asking.result)
        local = peers.together(
            lambda: {one.name: self._belongs(one, one.name in were_durable, found) for one in sealed}
        )
        if found.mount and leads_node:
            with contextlib.suppress(OSError):
                store.remember_mount(found.mount)
        rejected = {name for own in local for name, belongs in own.items() if not belongs}
        names = ({name for own in local for name in own} - rejected) | set(found.complete)
        return [
            Candidate(name, name in found.complete, [rank for rank, own in enumerate(local) if name in own])
            for name in sorted(names, key=serial_of, reverse=True)
        ], found

    def _belongs(self, checkpoint: LocalCheckpoint, was_durable: bool, found: Survey) -> bool:
        """Shared storage decides. The answer is kept in a mark, for a restart during an outage."""
        if found.problem and not found.is_removed:
            return not checkpoint.has(STALE) and not checkpoint.has(REFUSED)
        if checkpoint.name in found.complete:
            belongs = True
        elif was_durable or checkpoint.name == found.pointed or checkpoint.has(REFUSED):
            belongs = False
        else:
            belongs = not self._is_of_another_run(checkpoint, found)
        with contextlib.suppress(OSError):
            if belongs:
                checkpoint.unmark(STALE)
            elif not checkpoint.has(STALE):
                checkpoint.mark(STALE)
        return belongs

    def _is_of_another_run(self, checkpoint: LocalCheckpoint, found: Survey) -> bool:
        names = found.complete if found.mount else None
        try:
            return bool(
                lineage.other_run_reason(self._store, checkpoint, self._destination, found.claims, names)
                or lineage.too_late_reason(checkpoint.manifest, self._destination, found.claims)
            )
        except (DamageError, FileNotFoundError):  # another node's manifest may tell, and else the restore reports it
            return False

    def manifest(self, candidate: Candidate) -> Manifest:
        problem = ""
        sources = [(rank, self._store.root) for rank in candidate.holders] + [
            (0, self._destination)
        ] * candidate.is_shared
        for rank, folder in sources:
            path = folder / candidate.name / MANIFEST
            data = self._peers.from_rank(rank, partial(self._read, path))
            with contextlib.suppress(DamageError):
                if (manifest := decode(data, path)).kind != FOLDER:
                    return manifest
            problem = f"its {MANIFEST} is missing or damaged"
        raise DamageError(problem)

    def read_ahead(self, lend: Callable[[list[int]], list[Block]]) -> None:
        """This rank's files of the newest local checkpoint, which is most often the one to restore."""
        for checkpoint in self._store.sealed()[-1:]:
            with contextlib.suppress(DamageError, OSError):
                if (manifest := checkpoint.manifest).kind == STATE and self._has_node_to_itself(manifest):
                    names = manifest.ranks[self._peers.rank]
                    for number, block in enumerate(lend([manifest.files[name].size_bytes for name in names])):
                        if self.read_file(checkpoint.data / names[number], manifest, block, []):
                            self._in_memory[block] = (checkpoint.name, names[number])

    def _has_node_to_itself(self, manifest: Manifest) -> bool:
        """Ranks that share a node first agree on who reads each replica."""
        return len(manifest.ranks) == manifest.nodes == self._peers.size

    def fetch(self, candidate: Candidate, manifest: Manifest, names: list[str], blocks: list[Block]) -> None:
        """Each is checked against its checksum."""
        peers, local, damage = self._peers, self._store.checkpoint(candidate.name).data, list[str]()
        wanted = {
            number: name
            for number, name in enumerate(names)
            if self._in_memory.get(blocks[number]) != (candidate.name, name)
        }
        self._in_memory.clear()

        def try_folder(folder: Path) -> None:
            for number, name in list(wanted.items()):
                if self.read_file(folder / name, manifest, blocks[number], damage):
                    del wanted[number]

        peers.together(lambda: try_folder(local))
        if len(candidate.holders) and peers.size > 1:
            self._swap(candidate, manifest, wanted, blocks, damage)
        peers.on(candidate.is_shared, lambda: try_folder(self._destination / candidate.name))
        outcomes = peers.gather((list(wanted.values()), damage))
        missing, damage = ([one for outcome in outcomes for one in outcome[side]] for side in (0, 1))
        if missing and (damage or candidate.is_shared):
            raise DamageError(damage[-1] if damage else f"{missing[0]} is missing")
        if missing:
            raise IncompleteError(f"it was not flushed, and none of these nodes has {missing[0]}")
        self.notes += damage[:1]

    def read_file(self, path: Path, manifest: Manifest, block: Block, damage: list[str]) -> bool:
        try:
            block.read(path, manifest.files[path.name], self._threads, self._timeout_seconds)
        except HangError:
            raise self._hung(path) from None
        except FileNotFoundError:
            return False
        except (DamageError, OSError) as error:
            if isinstance(error, OSError) and not path.is_relative_to(self._store.root):
                raise  # the storage is in trouble, which says nothing about the checkpoint
            damage.append(str(error))
            return False
        return True

    def _swap(
        self, candidate: Candidate, manifest: Manifest, wanted: dict[int, str], blocks: list[Block], damage: list[str]
    ) -> None:
        """Transfers go in one order that all ranks know, so none can wait for another in a circle."""
        peers, local = self._peers, self._store.checkpoint(candidate.name).data
        if not any(peers.gather(bool(wanted))):
            return
        offers = peers.gather({path.name for path in local.glob("*")} if peers.rank in candidate.holders else set())
        tried: set[tuple[int, int, int]] = set()
        while transfers := [
            (givers[(taker + number) % len(givers)], taker, number, name)
            for taker, needs in enumerate(peers.gather(dict(wanted)))
            for number, name in needs.items()
            if (
                givers := [
                    one
                    for one in candidate.holders
                    if one != taker and name in offers[one] and (one, taker, number) not in tried
                ]
            )
        ]:
            for giver, taker, number, name in transfers:
                tried.add((giver, taker, number))
                if peers.rank == giver:
                    self.read_file(local / name, manifest, block := Block(manifest.files[name].size_bytes), damage)
                    peers.send(block.tensor, taker)
                elif peers.rank == taker:
                    peers.receive(blocks[number].tensor, giver)
                    if blocks[number].digest(self._threads) == manifest.files[name].digest:
                        del wanted[number]

    def _read(self, path: Path) -> bytes:
        try:
            return bytes(self._threads.submit(path.read_bytes).result(self._timeout_seconds))
        except HangError:
            raise self._hung(path) from None
        except FileNotFoundError:
            return b""

    def _hung(self, path: Path) -> CheckpointError:
        return CheckpointError(f"{path} has not answered for {format_duration(self._timeout_seconds)}")
