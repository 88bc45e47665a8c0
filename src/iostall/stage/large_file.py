"""A large file as the job reads it: from the copy where that is filled, and else from a peer or the source."""

from __future__ import annotations

import errno
import io
import operator
import os
import posix
from collections.abc import Callable
from typing import Any

from ..trace.faults import pass_on_if_from_signal
from . import board as counters
from . import ranges
from .dataset import Dataset, Found
from .store.locks import BusyError
from .store.records import WRITTEN

AT_ONCE_BYTES = 64 << 20  # a whole copy that lacks no more than this is finished while the job waits
_FIRST_AHEAD_BYTES, _MOST_AHEAD_BYTES = 64 << 10, 2 << 20
_STREAK = 3  # reads that follow each other, before it reads ahead. A buffer splits one large read in two


class LargeFile(io.RawIOBase):
    mode = "rb"

    def __init__(self, dataset: Dataset, found: Found, name: Any, on_read: Callable[[int, int], None]) -> None:
        self.name, self._dataset, self._found, self._on_read = name, dataset, found, on_read
        self._copy, self._size_bytes = ranges.copy_of(found), found.record.size_bytes
        self._position = self._streak = self._streak_bytes = self._next = 0
        self._spare, self._spare_at, self._spare_counter = b"", 0, counters.MISSED  # read ahead, and not kept here
        self._direct: io.FileIO | None = None  # once a descriptor has been handed out

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._copy = None
        self._found.close()
        if self._direct:
            self._direct.close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check_open()
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            self.fileno()
        if self._direct:
            return self._direct.seek(offset, whence)
        position = operator.index(offset) + (0, self._position, self._size_bytes)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._direct.readall() if self._direct else self.read(max(0, self._size_bytes - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        self._check_open()
        if self._direct:
            return self._direct.readinto(buffer)
        start = self._position
        view = memoryview(buffer).cast("B")[: max(0, self._size_bytes - start)]
        if not view:
            return 0
        self._on_read(start, len(view))
        follows = start == self._next
        self._streak, self._streak_bytes = (self._streak + 1) * follows, self._streak_bytes * follows + len(view)
        if self._read_copy(view, start):
            self._dataset.tally.add(counters.HIT, count := len(view))
        else:
            count = self._read_pieces(view, start)
        self._position = self._next = start + count
        return count

    def fileno(self) -> int:
        """Never of a copy with holes, which a map or C code would read as zeros."""
        self._check_open()
        if self._direct is None:
            self._direct = io.FileIO(take_descriptor(self._dataset, self._found))
            self._direct.seek(self._position)
        return self._direct.fileno()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")

    def _read_copy(self, view: memoryview, position: int) -> bool:
        try:
            return self._copy is not None and self._copy.read_into(view, position)
        except OSError as error:
            self._give_up_copy(error)
            return False

    def _read_pieces(self, view: memoryview, start: int) -> int:
        done = 0
        while done < len(view):
            piece = view[done : ranges.piece_end(self._dataset, start + done, start + len(view)) - start]
            count, counter = self._read_piece(piece, start + done)
            self._dataset.tally.add(counter, count)
            done += count
            if count < len(piece):  # the source has shrunk
                break
        return done

    def _read_piece(self, piece: memoryview, start: int) -> tuple[int, int]:
        """How much was read, and what it counts as."""
        dataset, found, end = self._dataset, self._found, start + len(piece)
        if self._read_copy(piece, start):
            return len(piece), counters.HIT
        if not self._spare_at <= start <= end <= self._spare_at + len(self._spare):
            ahead = min(max(_FIRST_AHEAD_BYTES, self._streak_bytes), _MOST_AHEAD_BYTES) * (self._streak >= _STREAK)
            stop = ranges.piece_end(dataset, start, min(end + ahead, self._size_bytes))
            if dataset.is_ours(found.key, start) and self._fill(start, stop) and self._read_copy(piece, start):
                return len(piece), counters.MISSED
            data = dataset.read_peer(found, start, stop)
            self._spare_counter = counters.PEER if data else counters.MISSED
            self._spare, self._spare_at = data or dataset.read_source(found, start, stop), start
        data = self._spare[start - self._spare_at : end - self._spare_at]
        piece[: len(data)] = data
        return len(data), self._spare_counter

    def _fill(self, start: int, end: int) -> bool:
        if self._copy is None or self._found.record.kind == WRITTEN:
            self._copy = None
            return False
        try:
            ranges.look_again(self._dataset, self._found)
            self._copy = ranges.copy_of(self._found)
            return ranges.fill(self._dataset, self._found, start, end)
        except BusyError:
            return False
        except OSError as error:
            pass_on_if_from_signal(error)
            self._dataset.tally.add(counters.FAILURES, 1)
            return False

    def _give_up_copy(self, error: OSError) -> None:
        pass_on_if_from_signal(error)
        self._copy = None
        self._dataset.tally.add(counters.FAILURES, 1)


def is_whole(dataset: Dataset, found: Found) -> bool:
    """After a try to make it so."""
    try:
        return ranges.complete(dataset, found, AT_ONCE_BYTES)
    except OSError as error:
        pass_on_if_from_signal(error)
        dataset.tally.add(counters.FAILURES, 1)
        return False


def take_descriptor(dataset: Dataset, found: Found) -> int:
    """Of a complete copy, or else of the source. It is opened anew, so that no forked process shares its position."""
    if is_whole(dataset, found):
        dataset.tally.add(found.counter, found.record.size_bytes)
        return posix.open(f"/proc/self/fd/{found.copy}", os.O_RDONLY)
    dataset.tally.add(counters.PASSED, found.record.size_bytes)
    return posix.open(dataset.names.prefix + found.name, os.O_RDONLY)
