"""Reads one chosen checkpoint into the job's state, on all ranks together."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from iostall.checkpoint.applying import Application, Stored
from iostall.checkpoint.buffers import Threads
from iostall.checkpoint.finding import Candidate, Finder, IncompleteError
from iostall.checkpoint.flatten import is_sharded, plain_name, unwrapped
from iostall.checkpoint.layout import items_in
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.snapshot import Snapshot, shard_of
from iostall.checkpoint.store.link import Link
from iostall.checkpoint.store.local import READY, LocalStore
from iostall.checkpoint.store.manifest import DCP, Manifest
from iostall.errors import CheckpointError


@dataclass(frozen=True, kw_only=True)
class Wish:
    state: MutableMapping[Any, Any]
    step: int | None = None
    label: str | None = None  # then the state is filled with everything, and every rank gets that of rank 0


class Loader:
    def __init__(
        self,
        store: LocalStore,
        destination: Path,
        peers: Peers,
        threads: Threads,
        snapshot: Snapshot,
        link: Link,
        finder: Finder,
        timeout_seconds: float,
    ) -> None:
        self._store = store
        self._destination = destination
        self._peers = peers
        self._threads = threads
        self._snapshot = snapshot
        self._link = link
        self._finder = finder
        self._timeout_seconds = timeout_seconds

    def load(self, candidate: Candidate, manifest: Manifest, wish: Wish, nodes: int) -> None:
        peers, own = self._peers, 0 if wish.label else self._peers.rank
        is_same = manifest.kind != DCP and (len(manifest.ranks) == peers.size or bool(wish.label))
        per_rank: set[str] = set()
        if is_same:
            names = manifest.ranks[own]
            peers.together(lambda: len(self._snapshot.lend([manifest.files[name].size_bytes for name in names])))
            blocks = self._snapshot.blocks
            self._finder.fetch(candidate, manifest, names, blocks)
            stored = [Stored(item, partial(item.read, blocks)) for item in items_in(blocks[0])]
        else:
            stored, per_rank = self._inspect(candidate, manifest, nodes)
        applications: list[Application] = []
        direct: list[tuple[Stored, Any]] = []
        moved: list[tuple[Stored, Any]] = []

        def plan() -> bool:
            wanted = {str(key) for key in wish.state}
            keys = [one.item.key for one in stored if one.item.key in per_rank and str(one.item.path[0]) in wanted]
            if odd := _beyond_buffers(keys, wish.state):
                raise CheckpointError(
                    f"{odd[0]} cannot be restored: each of the {len(manifest.ranks)} ranks that saved it had its own; "
                    f"leave it out of the state to load on {peers.size}"
                )
            applications.append(Application(wish.state, stored, everything=bool(wish.label)))
            for pair in applications[0].fills:
                (direct if is_same and _fits(*pair) else moved).append(pair)
            _refuse_aliases(direct)
            return bool(moved)

        if any(peers.together(plan)) and is_same:
            self._inspect(candidate, manifest, nodes)

        def apply() -> None:
            with torch.no_grad():
                for one, target in direct:
                    (target.to_local() if is_sharded(target) else target).copy_(one.read())
            if moved:
                from iostall.checkpoint import resharding

                resharding.fill(self._folder(candidate, manifest, nodes), moved, self._threads, self._timeout_seconds)
            applications[0].finish()
            local = self._store.checkpoint(candidate.name)
            if peers.rank in candidate.holders and len(candidate.holders) == manifest.nodes and not local.has(READY):
                local.mark(READY)  # its trainer died just before it could say so

        peers.together(apply)

    def _inspect(self, candidate: Candidate, manifest: Manifest, nodes: int) -> tuple[list[Stored], set[str]]:
        from iostall.checkpoint import resharding  # DCP takes a second to import

        if not candidate.is_shared and not manifest.nodes == nodes == 1:
            if len(candidate.holders) < manifest.nodes:
                raise IncompleteError("it was not flushed, and some of its nodes are gone")
            self._peers.on(self._peers.rank in candidate.holders, partial(self._flush, manifest))
        return resharding.inspect(self._folder(candidate, manifest, nodes), manifest, self._finder, self._peers)

    def _folder(self, candidate: Candidate, manifest: Manifest, nodes: int) -> Path:
        """One that holds all files, and that all ranks see."""
        if not candidate.is_shared and manifest.nodes == nodes == 1:
            return self._store.checkpoint(candidate.name).data
        return self._destination / candidate.name

    def _flush(self, manifest: Manifest) -> None:
        """Only shared storage can serve another sharding."""
        self._store.checkpoint(manifest.name).mark(READY)
        with self._link.hurried():
            self._link.await_durable(manifest.name, manifest.pinned, self._timeout_seconds)


def _fits(stored: Stored, target: Any) -> bool:
    if not is_sharded(target):
        return stored.item.shape == tuple(target.shape)
    return stored.item.shard == shard_of(target) and stored.item.shape == tuple(target.to_local().shape)


def _refuse_aliases(fills: list[tuple[Stored, Any]]) -> None:
    first_of: dict[object, Stored] = {}
    for one, target in fills:
        if not is_sharded(target) and target.numel():
            first = first_of.setdefault((target.data_ptr(), target.shape, target.stride(), target.dtype), one)
            if (first.item.block, first.item.offset) != (one.item.block, one.item.offset) and not torch.equal(
                *(stored.read().reshape(-1).view(torch.uint8) for stored in (first, one))
            ):
                raise CheckpointError(
                    f"{one.item.key} cannot be restored: it shares its memory with {first.item.key}, and they differed"
                )


def _beyond_buffers(keys: list[str], state: MutableMapping[Any, Any]) -> list[str]:
    """DDP lets a module's buffers drift within a step, and then gives every rank those of rank 0. So does this."""
    modules = {name: unwrapped(one) for name, one in state.items() if isinstance(one, torch.nn.Module)}
    buffers = {f"{name}.{plain_name(own)}" for name, module in modules.items() for own, _ in module.named_buffers()}
    return [key for key in keys if key not in buffers]
