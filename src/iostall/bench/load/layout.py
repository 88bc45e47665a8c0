"""Which files a load has, and which thread moves which part of them."""

import random
from typing import NamedTuple

from iostall.bench.config import FileSizes
from iostall.bench.load.client import aligned

_FILES_PER_FOLDER = 4096


class Extent(NamedTuple):
    file: int
    offset: int
    size_bytes: int


def file_path(folder: str, file: int) -> str:
    return f"{folder}/{file // _FILES_PER_FOLDER}/{file}"


def draw_sizes(distribution: FileSizes, total_bytes: int) -> list[int]:
    """File sizes that are the same in every run. The last file is cut to fit."""
    generator = random.Random(0)
    sizes: list[int] = []
    left = aligned(total_bytes)
    choices, weights = zip(*distribution, strict=True)
    while left:
        for size in generator.choices(choices, weights, k=256):
            if left:
                sizes.append(min(left, aligned(size)))
                left -= sizes[-1]
    return sizes


def even_sizes(total_bytes: int, files: int) -> list[int]:
    return draw_sizes(((aligned(total_bytes / files), 1.0),), total_bytes)


def divide(sizes: list[int], workers: int, request_bytes: int) -> list[list[Extent]]:
    """Give each worker an equal number of requests, without overlap. With too few requests, some get none."""
    requests = sum(-(-size // request_bytes) for size in sizes)
    shares: list[list[Extent]] = [[] for _ in range(workers)]
    done = 0
    for file, size in enumerate(sizes):
        offset = 0
        while offset < size:
            worker = done * workers // requests
            room = -(-(worker + 1) * requests // workers) - done
            length = min(size - offset, room * request_bytes)
            shares[worker].append(Extent(file, offset, length))
            offset += length
            done += -(-length // request_bytes)
    return shares
