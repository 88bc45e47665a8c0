"""Chooses the optimizer whose steps are the training's steps."""

from __future__ import annotations

import weakref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Another optimizer takes over from a leader that is still alive after this many steps in a row. Until then
# its steps cannot be told from those of a critic, which steps several times for each of the generator's.
_TAKEOVER_STEPS = 8


class PrimaryOptimizer:
    """With several optimizers (a GAN, one wrapping another, one per parameter) only the leader's steps count."""

    def __init__(self, on_change: Callable[[Any], None]) -> None:
        self._on_change = on_change
        self._leader: weakref.ref[Any] | None = None
        self._steps_since_leader: dict[int, int] = {}

    def counts(self, optimizer: Any) -> bool:
        leader = self._leader() if self._leader else None
        if leader is not optimizer:
            steps = self._steps_since_leader[id(optimizer)] = self._steps_since_leader.get(id(optimizer), 0) + 1
            if leader is not None and steps <= _TAKEOVER_STEPS:
                return False
            self._leader = weakref.ref(optimizer)
            self._on_change(optimizer)
        if self._steps_since_leader:
            self._steps_since_leader.clear()
        return True
