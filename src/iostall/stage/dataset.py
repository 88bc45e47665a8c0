"""One source as one job sees it: checks each file as it is opened, and copies it on the way.

Any method may raise OSError.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, NamedTuple

from . import counters, own_writes
from .found import Found
from .names import Names
from .source_file import SourceFile
from .store.locks import BusyError, Lock
from .store.records import BLOCKS, SEEN, WHOLE, WRITTEN, Record, key_of, suffix_of
from .store.source_cache import footprint_of, has_copy

if TYPE_CHECKING:
    from .counters import SharedCounters
    from .peers.client import Peers
    from .settings import Settings
    from .store.cache import Cache

SMALL_BYTES = 8 << 20  # up to here a file is copied whole when it is first opened
_STREAM_BYTES = 512 << 10
PATIENCE_SECONDS = 3.0  # the longest wait for another process that is filling the same bytes


class OnSource(NamedTuple):
    """A large file that this process reads from the source while the filler copies it."""

    name: str
    real_path: str
    version: str
    size_bytes: int
    mtime_ns: int


class Dataset:
    def __init__(
        self,
        names: Names,
        settings: Settings,
        generation: int,
        cache: Cache,
        shared: SharedCounters,
        counts: SharedCounters,
        peers: Peers | None,
    ) -> None:
        self.names = names
        self.cache = cache
        self.shared = shared
        self.counts = counts
        self.peers = peers
        self.source_cache = cache.source_cache(names.prefix[:-1])
        self.is_immutable = settings.is_immutable or settings.is_unchecked
        self.in_background = False  # in the filler, which no read of the job waits for
        self.is_prefill = False  # in `stage fill`, whose copies are for later jobs
        self.on_source: dict[str, OnSource | None] = {}  # by name. None if it was opened in more than one version
        self.copying_seconds = 0.0  # for which this process has waited for its own copies of large files
        self._generation = generation
        self.mounts = settings.mounts
        self.is_full = False

    def find(self, name: str, path: str = "", needs_own_copy: bool = False, version: str = "") -> Found | None:
        """Checks a file against the source, and copies it if it is small. None means that the job opens the source.

        A small file comes with its complete content, or else with the open source. ``path`` is the job's own path to
        the file. ``needs_own_copy`` keeps a copy on this node even if a peer is the file's holder. ``version`` is the
        one that a peer has just seen at the source.
        """
        key = key_of(name)
        record = self.source_cache.read_record(key)
        if record and record.generation < self._generation:
            record = None
        if record and record.kind == WRITTEN:
            return None
        found = None
        if record and (self.is_immutable or (record.is_settled and record.version == version)):
            copy = self.source_cache.open_copy(key, record)
            if copy is not None:
                return Found(name, key, record, copy)
            if record.kind == SEEN:
                found = Found(name, key, record)
        if self.is_immutable:
            self.went_to_source()  # so that the prefetch checks the next files ahead of the job
        started_ns = time.monotonic_ns()
        found = found or self._look_at_source(name, key, path or self.names.prefix + name)
        checked_ns = time.monotonic_ns() - started_ns
        try:
            if found.record.kind == SEEN and not (record and self._attach(found, record)):
                self._recall_or_stage(found, needs_own_copy)
            is_large = found.record.size_bytes > SMALL_BYTES
            if is_large and found.record.kind != WRITTEN and not found.is_complete():
                self._confirm(found)
        except BaseException:
            found.close()
            raise
        if found.counter == counters.MISSED:
            self.count_time(0, checked_ns)
        elif not self.in_background:
            self.counts.add(counters.CHECKED_NS, checked_ns)
        return found

    def has_seen(self, name: str) -> bool:
        """Whether this job has already checked the file, and has no blocks of it left to fill."""
        record = self.source_cache.read_record(key_of(name))
        return bool(record and record.generation >= self._generation and record.kind != BLOCKS)

    def has_copy(self, name: str) -> bool:
        """Whether any job has left a copy of the file. That copy may be stale."""
        record = self.source_cache.read_record(key_of(name))
        return record is not None and has_copy(record)

    def may_be_ours(self, name: str) -> bool:
        """Whether this node may be a holder of the file. Every node holds a part of each large file."""
        return self.is_ours(key_of(name)) or os.stat(self.names.prefix + name).st_size > SMALL_BYTES

    def note_write(self, name: str) -> None:
        """From here on, this job reads the file from the source."""
        key = key_of(name)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(BusyError):
                stack.enter_context(self.source_cache.claim(key, PATIENCE_SECONDS))
            if record := self.source_cache.read_record(key):
                if record.kind == WRITTEN and record.generation >= self._generation:
                    return
                self._drop(name, key, record)
            record = Record(WRITTEN, self._generation)
            if self.allocate(footprint_of(record)):  # where not even this fits, neither does a copy
                self.source_cache.put(key, record)

    def hold_source(self, found: Found) -> SourceFile:
        """Returns the source's open file. If the copy was served without a check, this opens and checks it now."""
        if found.source is None:
            source = SourceFile(self.names.prefix + found.name, self.mounts)
            found.source = source
            if not source.has_content() or source.read_version() != found.record.version:
                found.is_changed = True
                # A new mode or hard link gives another version too, and breaks no promise about the content.
                copied = (found.record.size_bytes, found.record.copy_mtime_ns)
                found.is_lost = (source.status.size_bytes, source.status.mtime_ns) != copied
                self._forget(found.name, found.key)
        return found.source

    def leave_to_filler(self, found: Found, lacking_bytes: int) -> None:
        """The filler does not yield to this open, or a job that opens the file for each sample would get no copy."""
        source = self.hold_source(found)
        if found.is_changed or not self.names.holds(source.real_path):
            return
        status = source.status
        file = OnSource(found.name, source.real_path, found.record.version, status.size_bytes, status.mtime_ns)
        for name in (found.name, source.real_path.removeprefix(self.names.prefix)):  # they differ for a link
            earlier = self.on_source.get(name, file)
            self.on_source[name] = file if earlier and earlier.version == file.version else None
        self.shared.send("whole", self.names.prefix + found.name, file.version, lacking_bytes)

    def share_pages(self, found: Found) -> None:
        """Lets a copy and the job's map of the source share the page cache, so that each byte crosses the link once.

        Only a mount that goes by name needs this, since its page cache can hold pages of an earlier file that someone
        still reads. The job's map shows those anyway, but no peer or later job may get them.
        """
        source = self.hold_source(found)
        if not source.file_system.goes_by_name or self.is_immutable or self.peers:
            return
        with self.source_cache.claim(found.key, PATIENCE_SECONDS):
            record = self.source_cache.read_record(found.key)
            is_own = record is not None and record.generation == self._generation and not record.is_requested
            if record and is_own and record.kind == BLOCKS and record.describes(found.record):
                self.source_cache.write_record(found.key, record._replace(is_for_one_job=True))
                source.shares_pages = True

    def look_for_change(self, found: Found) -> None:
        """Updates ``found.is_changed``. While that is false, all bytes read so far belong to the opened version."""
        if found.source is not None and not found.is_changed and not self.is_immutable:
            found.is_changed = found.source.has_changed()

    def read_source(self, found: Found, start: int, end: int) -> bytes:
        """The result is short only if the file is. It may join a copy only if ``found`` is unchanged afterwards."""
        source = self.hold_source(found)
        self.went_to_source()
        if found.record.size_bytes > SMALL_BYTES:
            run_start = found.run[0] if start == found.run[1] else start
            found.run = (run_start, end)
            source.advise(is_stream=start - found.run[0] >= _STREAM_BYTES)
        data = source.read(start, end)
        self.look_for_change(found)
        found.source_bytes += len(data)
        if self.in_background:
            self.counts.add(counters.BACKGROUND, len(data))
        return data

    def read_peer(self, found: Found, start: int, end: int, wanted: bool = True) -> bytes | None:
        if not self.peers:
            return None
        peer = self.peers.holder(found.key, start)
        if not peer:
            return None
        started_ns = time.monotonic_ns()
        data = self.peers.fetch(peer, self.names.prefix + found.name, found.record, start, end, wanted)
        if not self.in_background:
            self.counts.add(counters.WAITED_NS, time.monotonic_ns() - started_ns)
        return data

    def is_ours(self, key: str, position: int = 0) -> bool:
        return not (self.peers and self.peers.holder(key, position))

    def has_room(self, size_bytes: int) -> bool:
        """A hint that avoids reading bytes which the cache could not keep. It allocates nothing."""
        self.is_full = self.is_full and not self.cache.make_room(size_bytes)
        return not self.is_full

    def allocate(self, size_bytes: int, files: int = 0) -> bool:
        if self.cache.allocate(self.source_cache, size_bytes, files):
            return True
        self.is_full = True
        self.counts.add(counters.REFUSALS, 1)
        self.shared.send("full")
        return False

    def went_to_source(self) -> None:
        now = time.monotonic_ns()
        self.shared.words[counters.SOURCE_USED_NS] = now
        if not self.in_background:
            self.shared.words[counters.JOB_WAITED_NS] = now

    def count_wait(self, lock: Lock) -> None:
        if lock.waited_seconds and not self.in_background:
            self.counts.add(counters.WAITED_NS, int(lock.waited_seconds * 1e9))

    def count_time(self, size_bytes: int, duration_ns: int) -> None:
        """Times a source read that no other fill disturbed."""
        own_fills = 1 if self.in_background else 0
        if self.shared.words[counters.FILLS_IN_FLIGHT] <= own_fills:
            self.counts.add(counters.TIMED_BYTES, size_bytes)
            self.counts.add(counters.TIMED_NS, duration_ns)

    def _look_at_source(self, name: str, key: str, path: str) -> Found:
        """Opens the source's file. The result's record is SEEN if the file may be copied, and else WRITTEN."""
        # The filler must not wait on a pipe. The job gets this very descriptor if the file is not one to copy.
        try:
            source = SourceFile(path, self.mounts, os.O_NONBLOCK if self.in_background else 0)
        except FileNotFoundError:
            self._forget(name, key)
            raise
        try:
            status = source.status
            is_settled = not source.unsettled_ns
            is_wanted = self.names.holds(source.real_path) and not own_writes.is_marked(self.shared, source.real_path)
            if source.has_content() and is_wanted and (is_settled or self.is_immutable):
                record = Record(SEEN, self._generation, status.size_bytes, source.read_version(), is_settled)
                record = record._replace(
                    copy_mtime_ns=status.mtime_ns, suffix=suffix_of(name), is_requested=self.is_prefill
                )
            else:
                self._forget(name, key)
                record = Record(WRITTEN, self._generation, status.size_bytes)
        except BaseException:
            source.close()
            raise
        return Found(name, key, record, source=source)

    def _may_reuse(self, found: Found, record: Record) -> bool:
        is_of_this_job = record.generation >= self._generation
        if not record.describes(found.record) or (record.is_for_one_job and not is_of_this_job):
            return False
        if self.is_immutable:
            return True
        has_change_times = found.source is not None and found.source.file_system.has_change_times
        return record.is_settled and (is_of_this_job or has_change_times or record.is_requested)

    def _attach(self, found: Found, record: Record) -> bool:
        """Whether the record's copy is intact and of the version that was found."""
        if self._may_reuse(found, record):
            copy = self.source_cache.open_copy(found.key, record)
            if copy is not None:
                found.record = record
                found.copy = copy
                found.counter = counters.HIT
        return found.copy is not None

    def _recall_or_stage(self, found: Found, needs_own_copy: bool) -> None:
        with self.source_cache.claim(found.key, PATIENCE_SECONDS) as claim:
            self.count_wait(claim)
            is_recorded = self._recall(found)
            if found.copy is None and found.record.kind == SEEN:
                self.went_to_source()
                self._stage(found, needs_own_copy, is_recorded)
        if claim.waited_seconds and found.counter == counters.HIT:
            self.went_to_source()
            found.counter = counters.MISSED

    def _recall(self, found: Found) -> bool:
        """Takes over what another process or an earlier job left, or drops it. Returns whether a record is left."""
        record = self.source_cache.read_record(found.key)
        if record is None:
            return False
        if record.kind == WRITTEN and record.generation >= self._generation:
            found.record = found.record._replace(kind=WRITTEN)
            return True
        if self._may_reuse(found, record):
            renewed = record._replace(
                generation=max(record.generation, self._generation), is_requested=record.is_requested or self.is_prefill
            )
            if renewed.kind == SEEN or self._attach(found, renewed):
                if renewed != record:
                    self.source_cache.write_record(found.key, renewed)
                return True
            self.counts.add(counters.FAILURES, 1)  # the copy is damaged
        self._drop(found.name, found.key, record)
        return False

    def _confirm(self, found: Found) -> None:
        if found.source is not None and not self.is_immutable and not found.source.confirm(found.record.version):
            found.is_changed = True

    def _stage(self, found: Found, needs_own_copy: bool, is_recorded: bool) -> None:
        size_bytes = found.record.size_bytes
        if size_bytes > SMALL_BYTES:
            self._keep(found, BLOCKS)
            return
        keeps = needs_own_copy or self.is_ours(found.key)
        if keeps and not self.has_room(footprint_of(found.record._replace(kind=WHOLE))):
            return
        if not keeps and not is_recorded:
            self._keep(found, SEEN)
        data = self.read_peer(found, 0, size_bytes, wanted=keeps or not self.in_background)
        if data:
            found.counter = counters.PEER
        elif keeps:
            self._confirm(found)
            started_ns = time.monotonic_ns()
            data = self.read_source(found, 0, size_bytes)
            self.count_time(size_bytes, time.monotonic_ns() - started_ns)
        if data and len(data) == size_bytes and not found.is_changed:
            if keeps:
                self._keep(found, WHOLE, data)
            if found.copy is None:
                found.hold_in_memory(data)

    def _keep(self, found: Found, kind: str, data: bytes = b"") -> None:
        """Adds the file to the cache. If that fails, the bytes already read still serve the job."""
        record = found.record._replace(kind=kind)
        try:
            if earlier := self.source_cache.read_record(found.key):
                self._drop(found.name, found.key, earlier)
            if self.allocate(footprint_of(record), has_copy(record)):
                found.record = self.source_cache.put(found.key, record, data)
                found.copy = self.source_cache.open_copy(found.key, found.record)
        except OSError:
            self.counts.add(counters.FAILURES, 1)

    def _forget(self, name: str, key: str) -> None:
        """Drops the copy of a file that is gone or has changed. Whoever holds the claim is dealing with it."""
        if self.source_cache.read_record(key):
            with contextlib.suppress(BusyError), self.source_cache.claim(key, 0):
                record = self.source_cache.read_record(key)
                if record and record.kind != WRITTEN:
                    self._drop(name, key, record)

    def _drop(self, name: str, key: str, record: Record) -> None:
        """Only a job that began before the copy's last check can have been given its path."""
        if record.kind == WHOLE and self.cache.is_in_use(self.source_cache, record.generation):
            self.source_cache.retire(key, record, self.names.prefix + name)
        else:
            self.source_cache.drop(key, record)
