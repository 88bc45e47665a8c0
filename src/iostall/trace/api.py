"""Marks for loaders and loops that are not found automatically. Outside `iostall run` they do nothing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")


def iterate(iterable: Iterable[_T]) -> Iterator[_T]:
    """Yield the same items, and record the wait for each as a loader wait."""
    hooks = _hooks()
    return hooks.iterate(iterable) if hooks else iter(iterable)


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Record how long a ``with`` block takes. One named ``"checkpoint"`` counts as a checkpoint pause."""
    hooks = _hooks()
    return hooks.span(str(name)) if hooks else contextlib.nullcontext()


def step() -> None:
    """Mark the end of a step. Once this has been called, optimizer steps are no longer counted."""
    if hooks := _hooks():
        hooks.step()


def flushed(start_ns: int, duration_ns: int, size_bytes: int, step: int, mode: str) -> None:
    """For the Checkpointer: this node's agent has flushed its share of a checkpoint."""
    if record := getattr(_hooks(), "flushed", None):
        record(start_ns, duration_ns, size_bytes, step, mode)


def _hooks() -> Any:
    # They belong to the iostall that started the job, which may be another installation than this one.
    find = getattr(sys, "_iostall_hooks", None)
    return find() if find else None
