"""Learns, from what a dataset was seen to read, what it will read for any index. None of its own code is run.

A recipe is plain data, since a worker finds it and the process that holds the sampler uses it:

    ["path", route, field, width, prefix, suffix]     prefix + text of table[index][field] + suffix
    ["range", path, first, stride, length]            bytes from first + index * stride on

A route is the attributes that lead from the dataset to a table with a row for each index; none is the index itself.
"""

from __future__ import annotations

import bisect
import contextlib
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

Read = tuple[str, int, int]  # a path, a start, and a length that is 0 for the whole file
Recipe = list[Any]

FEWEST_SAMPLES = 4
_DEEPEST = 3
_MOST_FIELDS = 32
_MOST_RECIPES = 4
_WIDEST = 16


def leaf_of(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Follows an index through PyTorch's Subset and ConcatDataset, to the innermost dataset and its index."""
    while True:
        kinds = {kind.__name__ for kind in type(dataset).__mro__ if kind.__module__ == "torch.utils.data.dataset"}
        if "Subset" in kinds:
            index = int(dataset.indices[index])
            dataset = dataset.dataset
        elif "ConcatDataset" in kinds:
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            if number:
                index = index - dataset.cumulative_sizes[number - 1]
            dataset = dataset.datasets[number]
        else:
            return dataset, index


def apply(recipes: list[Recipe], dataset: Any, index: int) -> Iterator[Read]:
    for kind, *terms in recipes:
        if kind == "range":
            path, first, stride, length = terms
            yield path, max(0, int(first + index * stride)), length
        else:
            route, field, width, prefix, suffix = terms
            yield prefix + str(_text(_cell(dataset, route, field, index), width)) + suffix, 0, 0


def learn(dataset: Any, batches: list[tuple[list[int], list[Read]]]) -> list[Recipe]:
    """Finds recipes from some batches' indices and reads. A recipe must hold for every one of the batches."""
    paths = list(dict.fromkeys(path for _, reads in batches for path, _, length in reads if not length))
    indices = list(dict.fromkeys(index for batch, _ in batches for index in batch))
    return [*_path_recipes(dataset, indices, paths), *_range_recipes(batches)][:_MOST_RECIPES]


def _path_recipes(dataset: Any, indices: list[int], paths: list[str]) -> Iterator[Recipe]:
    if not paths:
        return
    unexplained = set(paths)
    for route, field in _columns(dataset, indices[0]):
        cells = [_cell(dataset, route, field, index) for index in indices]
        widths = range(1, _WIDEST) if isinstance(cells[0], numbers.Integral) else (0,)
        for width in widths:
            texts = [_text(cell, width) for cell in cells]
            if None in texts or len(set(texts)) < 2:
                continue
            for prefix, suffix in _around(str(texts[0]), paths):
                explained = {f"{prefix}{text}{suffix}" for text in texts}
                if explained <= unexplained:
                    unexplained -= explained
                    yield ["path", route, field, width, prefix, suffix]


def _around(text: str, paths: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the prefix and suffix around the last, and the first, place where each path contains the text."""
    for path in paths:
        start = path.rfind(text)
        if text and start >= 0:
            yield path[:start], path[start + len(text) :]
            first = path.find(text)
            if first < start:
                yield path[:first], path[first + len(text) :]


def _columns(dataset: Any, index: int) -> Iterator[tuple[list[str] | None, Any]]:
    for route, table in _tables(dataset, len(dataset), _DEEPEST):
        if _is_frame(table):
            fields: Sequence[Any] = range(table.shape[1])
        else:
            fields = _fields_of(table[index])
        yield from ((route, field) for field in fields[:_MOST_FIELDS])
    yield None, None


def _fields_of(row: Any) -> Sequence[Any]:
    if isinstance(row, dict):
        return [key for key in row if isinstance(key, str)]
    if isinstance(row, (tuple, list)):
        return range(len(row))
    return [None]


def _tables(owner: Any, length: int, depth: int) -> Iterator[tuple[list[str], Any]]:
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if type(value) in (list, tuple) or type(value).__name__ == "ndarray" or _is_frame(value):
            with contextlib.suppress(TypeError):  # an array of no dimension
                if len(value) == length:
                    yield [name], value
        elif depth and hasattr(type(value), "__getitem__"):  # a dataset that this one wraps
            yield from (([name, *route], table) for route, table in _tables(value, length, depth - 1))


def _is_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas")


def _cell(dataset: Any, route: list[str] | None, field: Any, index: int) -> Any:
    if route is None:
        return index
    table = dataset
    for name in route:
        table = vars(table)[name]
    if field is None:
        return table[index]
    return table.iat[index, field] if _is_frame(table) else table[index][field]


def _text(cell: Any, width: int) -> str | None:
    if width:
        return str(int(cell)).zfill(width) if isinstance(cell, numbers.Integral) else None
    return os.fsdecode(cell) if isinstance(cell, (str, bytes, os.PathLike)) else None


def _range_recipes(batches: list[tuple[list[int], list[Read]]]) -> Iterator[Recipe]:
    """For rows of one size in one file. An index among them, as HDF5 has, only widens the range."""
    for path in dict.fromkeys(path for path, _, length in batches[0][1] if length):
        points: dict[int, tuple[int, int]] = {}
        for indices, reads in batches:
            spans = _joined([(start, length) for read_path, start, length in reads if read_path == path and length])
            by_length = sorted(range(len(spans)), key=lambda number: -spans[number][1])
            longest = sorted(by_length[: len(indices)])
            points.update(zip(indices, (spans[number] for number in longest)))  # noqa: B905 (the job's Python may be 3.9)
        if len(points) >= FEWEST_SAMPLES:
            low = min(points)
            high = max(points)
            lengths = sorted(length for _, length in points.values())
            length = lengths[len(lengths) // 2]
            stride = (points[high][0] - points[low][0]) / (high - low)
            firsts = [start - index * stride for index, (start, _) in points.items()]
            slack = max(firsts) - min(firsts)
            if stride > 0 and slack <= length / 2:
                yield ["range", path, min(firsts), stride, int(length + slack) + 1]


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Rejoins each large read that a buffer has split into its bulk and a short rest."""
    joined: list[tuple[int, int]] = []
    for start, length in spans:
        if joined and start == sum(joined[-1]) and length < joined[-1][1] / 2:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((start, length))
    return joined
