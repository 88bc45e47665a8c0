"""Waits after a job to remove its copies when their time is up, unless a later job takes that over."""

import contextlib
import sys
import time

from iostall.stage.store.cache import Cache, expiry_of

_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.25, 60.0


def await_expiry(cache: Cache, generation: int) -> None:
    while True:
        cache.sweep()
        own = [notes for shelf in cache.shelves() if (notes := shelf.notes()) and notes.get("generation") == generation]
        if not (times := list(filter(None, map(expiry_of, own)))):
            return
        time.sleep(min(max(min(times) - time.time(), _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        await_expiry(Cache(sys.argv[1]), int(sys.argv[2]))
