"""Asks shared storage about names. Within one call of a framework's saving function, it asks about each only once.

Such a call tests and makes the same folders again and again, and each question is a round trip for every part of the
path. Only what exists is remembered, so a file that other code makes meanwhile is seen.
"""

from __future__ import annotations

import os
import posix
import stat

from ..redirect.journal import Journal
from .participant import Call, Process


class Lookups:
    def __init__(self, journal: Journal, process: Process) -> None:
        self._journal = journal
        self._process = process
        self._statuses: dict[str, os.stat_result] = {}
        self._valid_for: tuple[Call, int] | None = None

    def status(self, key: str) -> os.stat_result | None:
        """As lstat gives it, or None if there is nothing."""
        remembered = self._remembered()
        if key not in remembered:
            try:
                remembered[key] = posix.lstat(self._journal.places.path(key))
            except (FileNotFoundError, NotADirectoryError):
                return None
        return remembered[key]

    def known_folder(self, key: str) -> os.stat_result | None:
        """The status of a folder that this call has found. Every save asks about the top one, so that is looked up."""
        status = self.status(key) if self._process.call and not key else self._remembered().get(key)
        return status if status and stat.S_ISDIR(status.st_mode) else None

    def forget(self) -> None:
        """Call it before the job, or a program of its, changes shared storage itself."""
        self._statuses = {}

    def _remembered(self) -> dict[str, os.stat_result]:
        call = self._process.call
        if call is None:
            return {}
        now = (call, self._journal.ledger.arrivals)
        if now != self._valid_for:
            self._valid_for = now
            self._statuses = {}
        return self._statuses
