"""Where each leaf of one rank's state lies in its files.

Block 0 holds the index, the values and all else that is small and may differ between ranks. The other blocks hold
tensors, grouped so that replicas come out as equal files. Equal files are stored once, whatever made them equal.
"""

import math
import pickle
import struct
from collections import Counter
from typing import Any, NamedTuple

import torch

from iostall.checkpoint import framing
from iostall.checkpoint.buffers import Block
from iostall.checkpoint.flatten import KeyPath, Leaf
from iostall.durable import ALIGNMENT_BYTES

_HEADER = struct.Struct("<QQ")  # of block 0: the index's offset and length
_ITEM_ALIGNMENT = 64
_SMALL_TENSOR_BYTES, _SMALL_ENTRY_BYTES = 64 << 10, 1 << 20
_SMALLEST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 4 << 20, 256 << 20
Shape = tuple[int, ...]


class Item(NamedTuple):
    """Stored as a plain tuple, so fields may only be added at the end."""

    key: str
    path: KeyPath
    block: int
    offset: int
    length: int
    data_offset: int | None  # of a tensor's raw bytes. Else the item is read by torch.load
    dtype: Any  # None for a value
    shape: Shape
    shard: tuple[Shape, Shape] | None  # its offsets in a whole of this shape
    placements: Any
    is_listed: bool  # in DCP's metadata, which has no place for an empty dict

    @property
    def whole_shape(self) -> Shape:
        return self.shard[1] if self.shard else self.shape

    def read(self, blocks: list[Block]) -> Any:
        """A tensor comes as a view of its block."""
        if self.data_offset is None:
            return framing.deserialized(blocks[self.block].bytes[self.offset : self.offset + self.length])
        size_bytes = math.prod(self.shape) * self.dtype.itemsize
        return (
            blocks[self.block]
            .tensor[self.data_offset : self.data_offset + size_bytes]
            .view(self.dtype)
            .view(self.shape)
        )


class Layout:
    """``blobs`` holds the leaves that have no frame, serialized. ``twins`` has the first leaf that each is tied to."""

    def __init__(
        self, leaves: list[Leaf], placements: list[Any], blobs: dict[int, bytes], twins: list[int], nodes: int
    ) -> None:
        self.items: list[Item] = []
        self._ends, self._open = [_HEADER.size], {"own": 0}
        sizes = [0 if number in blobs else leaf.value.nbytes for number, leaf in enumerate(leaves)]
        by_entry = Counter[Any]()
        for leaf, size in zip(leaves, sizes, strict=True):
            by_entry[leaf.path[0]] += size
        whole_bytes = sum(size for leaf, size in zip(leaves, sizes, strict=True) if not leaf.shard)
        # So that every node gets a share of the replicas to flush.
        limit = min(max(whole_bytes // (4 * nodes), _SMALLEST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES)
        for number, leaf in enumerate(leaves):
            if twins[number] != number:
                self.items.append(self.items[twins[number]]._replace(key=leaf.key, path=leaf.path))
                continue
            is_tensor = isinstance(leaf.value, torch.Tensor)
            dtype, shape = (leaf.value.dtype, tuple(leaf.value.shape)) if is_tensor else (None, ())
            if number in blobs:
                before, length = None, len(blobs[number]) if is_tensor else 2 * len(blobs[number])
            else:
                before, after = map(len, framing.frame(dtype, shape))
                length = before + sizes[number] + after
            if number in blobs or by_entry[leaf.path[0]] < _SMALL_ENTRY_BYTES:
                block, offset = self._place("own", length, math.inf)
            elif leaf.shard:
                block, offset = self._place("shards", length, _LARGEST_BLOCK_BYTES)
            else:
                block, offset = self._place("small" if sizes[number] < _SMALL_TENSOR_BYTES else "large", length, limit)
            data_offset, is_listed = before and offset + before, is_tensor or not isinstance(leaf.value, dict)
            self.items.append(
                Item(
                    leaf.key,
                    leaf.path,
                    block,
                    offset,
                    length,
                    data_offset,
                    dtype,
                    shape,
                    leaf.shard,
                    placements[number],
                    is_listed,
                )
            )
        self.index = pickle.dumps(list(map(tuple, self.items)), protocol=4)
        self._index_offset = self._place("own", len(self.index), math.inf)[1]
        self.block_sizes = [_rounded(end, ALIGNMENT_BYTES) for end in self._ends]

    def imprint(self, blocks: list[Block]) -> None:
        """All that stays the same from save to save. Gaps are zeroed, or equal states would give unequal files."""
        ends = [_HEADER.size] + [0] * (len(blocks) - 1)
        for item in self.items:
            memory, end = blocks[item.block].bytes, item.offset + item.length
            if item.offset >= ends[item.block]:
                memory[ends[item.block] : item.offset], ends[item.block] = bytes(item.offset - ends[item.block]), end
                if item.data_offset:
                    before, after = framing.frame(item.dtype, item.shape)
                    memory[item.offset : item.data_offset], memory[end - len(after) : end] = before, after
        for block, end in zip(blocks, ends, strict=True):
            block.tensor[end:].zero_()
        _HEADER.pack_into(blocks[0].bytes, 0, self._index_offset, len(self.index))
        blocks[0].bytes[self._index_offset : self._index_offset + len(self.index)] = self.index

    def _place(self, stream: str, length: int, limit: float) -> tuple[int, int]:
        block = self._open.get(stream)
        if block is None or self._ends[block] + length > limit:
            block = self._open[stream] = len(self._ends)
            self._ends.append(0)
        offset = _rounded(self._ends[block], _ITEM_ALIGNMENT)
        self._ends[block] = offset + length
        return block, offset


def items_in(first_block: Block) -> list[Item]:
    offset, length = _HEADER.unpack_from(first_block.bytes)
    return decode_index(first_block.bytes[offset : offset + length])


def decode_index(index: bytes | memoryview) -> list[Item]:
    return [Item(*fields[: len(Item._fields)]) for fields in pickle.loads(index)]


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
