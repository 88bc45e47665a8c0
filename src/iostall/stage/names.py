"""Decides whether a path lies in a source, and under what name, without asking the source."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Sequence

_MOST_FOLDERS = 4096
_Walk = tuple[str, tuple[tuple[str, str], ...]]  # where a folder lies, and each link on the way with its target


class Names:
    def __init__(self, source: str, include: Sequence[str], exclude: Sequence[str]) -> None:
        """``source`` has no links in it."""
        self.prefix = source.rstrip("/") + "/"
        self._include = _compile(include)
        self._exclude = _compile(exclude)
        self._folders: dict[str, _Walk] = {}

    def name_of(self, path: str) -> str | None:
        """The path's name within the source. None if it lies outside, or is not to be staged."""
        if not path.startswith("/"):
            path = f"{os.getcwd()}/{path}"
        if not path.startswith(self.prefix) or "/." in path or "//" in path:
            folder, _, last = path.rpartition("/")
            path = f"{self._resolve(folder)}/{last}"
            if not path.startswith(self.prefix) or last in (".", ".."):
                return None
        name = path[len(self.prefix) :]
        return name if name and not name.endswith("/") and self.is_wanted(name) else None

    def is_wanted(self, name: str) -> bool:
        included = self._include is None or self._include.match(name)
        return bool(included) and not self.is_excluded(name)

    def is_excluded(self, name: str) -> bool:
        return bool(self._exclude and self._exclude.match(name))

    def holds(self, real_path: str) -> bool:
        """Whether an open file's real path may be staged. A link may lead out of the source, or to an excluded file."""
        return real_path.startswith(self.prefix) and not self.is_excluded(real_path[len(self.prefix) :])

    def _resolve(self, folder: str) -> str:
        resolved, links = self._folders.get(folder) or self._walk(folder)
        if any(_target(link) != target for link, target in links):  # such as `latest`, pointed elsewhere
            self._folders.clear()
            return self._walk(folder)[0]
        return resolved

    def _walk(self, folder: str) -> _Walk:
        """Links are followed up to the source. Inside it only `..` needs a look, since it undoes a link."""
        if not folder:
            return "", ()
        walk = self._folders.get(folder)
        if walk is not None:
            return walk
        parent, _, last = folder.rpartition("/")
        above, links = self._walk(parent)
        step = f"{above}/{last}"
        if last in ("", "."):
            walk = (above, links)
        elif last == "..":
            walk = (os.path.realpath(step).rstrip("/"), links)
        else:
            walk = (step, links)
            is_in_source = f"{above}/".startswith(self.prefix)
            target = None if is_in_source else _target(step)
            if target:
                resolved, further = self._walk(os.path.join(f"{above}/", target))
                walk = (resolved, (*links, (step, target), *further))
        if len(self._folders) >= _MOST_FOLDERS:
            self._folders.clear()
        self._folders[folder] = walk
        return walk


def _target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _compile(patterns: Sequence[str]) -> re.Pattern[str] | None:
    """A pattern matches a file or a folder above it, at any depth unless it starts with a slash."""
    globs = []
    for pattern in patterns:
        core = pattern.removeprefix("./").strip("/")
        globs += [core, f"{core}/*"]
        if not pattern.startswith(("/", "./")):
            globs += [f"*/{core}", f"*/{core}/*"]
    return re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
