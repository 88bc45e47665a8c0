"""Times garbage collections without running any Python code inside them.

A signal that arrives during a collection is handled in the next Python code to run. Were that a callback in
gc.callbacks, its exception would be discarded, and the job would miss a Ctrl-C. So the callback is put
together from built-in functions only, and just leaves time stamps to be read later.
"""

from __future__ import annotations

import gc
import operator
from collections import deque
from functools import partial
from time import monotonic_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class Collections:
    def __init__(self) -> None:
        self.stamps: deque[int] = deque(maxlen=65536)  # a start's time, or the negative of an end's
        self._start_ns = 0
        clock = iter(monotonic_ns, None)

        def stamp(times: Iterator[int]) -> property:
            return property(partial(next, map(self.stamps.append, times)))

        # gc calls callback(phase, info), which here is getattr(phases, "start" or "stop", info).
        phases = type("Phases", (), {"start": stamp(clock), "stop": stamp(map(operator.neg, clock))})()
        self._callback = partial(getattr, phases)

    def watch(self) -> None:
        self.stamps.clear()  # a forked child starts with its parent's
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)

    def take(self) -> Iterator[tuple[int, int]]:
        """The start and duration of each collection since the last call."""
        while True:
            try:
                stamp = self.stamps.popleft()
            except IndexError:
                return
            start_ns, self._start_ns = self._start_ns, max(stamp, 0)
            if stamp < 0 < start_ns:
                yield start_ns, -stamp - start_ns
