"""Waits after a job to remove its copies when their time is up, unless a later job takes that over."""

import contextlib
import sys
import time

from iostall.stage.store.cache import Cache, expiry_of

_SHORTEST_SLEEP_SECONDS = 0.25
_LONGEST_SLEEP_SECONDS = 60.0


def await_expiry(cache: Cache, generation: int) -> None:
    while True:
        cache.sweep()
        times = []
        for source_cache in cache.source_caches():
            notes = source_cache.notes()
            if notes and notes.get("generation") == generation:
                expiry = expiry_of(notes)
                if expiry:
                    times.append(expiry)
        if not times:
            return
        time.sleep(min(max(min(times) - time.time(), _SHORTEST_SLEEP_SECONDS), _LONGEST_SLEEP_SECONDS))


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        await_expiry(Cache(sys.argv[1]), int(sys.argv[2]))
