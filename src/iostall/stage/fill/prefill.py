"""`iostall stage fill`: copies a source before a job needs it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from iostall.errors import IostallError
from iostall.stage.fill import copying
from iostall.stage.fill.pace import FillPace
from iostall.stage.fill.window import MAX_IN_FLIGHT, Window
from iostall.stage.job import Job
from iostall.stage.names import Names
from iostall.stage.settings import Settings

_TIMED_FILES = 4  # the first files are read one by one, to time a lone read
_MAX_PROBLEMS = 5


@dataclass
class Filled:
    """The keys of `stage fill --json`."""

    source: str
    local: str
    files: int = 0  # in the source, of those that are wanted
    held_files: int = 0
    files_without_room: int = 0
    failed_files: int = 0
    copied_bytes: int = 0
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)


class Prefill:
    """``run`` does the work, while another thread may read its progress."""

    def __init__(self, settings: Settings, bytes_per_second: float = math.inf) -> None:
        try:
            job = Job.begin(settings)
        except OSError as error:
            raise IostallError(f"the cache in {settings.local} cannot be used: {error}") from None
        self._job = job
        (dataset,) = job.reader.datasets
        dataset.is_prefill = True
        self.result = Filled(settings.sources[0], dataset.source_cache.path)
        self.done_files = 0
        self.is_listed = False
        pace = FillPace(
            job, dataset.names.prefix, lambda: job.cache.serves_other_jobs(job.generation), bytes_per_second
        )
        self._copier = copying.Copier(dataset, pace, Window(job.shared, job.cache.serves_other_jobs(job.generation)))
        self._lock = threading.Lock()

    @property
    def copied_bytes(self) -> int:
        return self._job.counts.totals()["background_bytes"]

    @property
    def held_by(self) -> str | None:
        return self._copier.pace.held_by

    def run(self) -> None:
        started = time.monotonic()
        names = []
        for name in self._walk(self._copier.dataset.names):
            names.append(name)
            self.result.files += 1
        self.is_listed = True
        for name in names[:_TIMED_FILES]:
            self._copy(name)
        remaining = iter(names[_TIMED_FILES:])
        threads = [
            threading.Thread(target=self._copy_all, args=(remaining,), daemon=True) for _ in range(MAX_IN_FLIGHT)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.result.copied_bytes = self.copied_bytes
        self.result.seconds = time.monotonic() - started

    def close(self) -> None:
        self._copier.pace.release_if_idle()
        self._job.end()
        if (self._copier.dataset.source_cache.notes() or {}).get("keep_seconds"):
            self._job.start_filler()  # which finds the job ended, and waits for the expiry

    def _walk(self, names: Names) -> Iterator[str]:
        """The wanted files. A link to a folder is not followed: it leads outside, or to what is listed anyway."""
        folders = [""]
        while folders:
            folder = folders.pop()
            try:
                with os.scandir(names.prefix + folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                self._fail(folder or ".", error)
                continue
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        if not names.is_excluded(folder + entry.name):
                            folders.append(f"{folder}{entry.name}/")
                    elif names.is_wanted(folder + entry.name) and entry.is_file():
                        yield folder + entry.name

    def _copy_all(self, names: Iterator[str]) -> None:
        for name in names:
            self._copy(name)

    def _copy(self, name: str) -> None:
        outcome = None
        try:
            outcome = self._copier.whole(name, only_share=True)
        except OSError as error:
            self._fail(name, error)
        with self._lock:
            self.done_files += 1
            if outcome == copying.HELD:
                self.result.held_files += 1
            elif outcome == copying.NO_ROOM:
                self.result.files_without_room += 1

    def _fail(self, name: str, error: OSError) -> None:
        with self._lock:
            self.result.failed_files += 1
            if len(self.result.problems) < _MAX_PROBLEMS:
                self.result.problems.append(f"{name}: {error.strerror or error}")
