"""Reads each rank's files into memory for a restore. A file that several ranks of a node need is read and held once."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable

from iostall.checkpoint.blocks import memory, replicas
from iostall.checkpoint.blocks.buffers import Block, Threads
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.save.snapshot import Snapshot
from iostall.checkpoint.store.manifest import Manifest
from iostall.system.memory_file import memory_file

Fetch = Callable[[list[str], list[Block]], None]  # all ranks call it together, each with its own files


def read_files(
    names: list[str], manifest: Manifest, fetch: Fetch, node_id: str, peers: Peers, snapshot: Snapshot, threads: Threads
) -> list[Block]:
    """All ranks call it, each with the names of its own files."""
    reports = peers.together(lambda: (node_id, names, snapshot.held_bytes, memory.read_limits()))
    node_ids = [node for node, _, _, _ in reports]
    node_of = [node_ids.index(node) for node in node_ids]
    wanted = [[(manifest.files[name].size_bytes, name) for name in own] for _, own, _, _ in reports]
    holders = replicas.assign_holders(node_of, wanted)  # type: ignore[arg-type]
    growth_bytes = replicas.growth_bytes(wanted, holders, [held_bytes for _, _, held_bytes, _ in reports])
    memory.refuse_shortage(node_of, growth_bytes, [limits for _, _, _, limits in reports])

    users = Counter(holder for own in holders for holder in own)
    own_holders = holders[peers.rank]
    to_read = [number for number, holder in enumerate(own_holders) if holder == (peers.rank, number)]
    private = [number for number in to_read if users[own_holders[number]] == 1]
    blocks: dict[int, Block] = {}
    paths: dict[int, str] = {}
    with contextlib.ExitStack() as descriptors:

        def allocate() -> dict[int, str]:
            lent = snapshot.lend([manifest.files[names[number]].size_bytes for number in private])
            blocks.update(zip(private, lent, strict=True))
            for number in to_read:
                if number not in blocks:
                    descriptor = memory_file("iostall-restore")
                    descriptors.callback(os.close, descriptor)
                    os.ftruncate(descriptor, manifest.files[names[number]].size_bytes)
                    blocks[number] = Block(manifest.files[names[number]].size_bytes, descriptor)
                    paths[number] = f"/proc/{os.getpid()}/fd/{descriptor}"
            return paths

        paths_by_rank = peers.together(allocate)
        fetch([names[number] for number in to_read], [blocks[number] for number in to_read])

        def attach() -> bool:
            for number, holder in enumerate(own_holders):
                if number not in blocks:
                    block = _attach(paths_by_rank[holder.rank][holder.block], names[number], manifest, threads)
                    if block:
                        blocks[number] = block
            return len(blocks) == len(names)

        is_complete = all(peers.together(attach))
    if not is_complete:  # ranks in separate containers cannot see each other's memory
        missing = [number for number in range(len(names)) if number not in blocks]
        blocks.update({number: Block(manifest.files[names[number]].size_bytes) for number in missing})
        fetch([names[number] for number in missing], [blocks[number] for number in missing])
    return [blocks[number] for number in range(len(names))]


def _attach(path: str, name: str, manifest: Manifest, threads: Threads) -> Block | None:
    """In another namespace the path leads to some other process, so the content is checked."""
    entry = manifest.files[name]
    try:
        if not os.readlink(path).startswith("/memfd:iostall-restore") or os.stat(path).st_size != entry.size_bytes:
            return None
        with open(path, "r+b") as file:
            block = Block(entry.size_bytes, file.fileno())
    except OSError:
        return None
    return block if block.digest(threads) == entry.digest else None
