"""Answers the job's reads, stats and listings from the merged folder.

Each function returns NotImplemented where shared storage alone gives the right answer.
"""

from __future__ import annotations

import errno
import os
import posix
import stat
from collections.abc import Callable, Iterator
from typing import Any

from ..redirect.overlay import FILE, FOLDER, LINK
from .folder import Folder
from .view import Found, error, missing
from .writing_through import Patience


def find_pending(folder: Folder, key: str, path: Any, *, follow: bool = True) -> Found | None:
    """What the key leads to, or None if no pending change bears on it. Raises if one has taken it away."""
    if not key:
        return None
    folder.refresh()
    if not folder.view.overlay:
        return None
    found = folder.view.find(key, follow=follow)
    if not found.is_pending:
        return None
    if not found.kind:
        raise missing(found, path)
    return found


def path_of(folder: Folder, found: Found) -> str:
    """Where something lies that is not pending itself, but is reached through something that is."""
    return found.outside or folder.places.path(found.key)


def status(folder: Folder, key: str, path: Any, *, follow: bool) -> Any:
    found = find_pending(folder, key, path, follow=follow)
    if not found:
        known = folder.lookups.known_folder(key) if follow else None
        return known or NotImplemented
    if found.entry and not found.outside:
        return folder.view.status_of(found.key, found.entry)
    return posix.stat(path_of(folder, found), follow_symlinks=follow)


def read_link(folder: Folder, key: str, path: Any) -> Any:
    found = find_pending(folder, key, path, follow=False)
    if not found:
        return NotImplemented
    if found.outside or not found.entry:
        return _like(path, posix.readlink(path_of(folder, found)))
    if found.kind != LINK:
        raise error(errno.EINVAL, path)
    return _like(path, found.entry.change["target"])


def descriptor(folder: Folder, key: str, path: Any, flags: int = os.O_RDONLY) -> Any:
    """Opens for reading. A file that another node has saved is waited for, and its agent told to hurry."""
    patience = None
    while found := find_pending(folder, key, path, follow=not flags & os.O_NOFOLLOW):
        if found.outside or not found.entry:
            return posix.open(path_of(folder, found), flags)
        if found.kind == LINK:
            raise error(errno.ELOOP, path)
        if found.kind == FOLDER:  # as for a sync. Job.locate replaces it if the job does more with it
            stand_in = posix.open(folder.places.empty, flags)
            folder.process.stand_ins[stand_in] = (folder, found.key)
            return stand_in
        blob = found.entry.change["blob"]
        is_local = folder.places.holds(blob)
        try:
            return posix.open(folder.places.local_blob(blob) if is_local else folder.places.shared_blob(blob), flags)
        except FileNotFoundError:
            folder.read_journals()  # it may just have been published
        entry = folder.view.overlay.get(found.key)
        if not entry or entry.change.get("blob") != blob:
            continue
        if is_local:
            with folder.journal_errors():
                raise error(errno.ENOENT, folder.places.local_blob(blob))
        if blob not in folder.journal.ledger.wanted:
            folder.append({"op": "want", "blob": blob})
        patience = patience or Patience(folder.journal, os.fsdecode(path))
        patience.pause()
    return NotImplemented


def with_path(folder: Folder, key: str, path: Any, read: Callable[[str], Any]) -> Any:
    """For a reader that opens the path in C. The descriptor keeps the file, even if the agent removes it meanwhile."""
    opened = descriptor(folder, key, path)
    if opened is NotImplemented:
        return NotImplemented
    try:
        return read(f"/proc/self/fd/{opened}")
    finally:
        os.close(opened)


def listing(folder: Folder, key: str, path: Any) -> Any:
    folder.refresh()
    view = folder.view
    is_hiding = not key and folder.places.workspace_prefix.startswith(f"{folder.places.folder}/")
    if not view.overlay and not is_hiding:
        return NotImplemented
    found = view.find(key)
    if found.outside:
        return [_like(path, name) for name in posix.listdir(found.outside)]
    if not found.kind:
        raise missing(found, path)
    if found.kind == FILE:
        raise error(errno.ENOTDIR, path)
    return [_like(path, name) for name in view.names_in(found)]


def _like(path: Any, name: str) -> Any:
    return os.fsencode(name) if isinstance(os.fspath(path), bytes) else name


class DirEntry:
    """Stands in for os.DirEntry, which cannot be constructed."""

    def __init__(self, folder: Any, name: Any, is_by_descriptor: bool) -> None:
        self.name = name
        self._full_path = os.path.join(folder, name)
        self.path = name if is_by_descriptor else self._full_path
        self._statuses: dict[bool, os.stat_result] = {}

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._statuses:
            self._statuses[follow_symlinks] = os.stat(self._full_path, follow_symlinks=follow_symlinks)
        return self._statuses[follow_symlinks]

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


class DirEntries:
    """Stands in for the iterator of os.scandir."""

    def __init__(self, folder: Any, names: list[Any], *, is_by_descriptor: bool = False) -> None:
        self._entries = iter([DirEntry(os.fspath(folder), name, is_by_descriptor) for name in names])

    def __iter__(self) -> Iterator[DirEntry]:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __enter__(self) -> DirEntries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
