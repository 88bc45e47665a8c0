"""Events that the processes of an isolated run report to each other and to `isolate`.

Each event is a symbolic link in one folder, so it appears atomically.
"""

from __future__ import annotations

import contextlib
import hashlib
import os

STOP = "stop"  # the job is waiting to be killed, with the reason
REPLAYED = "replayed"  # a loader's batches were replayed
BATCHES = "batches"  # batches were counted in place of steps
FOLDER = "folder"  # the job made this folder
LOG = "log"  # the job made this log file


class IsolationEvents:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def report(self, kind: str, text: str = "-") -> None:
        with contextlib.suppress(OSError):
            os.symlink(text[:2000], self._path(kind, text))

    def has(self, kind: str, text: str = "-") -> bool:
        return os.path.lexists(self._path(kind, text))

    def texts(self, kind: str) -> list[str]:
        return [os.readlink(f"{self.folder}/{name}") for name in os.listdir(self.folder) if name.startswith(kind)]

    def _path(self, kind: str, text: str) -> str:
        return f"{self.folder}/{kind}-{hashlib.sha256(os.fsencode(text)).hexdigest()}"
