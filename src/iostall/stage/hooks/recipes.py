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
_DEEPEST, _MOST_FIELDS, _MOST_RECIPES, _WIDEST = 3, 32, 4, 16


def leaf_of(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Through PyTorch's Subset and ConcatDataset."""
    while True:
        kinds = {kind.__name__ for kind in type(dataset).__mro__ if kind.__module__ == "torch.utils.data.dataset"}
        if "Subset" in kinds:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif "ConcatDataset" in kinds:
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[number], index - (dataset.cumulative_sizes[number - 1] if number else 0)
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
    """From some batches' indices and reads. Only what holds for every one of them counts."""
    paths = list(dict.fromkeys(path for _, reads in batches for path, _, length in reads if not length))
    indices = list(dict.fromkeys(index for batch, _ in batches for index in batch))
    return [*_path_recipes(dataset, indices, paths), *_range_recipes(batches)][:_MOST_RECIPES]


def _path_recipes(dataset: Any, indices: list[int], paths: list[str]) -> Iterator[Recipe]:
    unexplained = set(paths)
    for route, field in _columns(dataset, indices[0]) if paths else ():
        cells = [_cell(dataset, route, field, index) for index in indices]
        for width in range(1, _WIDEST) if isinstance(cells[0], numbers.Integral) else (0,):
            texts = [_text(cell, width) for cell in cells]
            if None in texts or len(set(texts)) < 2:
                continue
            for prefix, suffix in _around(str(texts[0]), paths):
                if (explained := {f"{prefix}{text}{suffix}" for text in texts}) <= unexplained:
                    unexplained -= explained
                    yield ["path", route, field, width, prefix, suffix]


def _around(text: str, paths: list[str]) -> Iterator[tuple[str, str]]:
    for path in paths:
        if text and (start := path.rfind(text)) >= 0:
            yield path[:start], path[start + len(text) :]
            if 0 <= (first := path.find(text)) < start:
                yield path[:first], path[first + len(text) :]


def _columns(dataset: Any, index: int) -> Iterator[tuple[list[str] | None, Any]]:
    for route, table in _tables(dataset, len(dataset), _DEEPEST):
        if _is_frame(table):
            fields: Sequence[Any] = range(table.shape[1])
        elif isinstance(row := table[index], dict):
            fields = [key for key in row if isinstance(key, str)]
        else:
            fields = range(len(row)) if isinstance(row, (tuple, list)) else [None]
        yield from ((route, field) for field in fields[:_MOST_FIELDS])
    yield None, None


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
            spans = _joined([(start, length) for one, start, length in reads if one == path and length])
            longest = sorted(sorted(range(len(spans)), key=lambda number: -spans[number][1])[: len(indices)])
            points.update(zip(indices, (spans[number] for number in longest)))  # noqa: B905 (the job's Python may be 3.9)
        if len(points) >= FEWEST_SAMPLES:
            low, high, length = min(points), max(points), sorted(n for _, n in points.values())[len(points) // 2]
            stride = (points[high][0] - points[low][0]) / (high - low)
            firsts = [start - index * stride for index, (start, _) in points.items()]
            if stride > 0 and (slack := max(firsts) - min(firsts)) <= length / 2:
                yield ["range", path, min(firsts), stride, int(length + slack) + 1]


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """A buffer splits a large read into its bulk and a short rest."""
    joined: list[tuple[int, int]] = []
    for start, length in spans:
        if joined and start == sum(joined[-1]) and length < joined[-1][1] / 2:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((start, length))
    return joined
