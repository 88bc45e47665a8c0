"""Copies one rank's state into buffers that are used again and again. This is all that a save waits for."""

from collections.abc import Callable
from typing import Any

import torch

from iostall.checkpoint import framing
from iostall.checkpoint.buffers import Block, refit
from iostall.checkpoint.flatten import Leaf, is_sharded
from iostall.checkpoint.layout import Layout
from iostall.checkpoint.peers import Peers
from iostall.errors import CheckpointError


class Snapshot:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.layout: Layout | None = None
        self._leaves: list[Leaf] = []
        self._signature: list[Any] = []
        self._views: list[tuple[int, Any]] = []  # by the number of the leaf that goes there

    def prepare(self, list_leaves: Callable[[], list[Leaf]], nodes: int) -> None:
        """This rank's own part of a save."""
        self._leaves = list_leaves()

    def take(self, peers: Peers, node_of: list[int]) -> None:
        """All ranks call it, once all have prepared."""
        leaves, self._leaves = self._leaves, []
        peers.on(True, lambda: self._copy(leaves, max(node_of) + 1))

    def _copy(self, leaves: list[Leaf], nodes: int) -> Layout:
        tensors: list[Any] = [None] * len(leaves)
        signature, blobs, twins, first_of = list[Any](), dict[int, bytes](), list[int](), dict[Any, int]()
        has_frames, devices = framing.is_sound(), set[Any]()
        with torch.inference_mode(False), torch.no_grad():
            for number, (key, _, value, shard) in enumerate(leaves):
                twin, form = number, None
                if isinstance(value, torch.Tensor):
                    tensors[number] = local = value if type(value) is torch.Tensor else _local_part(key, value)
                    form = (
                        value.dtype,
                        value.shape,
                        shard,
                        local is not value and (local.shape, getattr(value, "placements", None)),
                    )
                    if local.is_meta or local.layout != torch.strided or local.is_quantized:
                        raise CheckpointError(f"{key} cannot be saved: it is sparse, quantized or on the meta device")
                    if pointer := local.data_ptr():
                        twin = first_of.setdefault((pointer, local.stride(), form), number)
                        devices.add(local.device)
                    if not (pointer and has_frames):
                        blobs[number] = framing.serialized(local)
                else:
                    blobs[number] = _serialized(key, value)
                twins.append(twin)
                signature.append((leaves[number].path, form, twin, isinstance(value, dict)))
            layout, gpus = self.layout, [device for device in devices if device.type == "cuda"]
            if not layout or signature != self._signature or any(len(blobs[n]) > layout.items[n].length for n in blobs):
                layout = self._arrange(leaves, tensors, blobs, twins, nodes)
                self._signature = signature
            for block in self.blocks if gpus else ():
                block.pin()
            for number, view in self._views:
                view.copy_(tensors[number], non_blocking=bool(gpus))
            for number, blob in blobs.items():
                item = layout.items[number]
                self.blocks[item.block].bytes[item.offset : item.offset + item.length] = blob.ljust(item.length, b"\0")
            for gpu in gpus:
                torch.cuda.current_stream(gpu).synchronize()
        return layout

    def lend(self, sizes: list[int]) -> list[Block]:
        """To a restore, which so needs no memory of its own, and leaves the pages warm for the first save."""
        self.layout, self._views = None, []
        with torch.inference_mode(False):  # or they could be written only inside it
            self.blocks = refit(self.blocks, sizes)
        return self.blocks

    def _arrange(
        self, leaves: list[Leaf], tensors: list[Any], blobs: dict[int, bytes], twins: list[int], nodes: int
    ) -> Layout:
        placements = [tuple(leaf.value.placements) if is_sharded(leaf.value) else None for leaf in leaves]
        local = [
            leaf if tensor is None else leaf._replace(value=tensor, shard=leaf.shard or shard_of(leaf.value))
            for leaf, tensor in zip(leaves, tensors, strict=True)
        ]
        layout = Layout(local, placements, blobs, twins, nodes)
        layout.imprint(self.lend(layout.block_sizes))
        framed = [number for number, twin in enumerate(twins) if twin == number and number not in blobs]
        self.layout, self._views = layout, [(number, layout.items[number].read(self.blocks)) for number in framed]
        return layout


def shard_of(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    if not is_sharded(tensor):
        return None
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(tensor.shape)


def _local_part(key: str, tensor: Any) -> Any:
    local = tensor.to_local() if is_sharded(tensor) else tensor
    if (
        type(local.detach()) is not torch.Tensor
        and type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        raise CheckpointError(
            f"{key} cannot be saved: a {type(local).__name__} is neither a plain tensor nor a DTensor"
        )
    return local


def _serialized(key: str, value: Any) -> bytes:
    try:
        return framing.serialized(value)
    except Exception as error:
        raise CheckpointError(f"{key} cannot be saved: {error}") from error
