"""The stage's part in `iostall run`: it begins before the job, its counts go into the recording, and it ends after."""

import contextlib
import json
import os
import time
from collections.abc import Callable

from iostall.recorder.spool import Spool
from iostall.stage.counters import USUAL_NS_PER_MB, SharedCounters
from iostall.stage.job import VARIABLE, Job
from iostall.stage.settings import Settings
from iostall.system.children import warn

_NOTE_SECONDS = 5.0


class Staging:
    """Without settings nothing is copied. A Stage of the job's own still finds the board here, and counts on it."""

    def __init__(self, settings: Settings | None) -> None:
        self.variables: dict[str, str] = {}
        self._sources = list(settings.sources) if settings else []
        self._is_immutable = settings is not None and (settings.is_immutable or settings.is_unchecked)
        self._board: SharedCounters | None = None
        self._job: Job | None = None
        self._problem: str | None = None
        try:
            self._board = SharedCounters()
            if settings:
                self._job = Job.begin(settings, self._board)
                self.variables[VARIABLE] = self._job.handle()
                self._job.start_filler()
        except OSError as error:
            if settings and not self._job:
                self._problem = str(error)
                warn(f"nothing is staged, and the job reads its source: {error}")

    def start_recording(self, spool: Spool) -> Callable[[bool], None]:
        """Returns what the recorder calls before each flush."""
        board, written, due = self._board, None, 0.0
        if board:
            with contextlib.suppress(OSError):
                os.symlink(json.dumps(board.address), f"{spool.socket}.board")

        def note(is_last: bool) -> None:
            nonlocal written, due
            if board and (is_last or time.monotonic() >= due):
                due, totals = time.monotonic() + _NOTE_SECONDS, board.totals()
                if totals != written and (self._sources or any(totals.values())):
                    written, usual = totals, board.words[USUAL_NS_PER_MB]
                    spool.writer.note(
                        "stage",
                        sources=self._sources,
                        problem=self._problem,
                        immutable=self._is_immutable,
                        usual_ns_per_mb=usual,
                        **totals,
                    )

        return note

    def close(self) -> None:
        if self._job:
            self._job.end()
