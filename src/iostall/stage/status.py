"""What a cache holds, for `iostall stage status` and `clear`. Neither touches a source."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import IostallError
from .settings import local_folder
from .store.cache import Cache, expiry_of
from .store.locks import BusyError
from .store.source_cache import SourceCache


@dataclass(frozen=True)
class Holding:
    source: str
    local: str
    size_bytes: int
    files: int
    in_use: bool
    used_unix_seconds: float
    keep_seconds: float | None
    expires_unix_seconds: float | None


@dataclass(frozen=True)
class CacheStatus:
    host: str
    local: str
    size_bytes: int
    free_bytes: int | None
    datasets: list[Holding]


def read_holdings(local: str | None) -> CacheStatus:
    """It first removes what has expired."""
    host, cache = os.uname().nodename, Cache(local_folder(local))
    if not _exists(cache):
        return CacheStatus(host, cache.root, 0, None, [])
    cache.sweep()
    held = sorted(filter(None, (_describe(cache, shelf) for shelf in cache.shelves())), key=lambda one: one.source)
    return CacheStatus(host, cache.root, sum(one.size_bytes for one in held), cache.free_bytes(), held)


def clear(local: str | None, sources: Sequence[str]) -> tuple[list[Holding], list[Holding]]:
    """Of these sources, or of all: what was removed, and what a running job keeps."""
    cache, held = Cache(local_folder(local)), read_holdings(local).datasets
    chosen = [_held_for(source, held, cache) for source in sources] if sources else held
    kept = []
    for holding in chosen:
        try:
            cache.remove(SourceCache(holding.local))
        except BusyError:
            kept.append(holding)
        except OSError as error:
            raise IostallError(f"{holding.local} cannot be removed: {error.strerror}") from None
    return [holding for holding in chosen if holding not in kept], kept


def _held_for(source: str, held: list[Holding], cache: Cache) -> Holding:
    """Links are followed only if need be, since the source may hang."""
    for resolve in (os.path.abspath, os.path.realpath):
        if found := next((one for one in held if one.source == resolve(os.path.expanduser(source))), None):
            return found
    raise IostallError(f"{cache.root} holds nothing of {source}; `iostall stage status` shows what it does")


def _exists(cache: Cache) -> bool:
    try:
        cache.prepare(create=False)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise IostallError(f"the cache cannot be read: {error}") from None
    return True


def _describe(cache: Cache, shelf: SourceCache) -> Holding | None:
    if (notes := shelf.notes()) is None:
        return None
    in_use = cache.is_in_use(shelf)
    (size_bytes, files), used, keep = shelf.usage(), notes["used_unix_seconds"], notes["keep_seconds"]
    return Holding(
        notes["source"], shelf.path, size_bytes, files, in_use, used, keep, None if in_use else expiry_of(notes)
    )
