"""Restores a checkpoint that was saved with other ranks or another sharding. DCP's own reader moves the tensors."""

import warnings
from concurrent.futures import TimeoutError as HangError
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from iostall.checkpoint import framing
from iostall.checkpoint.applying import Stored
from iostall.checkpoint.buffers import Block, Threads
from iostall.checkpoint.finding import Finder
from iostall.checkpoint.layout import Item, items_in
from iostall.checkpoint.peers import Peers
from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import METADATA, Manifest
from iostall.errors import CheckpointError, DamageError
from iostall.units import format_duration

# By key: the item, its bytes if it is a value, and the checksums that the saved ranks have for it.
Found = dict[str, tuple[Item, bytes, set[str]]]


def inspect(folder: Path, manifest: Manifest, finder: Finder, peers: Peers) -> tuple[list[Stored], set[str]]:
    """The ranks share the reading of every byte. Also returns the keys that differed from rank to rank."""
    outcomes = peers.together(lambda: _inspect_share(folder, manifest, finder, peers))
    if damage := [problem for _, problems in outcomes for problem in problems]:
        raise DamageError(damage[0])
    found: Found = {}
    for share, _ in outcomes:
        for key, (item, data, digests) in share.items():
            found.setdefault(key, (item, data, set()))[2].update(digests)
    stored = [Stored(item, partial(framing.deserialized, memoryview(data))) for item, data, _ in found.values()]
    return stored, {key for key, (_, _, digests) in found.items() if len(digests) > 1}


def load_alone(state: dict[str, Any], folder: Path) -> None:
    """With stock DCP, and without the other ranks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it runs alone, or that the older call is deprecated
        if "no_dist" in signature(dcp.load).parameters:
            dcp.load(state, checkpoint_id=folder, no_dist=True)
        else:  # as in PyTorch 2.4
            dcp.load_state_dict(state, dcp.FileSystemReader(folder), no_dist=True)


def fill(folder: Path, fills: list[tuple[Stored, Any]], threads: Threads, timeout_seconds: float) -> None:
    state = {stored.item.key: target for stored, target in fills}
    try:
        threads.submit(partial(load_alone, state, folder)).result(timeout_seconds)
    except HangError:
        raise CheckpointError(f"{folder} was not read within {format_duration(timeout_seconds)}") from None
    except dcp.CheckpointException as error:  # which is no Exception
        raise CheckpointError(f"cannot read {folder}: {next(iter(error.failures.values()))[0]!r}") from error


def _inspect_share(folder: Path, manifest: Manifest, finder: Finder, peers: Peers) -> tuple[Found, list[str]]:
    found: Found = {}
    damage, seen = list[str](), set[str]()

    def read(name: str) -> Block | None:
        seen.add(name)
        if finder.read_file(folder / name, manifest, block := Block(manifest.files[name].size_bytes), damage):
            return block
        damage.append(f"{folder / name} is missing")
        return None

    if not peers.rank:
        read(METADATA)
    for names in dict.fromkeys(map(tuple, manifest.ranks[peers.rank :: peers.size])):
        if (first := read(names[0])) is None:
            break
        items = items_in(first)
        for number, name in enumerate(names):
            own = [item for item in items if item.block == number]
            if number and name in seen and all(item.key in found for item in own):
                continue
            if (block := read(name) if number else first) is None:
                return found, damage
            for item in own:
                data = block.bytes[item.offset : item.offset + item.length]
                digests = found.setdefault(item.key, (item, bytes(data) if item.dtype is None else b"", set()))[2]
                if not item.shard:
                    digests.add(digest.of_bytes(data if item.data_offset else bytes(data).rstrip(b"\0")))
    return found, damage
