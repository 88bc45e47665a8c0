"""The maps that this process has of files on the source. A thread moves each to its copy once that is whole."""

from __future__ import annotations

import _thread  # unlike a threading.Thread, it is safe to start in a child that has just been forked
import contextlib
import mmap
import os
import time
from typing import NamedTuple

from . import counters, own_writes, remap
from .copy_maps import CopyMaps, Hold
from .counters import SharedCounters
from .dataset import Dataset, OnSource
from .progress import show_progress
from .store.records import WHOLE, key_of

_POLL_SECONDS = 0.05
_REST_FACTOR = 20  # reading smaps walks all page tables, so it may take only a twentieth of the time
_MOST_MAPS = 8  # of one file. The newest are kept
_MOST_FILES = 4096  # an Arrow map lasts while it is followed, and Linux allows a process 65,530 maps


class _Map(NamedTuple):
    start: int
    end: int
    hold: Hold
    weak_hold: Hold  # one that does not make the map last, for the time after the move
    opener_pid: int


class LiveMaps:
    """It has no lock, since the job may fork at any time. Each change to its lists and its dictionary is one step."""

    def __init__(self, shared: SharedCounters, copy_maps: CopyMaps) -> None:
        self._shared = shared
        self._copy_maps = copy_maps
        self._maps: dict[tuple[Dataset, OnSource], list[_Map]] = {}
        self._thread_turn = _thread.allocate_lock()  # held while the thread runs
        self._has_news = False
        os.register_at_fork(after_in_child=self._after_fork)

    def add(
        self, dataset: Dataset, file: OnSource, start: int, length: int, hold: Hold, weak_hold: Hold | None = None
    ) -> None:
        if len(self._maps) >= _MOST_FILES and (dataset, file) not in self._maps:
            return
        end = start + -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
        maps = self._maps.setdefault((dataset, file), [])
        added = _Map(start, end, hold, weak_hold or hold, os.getpid())
        maps[:] = [*(known for known in maps[1 - _MOST_MAPS :] if known.hold()), added]
        self._has_news = True  # the copy may have become whole since the open
        self._announce(dataset, file)
        self._start_thread()

    def starts_of(self, dataset: Dataset, file: OnSource) -> set[int]:
        return {known.start for known in self._maps.get((dataset, file), ()) if known.hold()}

    def forget(self, dataset: Dataset, name: str) -> None:
        """Lets go of a file that the job is about to change or remove."""
        if file := dataset.on_source.get(name):
            self._maps.pop((dataset, file), None)

    def _announce(self, dataset: Dataset, file: OnSource) -> None:
        self._shared.send("mapped", os.getpid(), dataset.names.prefix + file.name)

    def _after_fork(self) -> None:
        self._thread_turn = _thread.allocate_lock()
        if self._maps:
            self._has_news = True
            with contextlib.suppress(OSError, RuntimeError):
                self._shared.send("forked", os.getpid())
                self._start_thread()

    def _start_thread(self) -> None:
        if self._thread_turn.acquire(blocking=False):
            _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        words = self._shared.words
        copies_seen = -1
        while self._maps and not words[counters.ENDED]:
            time.sleep(_POLL_SECONDS)
            if left_bytes := words[counters.AWAITED_BYTES]:
                show_progress(self._shared, "the mapped files", left_bytes, words[counters.AWAITED_RATE])
            if self._has_news or copies_seen != words[counters.COPIES_FINISHED]:
                self._has_news = False
                copies_seen = words[counters.COPIES_FINISHED]
                self._move_all()
        self._thread_turn.release()
        if self._maps and not words[counters.ENDED]:  # one was added a moment ago
            self._start_thread()

    def _move_all(self) -> None:
        # The maps are noted before the kernel lists its areas. A later map may have an earlier one's addresses, with
        # another offset or protection, so the list holds only for those that were open all the while.
        ready = {}
        for dataset, file in list(self._maps):
            with contextlib.suppress(OSError):
                record = dataset.source_cache.read_record(key_of(file.name))
                if record and record.kind == WHOLE:
                    ready[dataset, file] = list(self._maps.get((dataset, file), ()))
        if not ready:
            return
        started = time.thread_time()
        with contextlib.suppress(OSError):
            areas = list(remap.movable_areas({file.real_path for _, file in ready}))
            for (dataset, file), maps in ready.items():
                own_areas = [area for area in areas if area.path == file.real_path]
                with contextlib.suppress(OSError):  # the map stays on the source
                    _move(dataset, file, maps, own_areas, self._copy_maps)
        for key, maps in ready.items():  # only now, so that a child which was forked meanwhile moves its own maps
            if self._maps.get(key) == maps:  # otherwise a new one waits for the next round
                self._maps.pop(key, None)
        time.sleep(_REST_FACTOR * (time.thread_time() - started))


def _move(dataset: Dataset, file: OnSource, maps: list[_Map], areas: list[remap.Area], copy_maps: CopyMaps) -> None:
    """The source had this version before it was mapped. If it still has, then that is what the map shows."""
    found = dataset.find(file.name) if areas else None
    if found is None:
        return
    with contextlib.closing(found):
        if found.copy is None or found.record.kind != WHOLE or found.record.version != file.version:
            return
        for known in maps:
            is_open = known.hold()
            own_areas = [area for area in areas if known.start <= area.start and area.end <= known.end]
            if is_open is None or not own_areas:
                continue
            with contextlib.suppress(Exception), copy_maps.lock:  # each library has its own error for a closed map
                if found.source is not None and not dataset.is_immutable:
                    copy_maps.add(found.source.origin(), known.start, known.end - known.start, known.weak_hold)
                if own_writes.is_marked(dataset.shared, file.real_path):
                    return
                moved = [remap.move(area, found.copy, is_open) for area in own_areas]
                if all(moved) and known.opener_pid == os.getpid():
                    dataset.counts.add(counters.PASSED, -found.record.size_bytes)
                    dataset.counts.add(counters.MISSED, found.record.size_bytes)
                    dataset.counts.add(counters.MOVED, found.record.size_bytes)
