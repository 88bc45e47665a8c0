"""The folder as the job sees it: shared storage, under the changes that have yet to reach it."""

from __future__ import annotations

import errno
import os
import posix
import stat
import zlib
from collections.abc import Iterator
from typing import Any

from ..redirect.journal import Journal
from ..redirect.names import OWN_PREFIX, name_of, parent_of
from ..redirect.overlay import FILE, FOLDER, LINK, REMOVE, Entry, Overlay
from .lookups import Lookups

_MOST_LINKS = 40


class Found:
    """What a key leads to. ``kind`` is FILE, FOLDER or LINK, or None if there is nothing."""

    def __init__(self, key: str) -> None:
        self.key = key  # with the links on the way resolved
        self.kind: str | None = FOLDER
        self.entry: Entry | None = None
        self.status: os.stat_result | None = None  # of what lies on shared storage, unless an entry covers it
        self.outside: str | None = None  # the path, if a link leads out of the folder
        self.parent_error = 0  # why nothing can be created here
        self.is_pending = False  # shared storage alone would give another answer
        self.pending_links: list[str] = []  # the links on the way that shared storage lacks
        self.is_in_new_folder = False
        self.is_hidden = False  # nothing on shared storage shows through here


class View:
    def __init__(self, journal: Journal, spellings: list[str], lookups: Lookups) -> None:
        self._lookups = lookups
        self._journal = journal
        self._places = journal.places
        self._spellings = spellings

    @property
    def overlay(self) -> Overlay:
        with self._journal.lock:
            return self._journal.ledger.overlay()

    def find(self, key: str, *, follow: bool = True) -> Found:
        overlay = self.overlay
        pending_links = []
        for _ in range(_MOST_LINKS):
            found, link = self._walk(overlay, key, follow)
            if link is not None and found.entry:
                pending_links.append(found.entry.change["path"])
            found.pending_links = pending_links
            found.is_pending |= bool(pending_links)
            if link is None:
                return found
            inner = [link[len(root) + 1 :] for root in self._spellings if f"{link}/".startswith(f"{root}/")]
            if not inner:
                found.outside = link
                return found
            key = inner[0]
        raise error(errno.ELOOP, self._places.path(key))

    def _walk(self, overlay: Overlay, key: str, follow: bool) -> tuple[Found, str | None]:
        """Stops at the first link, and then also returns the path that the key stands for."""
        found = Found(key)
        parts = key.split("/") if key else []
        for depth in range(1, len(parts) + 1):
            if found.kind != FOLDER:
                found.parent_error = errno.ENOTDIR if found.kind else errno.ENOENT
                found.kind = None
                found.entry = None
                found.status = None
                break
            found.is_in_new_folder |= found.entry is not None
            current = "/".join(parts[:depth])
            entry = overlay.get(current)
            found.entry = entry
            found.status = None
            if entry:
                found.kind = None if entry.kind == REMOVE else entry.kind
                found.is_pending = True
                found.is_hidden |= entry.hides
            elif found.is_hidden:
                found.kind = None
            elif depth < len(parts) and any(other.startswith(f"{current}/") for other in overlay):
                found.kind = FOLDER  # it was looked up when that change was recorded
            else:
                found.status = self._lookups.status(current)
                found.kind = _kind_of(found.status)
            if found.kind == LINK and (follow or depth < len(parts)):
                target = entry.change["target"] if entry else posix.readlink(self._places.path(current))
                path = os.path.join(self._places.path(parent_of(current)), target, *parts[depth:])
                return found, os.path.normpath(path)
        return found, None

    def names_in(self, found: Found) -> list[str]:
        overlay = self.overlay
        names = []
        if not found.is_hidden:
            try:
                names = posix.listdir(self._places.path(found.key))
            except (FileNotFoundError, NotADirectoryError):
                if not found.entry:
                    raise
        pending = {name_of(key): entry for key, entry in overlay.items() if parent_of(key) == found.key}
        names = [name for name in names if name not in pending and not name.startswith(f"{OWN_PREFIX}0-")]
        return names + [name for name, entry in pending.items() if entry.kind != REMOVE]

    def walk(self, found: Found) -> Iterator[Found]:
        """An entry and all that is below it, each folder before its content. Links are not followed."""
        yield found
        if found.kind == FOLDER:
            for name in self.names_in(found):
                yield from self.walk(self.find(f"{found.key}/{name}", follow=False))

    def status_of(self, key: str, entry: Entry) -> os.stat_result:
        size_bytes = 4096
        mtime_ns = entry.time_ns
        mode = stat.S_IFDIR | entry.change.get("mode", 0o755)
        if entry.kind == LINK:
            size_bytes = len(os.fsencode(entry.change["target"]))
            mode = stat.S_IFLNK | 0o777
        elif entry.kind == FILE:
            blob = entry.change["blob"]
            content = self._journal.ledger.contents.get(blob)
            if not content and self._places.holds(blob):  # it is still being written
                return posix.stat(self._places.local_blob(blob))
            content = content or {"size_bytes": 0, "mtime_ns": mtime_ns, "mode": 0o644}
            size_bytes = content["size_bytes"]
            mtime_ns = content["mtime_ns"]
            mode = stat.S_IFREG | content["mode"]
        inode = zlib.crc32(os.fsencode(key)) << 24 | zlib.adler32(os.fsencode(key)) % 2**24
        fields = (mode, inode, 0, 1, os.geteuid(), os.getegid(), size_bytes, *[mtime_ns // 10**9] * 3)
        extra: dict[str, Any] = {"st_blksize": 4096, "st_blocks": -(-size_bytes // 512), "st_rdev": 0}
        for name in ("st_atime", "st_mtime", "st_ctime"):
            extra[name] = mtime_ns / 1e9
            extra[f"{name}_ns"] = mtime_ns
        return os.stat_result(fields, extra)  # type: ignore[call-arg, unused-ignore]


def error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def missing(found: Found, path: Any) -> OSError:
    return error(found.parent_error or errno.ENOENT, path)


def _kind_of(status: os.stat_result | None) -> str | None:
    if status is None:
        return None
    if stat.S_ISLNK(status.st_mode):
        return LINK
    return FOLDER if stat.S_ISDIR(status.st_mode) else FILE
