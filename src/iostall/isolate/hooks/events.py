"""What the processes of an isolated run tell each other and `isolate`: links in a folder, each made in one step."""

from __future__ import annotations

import contextlib
import hashlib
import os

STOP, REPLAYED, BATCHES, FOLDER, LOG = "stop", "replayed", "batches", "folder", "log"


class IsolationEvents:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def tell(self, kind: str, text: str = "-") -> None:
        with contextlib.suppress(OSError):
            os.symlink(text[:2000], self._path(kind, text))

    def was_told(self, kind: str, text: str = "-") -> bool:
        return os.path.lexists(self._path(kind, text))

    def told(self, kind: str) -> list[str]:
        return [os.readlink(f"{self.folder}/{name}") for name in os.listdir(self.folder) if name.startswith(kind)]

    def _path(self, kind: str, text: str) -> str:
        return f"{self.folder}/{kind}-{hashlib.sha256(os.fsencode(text)).hexdigest()}"
