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
        self._include, self._exclude = _compile(include), _compile(exclude)
        self._folders: dict[str, _Walk] = {}

    def name_of(self, path: str) -> str | None:
        """None if it is outside, or not to be staged."""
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
        """Of where an open file really lies. A link may lead out of the source, or to a file that is excluded."""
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
        if (walk := self._folders.get(folder)) is None:
            parent, _, last = folder.rpartition("/")
            walk = above, links = self._walk(parent)
            step = f"{above}/{last}"
            if last == "..":
                walk = os.path.realpath(step).rstrip("/"), links
            elif last not in ("", "."):
                walk = step, links
                if not f"{above}/".startswith(self.prefix) and (target := _target(step)):
                    resolved, further = self._walk(os.path.join(f"{above}/", target))
                    walk = resolved, (*links, (step, target), *further)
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
    globs = [
        f"{head}{pattern.removeprefix('./').strip('/')}{tail}"
        for pattern in patterns
        for head in (("",) if pattern.startswith(("/", "./")) else ("", "*/"))
        for tail in ("", "/*")
    ]
    return re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
