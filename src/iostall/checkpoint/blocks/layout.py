"""Where each leaf of one rank's state lies in its files.

Block 0 holds the index, the values and all else that is small and may differ between ranks. The other blocks hold
tensors, grouped so that replicas come out as equal files. Equal files are stored once, whatever made them equal.
"""

import io
import math
import pickle
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from iostall.checkpoint.blocks import framing
from iostall.checkpoint.blocks.buffers import Block
from iostall.checkpoint.state import pickling
from iostall.checkpoint.state.flatten import KeyPath, Leaf, Note
from iostall.checkpoint.state.objects import is_sharded, shard_of
from iostall.checkpoint.store import digest
from iostall.system.durable import ALIGNMENT_BYTES

OWN = "own"  # block 0
SHARDS = "shards"
SMALL = "small"  # tensors that are not sharded
LARGE = "large"
_HEADER = struct.Struct("<QQ")  # of block 0: the index's offset and length
_ITEM_ALIGNMENT = 64
_SMALL_TENSOR_BYTES = 64 << 10
_SMALL_ENTRY_BYTES = 1 << 20
_SMALLEST_BLOCK_BYTES = 4 << 20
_LARGEST_BLOCK_BYTES = 256 << 20
Shape = tuple[int, ...]


class MeshForm(NamedTuple):
    """A DeviceMesh without its process groups. It is stored as a plain tuple."""

    dimension_names: tuple[str, ...] | None
    shape: Shape
    ranks: tuple[int, ...]


def describe_mesh(mesh: Any) -> MeshForm:
    names = mesh.mesh_dim_names
    return MeshForm(tuple(names) if names else None, tuple(mesh.mesh.shape), tuple(mesh.mesh.flatten().tolist()))


class Item(NamedTuple):
    """Stored as a plain tuple, so fields may only be added at the end, with a default."""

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
    notes: tuple[Note, ...] = ()
    mesh: tuple[Any, ...] | None = None  # of a DTensor, as a MeshForm
    is_broadcast: bool | None = None  # DDP gives all ranks that of rank 0. None where the index does not say

    @property
    def whole_shape(self) -> Shape:
        return self.shard[1] if self.shard else self.shape

    def read(self, blocks: Sequence[Block | None], weights_only: bool | None = False) -> Any:
        """A tensor comes as a view of its block."""
        block = blocks[self.block]
        assert block
        if self.data_offset is None:
            return pickling.deserialize(self.bytes_in(block), weights_only)
        size_bytes = math.prod(self.shape) * self.dtype.itemsize
        return block.tensor[self.data_offset : self.data_offset + size_bytes].view(self.dtype).view(self.shape)

    def bytes_in(self, block: Block) -> memoryview:
        return block.bytes[self.offset : self.offset + self.length]


@dataclass(kw_only=True)
class Part:
    """A leaf as it will be stored."""

    leaf: Leaf
    tensor: Any = None  # the part of a tensor that this rank holds
    data: bytes | None = None  # a value, or a tensor that has no frame, serialized
    twin: int  # the number of the first part that is the same view of the same memory

    @property
    def raw_bytes(self) -> int:
        return int(self.tensor.nbytes) if self.data is None else 0


class Layout:
    def __init__(self, parts: list[Part], broadcast: set[int], nodes: int) -> None:
        """``broadcast`` has the numbers of the parts that are buffers which DDP broadcasts."""
        self.items: list[Item] = []
        self.streams = [OWN]  # of each block
        self._ends = [_HEADER.size]
        self._open_blocks = {OWN: 0}
        self._meshes: dict[int, tuple[Any, ...]] = {}
        self._entry_bytes = Counter[Any]()
        for part in parts:
            self._entry_bytes[part.leaf.path[0]] += part.raw_bytes
        whole_bytes = sum(part.raw_bytes for part in parts if not (part.leaf.shard or is_sharded(part.leaf.value)))
        # So that every node gets a share of the replicas to flush.
        self._block_bytes = min(max(whole_bytes // (4 * nodes), _SMALLEST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES)
        for number, part in enumerate(parts):
            leaf = part.leaf
            item = self._new_item(part) if part.twin == number else self.items[part.twin]
            own = {"key": leaf.key, "path": leaf.path, "notes": leaf.notes, "is_broadcast": number in broadcast}
            self.items.append(item._replace(**own))  # type: ignore[arg-type]
        self.index = pickle.dumps(list(map(tuple, self.items)), protocol=4)
        self._index_offset = self._place(OWN, len(self.index), math.inf)[1]
        self.block_sizes = [_rounded(end, ALIGNMENT_BYTES) for end in self._ends]
        self.items_by_block = items_by_block(self.items, len(self.block_sizes))
        self.block_forms = [form_of(items) for items in self.items_by_block]

    def _new_item(self, part: Part) -> Item:
        leaf = part.leaf
        is_tensor = part.tensor is not None
        dtype = part.tensor.dtype if is_tensor else None
        shape = tuple(part.tensor.shape) if is_tensor else ()
        header_bytes = None
        if part.data is None:
            header_bytes, trailer_bytes = map(len, framing.frame(dtype, shape))
            length = header_bytes + part.raw_bytes + trailer_bytes
        elif pickling.may_be_padded(part.data):
            length = 2 * len(part.data)  # so that it can grow without a new layout
        else:
            length = len(part.data)
        is_dtensor = is_tensor and is_sharded(leaf.value)
        shard = shard_of(leaf.value) if is_dtensor else leaf.shard
        if part.data is not None or self._entry_bytes[leaf.path[0]] < _SMALL_ENTRY_BYTES:
            block, offset = self._place(OWN, length, math.inf)
        elif shard:
            block, offset = self._place(SHARDS, length, _LARGEST_BLOCK_BYTES)
        else:
            stream = SMALL if part.raw_bytes < _SMALL_TENSOR_BYTES else LARGE
            block, offset = self._place(stream, length, self._block_bytes)
        return Item(
            key=leaf.key,
            path=leaf.path,
            block=block,
            offset=offset,
            length=length,
            data_offset=None if header_bytes is None else offset + header_bytes,
            dtype=dtype,
            shape=shape,
            shard=shard,
            placements=tuple(leaf.value.placements) if is_dtensor else None,
            is_listed=not isinstance(leaf.value, dict),
            mesh=self._mesh(leaf.value.device_mesh) if is_dtensor else None,
        )

    def _mesh(self, mesh: Any) -> tuple[Any, ...]:
        """One object for each mesh, which the index then holds only once."""
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = tuple(describe_mesh(mesh))
        return self._meshes[id(mesh)]

    def imprint(self, number: int, block: Block) -> None:
        """All that stays the same from save to save. Gaps are zeroed, or equal states would give unequal files."""
        memory = block.bytes
        written = _HEADER.size if number == 0 else 0
        for item in self.items_by_block[number]:
            if item.offset < written:  # a twin
                continue
            memory[written : item.offset] = bytes(item.offset - written)
            written = item.offset + item.length
            if item.data_offset:
                header, trailer = framing.frame(item.dtype, item.shape)
                memory[item.offset : item.data_offset] = header
                memory[written - len(trailer) : written] = trailer
        block.tensor[written:].zero_()
        if number == 0:
            _HEADER.pack_into(memory, 0, self._index_offset, len(self.index))
            memory[self._index_offset : self._index_offset + len(self.index)] = self.index

    def _place(self, stream: str, length: int, limit: float) -> tuple[int, int]:
        block = self._open_blocks.get(stream)
        if block is None or self._ends[block] + length > limit:
            block = len(self._ends)
            self._open_blocks[stream] = block
            self._ends.append(0)
            self.streams.append(stream)
        offset = _rounded(self._ends[block], _ITEM_ALIGNMENT)
        self._ends[block] = offset + length
        return block, offset


def items_by_block(items: list[Item], count: int) -> list[list[Item]]:
    grouped: list[list[Item]] = [[] for _ in range(count)]
    for item in items:
        grouped[item.block].append(item)
    return grouped


def form_of(items: list[Item]) -> str:
    """Equal for blocks that hold the same keys in the same places."""
    described = [(item.key, item.offset, item.length, item.dtype, item.shape, item.shard) for item in items]
    return digest.of_bytes(ascii(described).encode())


def items_in(first_block: Block, *, is_trusted: bool = True) -> list[Item]:
    offset, length = _HEADER.unpack_from(first_block.bytes)
    return decode_index(first_block.bytes[offset : offset + length], is_trusted=is_trusted)


def decode_index(index: bytes | memoryview, *, is_trusted: bool = True) -> list[Item]:
    rows = pickle.loads(index) if is_trusted else _DataUnpickler(io.BytesIO(index)).load()
    return [Item(*fields[: len(Item._fields)]) for fields in rows]


class _DataUnpickler(pickle.Unpickler):
    """Of all that a pickle may name, an index of plain tensors needs only their types."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise pickle.UnpicklingError(f"its index names {module}.{name}, which weights_only does not allow")


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
