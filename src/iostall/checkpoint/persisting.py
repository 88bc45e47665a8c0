"""From the ranks' snapshots to a checkpoint on every node's disk. It runs in the background, on all ranks in step."""

import contextlib
import os
from collections import Counter

from iostall.checkpoint.buffers import Block, Threads
from iostall.checkpoint.layout import Layout
from iostall.checkpoint.metadata import build_metadata
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.snapshot import Snapshot
from iostall.checkpoint.store import digest, local_retention
from iostall.checkpoint.store.local import READY, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import METADATA, Entry, Manifest, Order
from iostall.durable import write_atomically
from iostall.errors import CheckpointError


class Persister:
    def __init__(self, store: LocalStore, peers: Peers, threads: Threads) -> None:
        self._store, self._peers, self._threads = store, peers, threads
        hellos = peers.together(lambda: (store.node_id, os.urandom(6).hex()))
        numbers = {node: number for number, node in enumerate(dict.fromkeys(node for node, _ in hellos))}
        self.node_of, self._run = [numbers[node] for node, _ in hellos], hellos[0][1]
        self.nodes, self._node = len(numbers), self.node_of[peers.rank]
        self.leads_node = self.node_of.index(self._node) == peers.rank
        self.base: str | None = None  # the last one that was saved or restored, which stays until the next is whole
        self._layout: Layout | None = None
        self._indices: list[bytes] = []
        self._metadata: tuple[list[list[str]], bytes] = ([], b"")

    def persist(self, order: Order, snapshot: Snapshot) -> None:
        layout = snapshot.layout
        assert layout
        blocks = snapshot.blocks
        peers, checkpoint = self._peers, self._store.checkpoint(order.name)
        is_new, self._layout = layout is not self._layout, None
        try:
            reports = peers.together(lambda: (is_new, [(block.digest(self._threads), len(block)) for block in blocks]))
            if any(new for new, _ in reports):
                self._indices, self._metadata = peers.collect(layout.index), ([], b"")
            self._layout = layout
            files, ranks, writers = self._assign([contents for _, contents in reports])
            files[METADATA], kept = peers.from_rank(0, lambda: self._decide(ranks))
            manifest = Manifest(**vars(order), run=self._run, nodes=self.nodes, files=files, ranks=ranks)
            peers.on(self.leads_node, lambda: local_retention.make_room(self._store, checkpoint, kept, self._node))
            own = {
                name: block
                for name, block in zip(ranks[peers.rank], blocks, strict=True)
                if writers[name] == peers.rank
            }
            peers.together(lambda: self._write(checkpoint, own))
            peers.on(self.leads_node, lambda: checkpoint.seal(manifest))
        except CheckpointError:
            if self.leads_node:
                with contextlib.suppress(OSError):
                    checkpoint.remove()
            raise
        self.base = order.name
        peers.on(peers.rank == 0, lambda: checkpoint.mark(READY))

    def _assign(
        self, contents: list[list[tuple[str, int]]]
    ) -> tuple[dict[str, Entry], list[list[str]], dict[str, int]]:
        """Each distinct file is flushed by one node, and kept on the disk of every node that holds it."""
        names: dict[tuple[str, int], str] = {}
        holders: dict[tuple[str, int], list[int]] = {}
        for rank, blocks in enumerate(contents):
            for number, content in enumerate(blocks):
                names.setdefault(content, f"__{rank}_{number}.distcp")
                holders.setdefault(content, []).append(rank)
        files, writers, to_flush, to_write = {}, {}, Counter[int](), Counter[int]()
        for content in sorted(names, key=lambda content: (len(holders[content]), -content[1])):
            node = min((self.node_of[rank] for rank in holders[content]), key=to_flush.__getitem__)
            files[names[content]] = Entry(content[1], content[0], node)
            to_flush[node] += content[1]
            if near := [rank for rank in holders[content] if self.node_of[rank] == self._node]:
                writers[names[content]] = writer = min(near, key=to_write.__getitem__)
                to_write[writer] += content[1]
        return files, [[names[content] for content in blocks] for blocks in contents], writers

    def _decide(self, ranks: list[list[str]]) -> tuple[Entry, set[str]]:
        """Rank 0 chooses for all nodes which earlier checkpoints stay, so none drops what node 0 may yet name."""
        if self._metadata[0] != ranks:
            self._metadata = (ranks, build_metadata(self._indices, ranks))
        kept = local_retention.choose_kept(self._store, self.base)
        return Entry(len(self._metadata[1]), digest.of_bytes(self._metadata[1]), 0), kept

    def _write(self, checkpoint: LocalCheckpoint, blocks: dict[str, Block]) -> None:
        try:
            for name, block in blocks.items():
                block.write(checkpoint.data / name, self._threads)
            if not self._peers.rank:
                write_atomically(checkpoint.data / METADATA, self._metadata[1])
        except OSError as error:
            raise CheckpointError(f"cannot write to {checkpoint.data}: {error.strerror}") from error
