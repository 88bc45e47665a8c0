"""One source as one job sees it: checks each file once, and copies it on the way. Any method may raise OSError."""

from __future__ import annotations

import contextlib
import os
import posix
import stat
import time
from typing import TYPE_CHECKING

from ..trace.memory_file import memory_file
from . import board as counters
from .board import Board
from .names import Names
from .store.cache import Cache
from .store.locks import BusyError, Lock
from .store.records import BLOCKS, SEEN, WHOLE, WRITTEN, Record, key_of, record_of
from .store.shelf import charge_for, has_copy

if TYPE_CHECKING:
    from .peers.client import Peers

SMALL_BYTES = 8 << 20  # up to here a file is copied whole when it is first opened
_STREAM_BYTES = 512 << 10
PATIENCE_SECONDS = 3.0  # with another process's fill of the same bytes


class Found:
    """A file that has been checked. Its descriptors belong to whoever asked."""

    __slots__ = ("copy", "counter", "key", "name", "record", "source", "source_bytes", "source_run")

    def __init__(self, name: str, key: str, record: Record, copy: int | None = None, source: int | None = None) -> None:
        self.name, self.key, self.record, self.copy, self.source = name, key, record, copy, source
        self.source_bytes, self.source_run = 0, (0, 0)  # read from there: in all, and since the last jump
        self.counter = counters.MISSED if copy is None else counters.HIT  # how the job came by the copy

    def close(self) -> None:
        for descriptor in (self.copy, self.source):
            if descriptor is not None:
                os.close(descriptor)
        self.copy = self.source = None


class Dataset:
    def __init__(self, names: Names, cache: Cache, generation: int, board: Board, tally: Board, peers: Peers | None):
        self.names, self.cache, self.board, self.tally, self.peers = names, cache, board, tally, peers
        self.shelf, self._generation = cache.shelf(names.prefix[:-1]), generation
        self.in_background = False  # in the filler, which no read of the job waits for
        self._is_full = False

    def find(self, name: str, needs_own_copy: bool = False) -> Found | None:
        """None if the job must open the source itself. A small file comes with its complete content, or else with
        the open source. ``needs_own_copy`` keeps it here even if it is a peer's to hold."""
        key = key_of(name)
        record = self.shelf.look(key)
        if record and record.generation >= self._generation:
            if (copy := self.shelf.open_copy(key, record)) is not None:
                return Found(name, key, record, copy)
            if record.kind == WRITTEN:
                return None
        self.went_to_source()
        with self.shelf.claim(key, PATIENCE_SECONDS) as claim:
            self.count_wait(claim)
            found = self._recall(name, key) or self._look_at_source(name, key)
            try:
                if found.copy is None and found.record.kind == SEEN:
                    self._stage(found, needs_own_copy)
            except BaseException:
                found.close()
                raise
        if claim.waited_seconds and found.counter == counters.HIT:
            found.counter = counters.MISSED
        return found

    def has_seen(self, name: str) -> bool:
        """Whether this job has dealt with all of it."""
        record = self.shelf.look(key_of(name))
        return bool(record and record.generation >= self._generation and record.kind != BLOCKS)

    def has_copy(self, name: str) -> bool:
        """From any job, and so perhaps stale."""
        return bool((record := self.shelf.look(key_of(name))) and has_copy(record))

    def may_be_ours(self, name: str) -> bool:
        """Every node holds a part of a large file."""
        return self.is_ours(key_of(name)) or os.stat(self.names.prefix + name).st_size > SMALL_BYTES

    def note_write(self, name: str) -> None:
        """From here on, this job reads the file from the source."""
        key = key_of(name)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(BusyError):
                stack.enter_context(self.shelf.claim(key, PATIENCE_SECONDS))
            if record := self.shelf.look(key):
                if record.kind == WRITTEN and record.generation >= self._generation:
                    return
                self.shelf.drop(key, record)
            record = Record(WRITTEN, self._generation)
            if self.charge(charge_for(record)):  # where not even this fits, neither does a copy
                self.shelf.put(key, record)

    def read_source(self, found: Found, start: int, end: int) -> bytes:
        """It is short only if the source is."""
        if found.source is None:
            found.source = posix.open(self.names.prefix + found.name, os.O_RDONLY)
            if not record_of(found.name, os.fstat(found.source), 0).describes(found.record):
                found.record = found.record._replace(kind=WRITTEN)  # so these bytes are not mixed with the copy's
        self.went_to_source()
        if found.record.size_bytes > SMALL_BYTES:  # outside a stream, the kernel would read ahead what is held already
            found.source_run = (found.source_run[0] if start == found.source_run[1] else start, end)
            is_stream = start - found.source_run[0] >= _STREAM_BYTES
            os.posix_fadvise(found.source, 0, 0, os.POSIX_FADV_NORMAL if is_stream else os.POSIX_FADV_RANDOM)
        data = os.pread(found.source, end - start, start)
        while len(data) < end - start and (more := os.pread(found.source, end - start - len(data), start + len(data))):
            data += more
        found.source_bytes += len(data)
        if self.in_background:
            self.tally.add(counters.BACKGROUND, len(data))
        return data

    def read_peer(self, found: Found, start: int, end: int, wanted: bool = True) -> bytes | None:
        if not (self.peers and (peer := self.peers.holder(found.key, start))):
            return None
        started_ns = time.monotonic_ns()
        data = self.peers.fetch(peer, self.names.prefix + found.name, found.record, start, end, wanted)
        if not self.in_background:
            self.tally.add(counters.WAITED_NS, time.monotonic_ns() - started_ns)
        return data

    def is_ours(self, key: str, position: int = 0) -> bool:
        return not (self.peers and self.peers.holder(key, position))

    def has_room(self, size_bytes: int) -> bool:
        """Not a promise. It spares a read whose bytes could not be kept."""
        self._is_full = self._is_full and not self.cache.make_room(size_bytes)
        return not self._is_full

    def charge(self, size_bytes: int, files: int = 0) -> bool:
        if self.cache.charge(self.shelf, size_bytes, files):
            return True
        self._is_full = True
        self.tally.add(counters.REFUSALS, 1)
        self.board.send("full")
        return False

    def went_to_source(self) -> None:
        now = self.board.words[counters.SOURCE_USED_NS] = time.monotonic_ns()
        if not self.in_background:
            self.board.words[counters.JOB_WAITED_NS] = now

    def count_wait(self, lock: Lock) -> None:
        if lock.waited_seconds and not self.in_background:
            self.tally.add(counters.WAITED_NS, int(lock.waited_seconds * 1e9))

    def count_time(self, size_bytes: int, started_ns: int) -> None:
        """What the source costs, from which a report works out what the hits have saved."""
        if self.board.words[counters.FILLS_IN_FLIGHT] <= self.in_background:
            self.tally.add(counters.TIMED_BYTES, size_bytes)
            self.tally.add(counters.TIMED_NS, time.monotonic_ns() - started_ns)

    def _recall(self, name: str, key: str) -> Found | None:
        """What an earlier job left, if the source still agrees."""
        if (record := self.shelf.look(key)) is None:
            return None
        if record.generation < self._generation:
            if not self._is_current(name, record):
                self.shelf.drop(key, record)
                return None
            self.shelf.note(key, record := record._replace(generation=self._generation))
        copy = self.shelf.open_copy(key, record)
        if copy is None and has_copy(record):  # damaged
            self.tally.add(counters.FAILURES, 1)
            self.shelf.drop(key, record)
            return None
        return Found(name, key, record, copy)

    def _is_current(self, name: str, record: Record) -> bool:
        started_ns = time.monotonic_ns()
        try:
            return record.is_settled and record_of(name, os.stat(self.names.prefix + name), 0).describes(record)
        except OSError:
            return False
        finally:
            self.tally.add(counters.CHECKED_NS, (time.monotonic_ns() - started_ns) * (not self.in_background))

    def _look_at_source(self, name: str, key: str) -> Found:
        path, started_ns = self.names.prefix + name, time.monotonic_ns()
        # The filler must not wait on a pipe. The job gets this very descriptor if the file is not one to copy.
        source = posix.open(path, os.O_RDONLY | os.O_NONBLOCK * self.in_background)
        try:
            status = os.fstat(source)
            record = record_of(name, status, self._generation)
            if not (stat.S_ISREG(status.st_mode) and status.st_size and self.names.holds(source)):
                record = record._replace(kind=WRITTEN)
        except BaseException:
            os.close(source)
            raise
        self.count_time(0, started_ns)
        return Found(name, key, record, source=source)

    def _stage(self, found: Found, needs_own_copy: bool) -> None:
        size_bytes = found.record.size_bytes
        if size_bytes > SMALL_BYTES:
            self._keep(found, BLOCKS)
            return
        keeps = needs_own_copy or self.is_ours(found.key)
        if keeps and not self.has_room(charge_for(found.record._replace(kind=WHOLE))):
            return
        if not keeps and found.source is not None:
            self._keep(found, SEEN)
        data = self.read_peer(found, 0, size_bytes, wanted=keeps or not self.in_background)
        if data:
            found.counter = counters.PEER
        elif keeps:
            started_ns = time.monotonic_ns()
            data = self.read_source(found, 0, size_bytes)
            self.count_time(size_bytes, started_ns)
        if data and len(data) == size_bytes and found.record.kind == SEEN:
            if keeps:
                self._keep(found, WHOLE, data)
            if found.copy is None:
                found.copy = _in_memory(data)

    def _keep(self, found: Found, kind: str, data: bytes = b"") -> None:
        """If it cannot be kept, what was read for it still serves the job."""
        record = found.record._replace(kind=kind)
        try:
            if earlier := self.shelf.look(found.key):
                self.shelf.drop(found.key, earlier)
            if self.charge(charge_for(record), has_copy(record)):
                found.record = self.shelf.put(found.key, record, data)
                found.copy = self.shelf.open_copy(found.key, found.record)
        except OSError:
            self.tally.add(counters.FAILURES, 1)


def _in_memory(data: bytes) -> int:
    """A complete file that is on no disk, and that cannot be written."""
    with open(memory_file("iostall"), "wb") as file:
        file.write(data)
        file.flush()
        return posix.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
