"""Stands in for a loader with its own first batches, so that nothing is read or decoded after them."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from ...inject.immortal import make_immortal


class Replay:
    """Replays one loader. An epoch keeps its length, where that is known."""

    def __init__(self, most_batches: int) -> None:
        self._most_batches = most_batches
        self._batches: list[Any] = []
        self._length: int | None = None

    def epoch(self, loader: Any, start: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        if not self._batches:
            with contextlib.suppress(TypeError, NotImplementedError):
                self._length = len(loader)
            self._batches = list(itertools.islice(start(loader), self._most_batches))
            make_immortal(self._batches)  # they may be pinned, or on a GPU
            if len(self._batches) < self._most_batches:
                self._length = len(self._batches)
        yield from map(_fresh, itertools.islice(itertools.cycle(self._batches), self._length))


def _fresh(batch: Any) -> Any:
    """New containers around the same tensors, since loops pop and replace what is in a batch."""
    if isinstance(batch, MutableMapping):
        fresh = copy.copy(batch)
        for key, value in batch.items():
            fresh[key] = _fresh(value)
        return fresh
    if type(batch) in (list, tuple):
        return type(batch)(map(_fresh, batch))
    return batch
