"""The folder that holds one source's copies.

    notes.json    what it is, and how long it may stay
    ledger        bytes and files charged to it
    0/ to f/      a record for each file, and its copy
    parts/        what is being written, and a marker for each link that stands where a copy was

Bytes are charged before they are written and refunded after they are gone, so a kill can only make the cache smaller.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import posix
import struct
from collections.abc import Iterator
from typing import Any

from . import records
from .blocks import SEALED_MODE, Claim, Copy, blocks_in, write_all
from .locks import BusyError, Lock
from .records import BLOCKS, WHOLE, Record

PAGE_BYTES = 4096
_RECORD_BYTES = 256  # an inode
_LINK_BYTES = _RECORD_BYTES + PAGE_BYTES
_SHARDS = "0123456789abcdef"
_LEDGER = struct.Struct("<qq")
_LEDGER_SECONDS = 2.0


def charge_for(record: Record) -> int:
    """The blocks of a copy with holes are charged as they are filled."""
    held = {WHOLE: record.size_bytes, BLOCKS: blocks_in(record.size_bytes)}.get(record.kind, 0)
    return _RECORD_BYTES + -(-held // PAGE_BYTES) * PAGE_BYTES


class SourceCache:
    def __init__(self, path: str) -> None:
        self.path, self._ledger = path, f"{path}/ledger"

    def create(self, notes: dict[str, Any]) -> None:
        for folder in ("", "parts", *_SHARDS):
            os.mkdir(f"{self.path}/{folder}", 0o700)
        self._write(self._ledger, _LEDGER.pack(0, 0))
        self.write_notes(notes)

    def notes(self) -> dict[str, Any] | None:
        """None if it is damaged, or half made or removed."""
        try:
            self.usage()
            with open(posix.open(f"{self.path}/notes.json", os.O_RDONLY), "rb") as file:
                return {**json.load(file), "used_unix_seconds": os.fstat(file.fileno()).st_mtime}
        except (OSError, ValueError, TypeError):
            return None

    def write_notes(self, notes: dict[str, Any]) -> None:
        self._write(part := self._part(), json.dumps(notes).encode())
        posix.rename(part, f"{self.path}/notes.json")

    def touch(self) -> None:
        os.utime(f"{self.path}/notes.json")

    def usage(self) -> tuple[int, int]:
        """Bytes, and files of which something is held."""
        descriptor = posix.open(self._ledger, os.O_RDONLY)
        try:
            return _read_ledger(descriptor)
        finally:
            os.close(descriptor)

    def book(self, size_bytes: int, files: int = 0) -> None:
        with Lock(self._ledger, 0, 1, _LEDGER_SECONDS) as lock:
            used, count = _read_ledger(lock.descriptor)
            write_all(lock.descriptor, _LEDGER.pack(max(0, used + size_bytes), max(0, count + files)), 0)

    def claim(self, key: str, patience_seconds: float) -> Lock:
        """Whoever changes a record holds this."""
        return Lock(self._ledger, 1 + int(key[:15], 16), 1, patience_seconds)

    def look(self, key: str) -> Record | None:
        try:
            return records.decode(os.readlink(f"{self.path}/{key[0]}/{key}"))
        except (FileNotFoundError, ValueError):
            return None

    def keys(self) -> Iterator[str]:
        for shard in _SHARDS:
            with os.scandir(f"{self.path}/{shard}") as entries:
                yield from (entry.name for entry in entries if "-" not in entry.name)

    def copy_path(self, key: str, record: Record) -> str:
        return f"{self.path}/{key[0]}/{key}-{record.version}{record.suffix if record.kind == WHOLE else '-blocks'}"

    def open_copy(self, key: str, record: Record) -> int | None:
        """None if there is none, or it is not as it was left."""
        if record.kind != WHOLE and record.kind != BLOCKS:
            return None
        try:
            descriptor = posix.open(self.copy_path(key, record), os.O_RDONLY | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP):
                return None
            raise
        found, size_bytes = os.fstat(descriptor), record.size_bytes
        if record.kind == WHOLE:
            if found.st_size == size_bytes and found.st_mtime_ns == record.copy_mtime_ns:
                return descriptor
        elif found.st_size == size_bytes + blocks_in(size_bytes):
            return descriptor
        os.close(descriptor)
        return None

    def note(self, key: str, record: Record) -> None:
        os.symlink(record.encode(), part := self._part())
        posix.rename(part, f"{self.path}/{key[0]}/{key}")

    def put(self, key: str, record: Record, data: bytes = b"") -> Record:
        """Adds what has been charged for. The record goes first, so that no copy is ever without one."""
        part = self._part()
        try:
            if record.kind == WHOLE:
                self._write(part, data)
                record = self._seal(part, record)
            elif record.kind == BLOCKS:
                self._write(part, b"")
                posix.truncate(part, record.size_bytes + blocks_in(record.size_bytes))
            self.note(key, record)
        except OSError:
            with contextlib.suppress(OSError):
                posix.unlink(part)
            self.book(-charge_for(record), -has_copy(record))
            raise
        if has_copy(record):
            posix.rename(part, self.copy_path(key, record))
        return record

    def make_whole(self, key: str, record: Record, patience_seconds: float) -> Record | None:
        """A copy whose every block is filled loses its map. Those who have it open then look again."""
        path, whole = self.copy_path(key, record), record._replace(kind=WHOLE)
        with Claim(path, record.size_bytes, 0, record.size_bytes, patience_seconds) as claim:
            if not claim.is_intact() or claim.missing(0, record.size_bytes):
                return None
            charged = charge_for(record) + claim.filled_bytes()
            os.ftruncate(claim.descriptor, record.size_bytes)
            whole = self._seal(path, whole)
            posix.rename(path, self.copy_path(key, whole))
            self.note(key, whole)
        self.book(charge_for(whole) - charged)
        return whole

    def drop(self, key: str, record: Record) -> int:
        """Returns the bytes that it frees."""
        freed = charge_for(record)
        if record.kind == BLOCKS and (descriptor := self.open_copy(key, record)) is not None:
            freed += Copy(descriptor, record.size_bytes, False).filled_bytes()
            os.close(descriptor)
        with contextlib.suppress(FileNotFoundError):
            posix.unlink(self.copy_path(key, record))
        posix.unlink(f"{self.path}/{key[0]}/{key}")
        self.book(-freed, -has_copy(record))
        return freed

    def retire(self, key: str, record: Record, source_path: str) -> None:
        """Drops a whole copy whose path a running job may hold. A link to the source takes its place in one step."""
        path = self.copy_path(key, record)
        freed = charge_for(record)
        with contextlib.suppress(FileExistsError):  # this version has been retired before
            self._write(f"{self.path}/parts/{os.path.basename(path)}", b"")
            freed -= _LINK_BYTES
        os.symlink(source_path, part := self._part())
        posix.rename(part, path)
        posix.unlink(f"{self.path}/{key[0]}/{key}")
        self.book(-freed, -1)

    def drop_unchecked_since(self, generation: int) -> None:
        for key in self.keys():
            with contextlib.suppress(BusyError), self.claim(key, 0):
                if (record := self.look(key)) and record.generation < generation:
                    self.drop(key, record)

    def tidy(self) -> None:
        """Removes what killed writers left, and the links of retired copies. No job may be using the shelf."""
        for name in os.listdir(f"{self.path}/parts"):
            is_marker = "-" in name
            if is_marker and os.path.islink(link := f"{self.path}/{name[0]}/{name}"):
                posix.unlink(link)
            posix.unlink(f"{self.path}/parts/{name}")
            if is_marker:
                self.book(-_LINK_BYTES)

    def remove(self) -> None:
        """Without its notes it counts as damaged, so whoever comes next finishes a removal that was cut short."""
        import shutil

        for name in ("notes.json", "ledger"):
            with contextlib.suppress(FileNotFoundError):
                posix.unlink(f"{self.path}/{name}")
        for last in (False, True):  # a write that was under way may add one more file
            if os.path.lexists(self.path):
                shutil.rmtree(self.path, ignore_errors=not last)

    def _part(self) -> str:
        return f"{self.path}/parts/{os.urandom(8).hex()}"

    @staticmethod
    def _write(path: str, data: bytes) -> None:
        descriptor = posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            write_all(descriptor, data, 0)
        finally:
            os.close(descriptor)

    @staticmethod
    def _seal(path: str, record: Record) -> Record:
        """It gets the source's time, as nearly as this disk keeps it."""
        os.chmod(path, SEALED_MODE)
        os.utime(path, ns=(record.copy_mtime_ns, record.copy_mtime_ns))
        return record._replace(copy_mtime_ns=os.stat(path).st_mtime_ns)


def has_copy(record: Record) -> bool:
    return record.kind in (WHOLE, BLOCKS)


def _read_ledger(descriptor: int) -> tuple[int, int]:
    if len(data := os.pread(descriptor, _LEDGER.size, 0)) != _LEDGER.size:
        raise OSError("the cache's ledger is damaged")
    return _LEDGER.unpack(data)
