"""DCP's .metadata for the ranks' files. Of a key that ranks hold differently, it names the lowest rank's."""

import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from iostall.checkpoint.layout import decode_index


def build_metadata(indices: list[bytes], files_by_rank: list[list[str]]) -> bytes:
    entries: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    distinct: dict[bytes, list[str]] = {}  # replicas add nothing
    for index, files in zip(indices, files_by_rank, strict=True):
        distinct.setdefault(index, files)
    for index, files in distinct.items():
        for item in decode_index(index):
            offsets = None if item.dtype is None else item.shard[0] if item.shard else (0,) * len(item.shape)
            place = metadata.MetadataIndex(item.key, offsets)
            if not item.is_listed:
                continue
            if item.key not in entries:
                paths[item.key] = tuple(part[0] if isinstance(part, list) else str(part) for part in item.path)
                entries[item.key] = (
                    metadata.BytesStorageMetadata()
                    if item.dtype is None
                    else metadata.TensorStorageMetadata(
                        metadata.TensorProperties(item.dtype), torch.Size(item.whole_shape), []
                    )
                )
            elif not item.shard:
                continue
            if place not in places and not (0 in item.shape and 0 not in item.whole_shape):
                places[place] = filesystem._StorageInfo(files[item.block], item.offset, item.length)
                if offsets is not None:
                    entries[item.key].chunks.append(
                        metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(item.shape))
                    )
    whole = metadata.Metadata(entries, planner_data=paths, storage_data=places)
    whole.version = getattr(filesystem, "CURRENT_DCP_VERSION", None)
    return pickle.dumps(whole)
