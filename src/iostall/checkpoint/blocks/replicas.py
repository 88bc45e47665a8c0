"""Finds the blocks that several ranks of a node hold alike, so that the node keeps only one copy of each.

Nothing is assumed from DDP or any other wrapper: ranks compare checksums of their tensors at every save. A GPU computes
its checksums itself, in a small part of the time that a copy to the host would take.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from iostall.checkpoint.state.objects import as_bytes

_CHUNK_WORDS = 2 << 20  # a GPU needs 16 bytes for each while it computes a checksum


class Holder(NamedTuple):
    rank: int
    block: int


def assign_holders(node_of: Sequence[Hashable], blocks: list[list[tuple[int, str | None]]]) -> list[list[Holder]]:
    """For each block of each rank, given its size and what identifies its content: the rank that keeps it in memory.

    The ranks of a node share the replicas evenly. A block without an identity stays with its own rank.
    """
    copies: dict[tuple[Hashable, str], list[Holder]] = {}
    for rank, own in enumerate(blocks):
        for number, (_, identity) in enumerate(own):
            if identity is not None:
                copies.setdefault((node_of[rank], identity), []).append(Holder(rank, number))
    holders = [[Holder(rank, number) for number in range(len(own))] for rank, own in enumerate(blocks)]
    held_bytes = Counter[int]()
    for alike in copies.values():
        chosen = min(alike, key=lambda holder: held_bytes[holder.rank])
        held_bytes[chosen.rank] += blocks[chosen.rank][chosen.block][0]
        for rank, number in alike:
            holders[rank][number] = chosen
    return holders


def growth_bytes(
    blocks: Sequence[Sequence[tuple[int, str | None]]], holders: list[list[Holder]], held_bytes: list[int]
) -> list[int]:
    """For each rank, the memory that it needs for the blocks assigned to it, less what it holds already."""
    growth = []
    for rank, own in enumerate(blocks):
        sizes = [size for number, (size, _) in enumerate(own) if holders[rank][number] == (rank, number)]
        growth.append(sum(sizes) - held_bytes[rank])
    return growth


def fingerprint(form: str, tensors: list[Any], weights: dict[Any, Any]) -> str:
    """Of a block's form and tensors. ``weights`` caches those of each device."""
    running = xxhash.xxh3_128(form.encode())
    sums: dict[Any, list[Any]] = {}
    for tensor in tensors:
        if tensor.is_cpu:
            running.update(as_bytes(tensor).numpy())
        else:
            sums.setdefault(tensor.device, []).extend(weighted_sums(tensor, weights))
    for own in sums.values():
        running.update(torch.stack(own).cpu().numpy())
    return running.hexdigest()


def weighted_sums(tensor: Any, weights: dict[Any, Any]) -> list[Any]:
    """A multilinear hash of each chunk: words of 32 bits, times random weights of 64, summed modulo 2**64.

    Two different chunks have the same sum with a chance of 2**-32 at worst, and of about 2**-64 for real weights.
    """
    if tensor.device not in weights:
        generator = torch.Generator(tensor.device).manual_seed(0)
        halves = torch.randint(
            -(2**31), 2**31, (2 * _CHUNK_WORDS,), generator=generator, dtype=torch.int32, device=tensor.device
        )
        weights[tensor.device] = halves.view(torch.int64)
    words = as_bytes(tensor)
    for word in (torch.int32, torch.int16):
        if words.numel() % word.itemsize == 0 and words.storage_offset() % word.itemsize == 0:
            words = words.view(word)
            break
    return [(chunk * weights[tensor.device][: len(chunk)]).sum() for chunk in words.split(_CHUNK_WORDS)]
