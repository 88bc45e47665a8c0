"""Brings a file, or a range of it, into the cache at the pace allowed. Any method may raise OSError."""

import contextlib
import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from iostall.stage import ranges
from iostall.stage.dataset import SMALL_BYTES, Dataset
from iostall.stage.fill.pace import FillPace
from iostall.stage.fill.window import Window
from iostall.stage.found import Found
from iostall.stage.source_file import LONG_TICK_NS
from iostall.stage.store.blocks import BLOCK_BYTES
from iostall.stage.store.records import BLOCKS, WHOLE, WRITTEN

HELD, ELSEWHERE, NO_ROOM, LEFT_OUT = "held", "elsewhere", "no room", "left out"
_LANES = 4  # for one large file
_PIECE_BYTES = 1 << 20


class Copier:
    """Threads share it."""

    def __init__(self, dataset: Dataset, pace: FillPace, window: Window) -> None:
        self.dataset, self.pace, self._window = dataset, pace, window
        dataset.in_background = True
        self._usual_bytes = 64 * 1024  # a small file's size is known only once it has been read
        self._open = threading.local()  # the large file that each thread was last at

    def ahead(self, name: str, start: int, length: int) -> None:
        """For what the job reads next. A length of 0 is a whole small file."""
        if length:
            if found := self._large(name):
                self._fill(found, start, min(start + length, found.record.size_bytes), is_next=True, only_share=True)
            return
        dataset = self.dataset  # an earlier job's copy needs no room, but a check
        is_due = not dataset.has_seen(name) and (dataset.has_copy(name) or dataset.has_room(self._usual_bytes))
        if is_due and (found := self._find(name, is_next=True)):
            found.close()

    def whole(self, name: str, only_share: bool) -> str:
        """With ``only_share``, what is a peer's to hold is left to it."""
        found = self._find_settled(name, only_share)
        if found is None:
            return ELSEWHERE if only_share and self.dataset.peers else LEFT_OUT
        with contextlib.closing(found):
            if found.record.kind != BLOCKS:
                _refuse_if_changed(found)
                return {WHOLE: HELD, WRITTEN: LEFT_OUT}.get(found.record.kind, NO_ROOM)
            size_bytes = found.record.size_bytes
            lane_bytes = -(-size_bytes // (_LANES * _PIECE_BYTES)) * _PIECE_BYTES
            self._fill(found, 0, _PIECE_BYTES, is_next=False, only_share=only_share)  # alone, so that it is timed
            with ThreadPoolExecutor(_LANES) as pool:
                starts = range(0, size_bytes, lane_bytes)
                done = all(list(pool.map(lambda start: self._lane(name, start, lane_bytes, only_share), starts)))
            if done and not (only_share and self.dataset.peers):
                done = ranges.complete(self.dataset, found, BLOCK_BYTES)
            self.dataset.look_for_change(found)
            _refuse_if_changed(found)
            return HELD if done else NO_ROOM

    def for_peer(self, name: str, size_bytes: int, version: str, start: int, end: int) -> bytes | None:
        """A job waits for it, so it is not paced. What cannot be kept here is not served."""
        if not 0 <= start < end <= min(size_bytes, start + SMALL_BYTES):
            return None
        found = self.dataset.find(name, version=version) if size_bytes <= SMALL_BYTES else self._large(name, version)
        try:
            if not found or (found.record.size_bytes, found.record.version) != (size_bytes, version):
                return None
            if not self.dataset.is_ours(found.key, start) or not ranges.fill(self.dataset, found, start, end):
                return None
            copy = found.view_copy()
            buffer = bytearray(end - start)
            return bytes(buffer) if copy and copy.read_into(memoryview(buffer), start) else None
        finally:
            if found and size_bytes <= SMALL_BYTES:
                found.close()

    def _find_settled(self, name: str, only_share: bool) -> Found | None:
        """A file that has just changed cannot be copied until a tick of the source's clock has passed."""
        found = self._find(name, is_next=False, only_share=only_share)
        if found and 0 < (unsettled_ns := _unsettled_ns(found)) <= 2 * LONG_TICK_NS:
            found.close()
            time.sleep(unsettled_ns / 1e9)
            found = self._find(name, is_next=False, only_share=only_share)
        if found and _unsettled_ns(found):
            found.close()
            raise OSError(errno.EBUSY, "it is still changing, or its server's clock is ahead of this node's")
        return found

    def _find(self, name: str, is_next: bool, only_share: bool = False) -> Found | None:
        if only_share and not self.dataset.may_be_ours(name):
            return None
        admitted = 0 if self.dataset.has_copy(name) else self._usual_bytes
        self.pace.admit(admitted, is_next)
        with self._window.place() as read:
            found = self.dataset.find(name, needs_own_copy=not is_next)
            read.append(size_bytes := found.source_bytes if found else 0)
        if size_bytes:
            self.pace.owe(size_bytes - admitted)
            self._usual_bytes += (size_bytes - self._usual_bytes) // 4
        return found

    def _large(self, name: str, version: str = "") -> Found | None:
        """``version`` is the one that a peer asks for. Otherwise it is the one that the job last opened."""
        last: _Kept | None = getattr(self._open, "last", None)
        if last and last.found.name == name and self._is_current(last.found, version):
            ranges.look_again(self.dataset, last.found)
        elif found := self.dataset.find(name):
            last = self._open.last = _Kept(found)
        else:
            return None
        return last.found

    def _is_current(self, found: Found, version: str) -> bool:
        if not version and (record := self.dataset.shelf.look(found.key)):
            version = record.version
        return not found.is_changed and found.record.kind != WRITTEN and found.record.version == version

    def _lane(self, name: str, start: int, length: int, only_share: bool) -> bool:
        found = self._large(name)
        return bool(found and self._fill(found, start, min(start + length, found.record.size_bytes), False, only_share))

    def _fill(self, found: Found, start: int, end: int, is_next: bool, only_share: bool) -> bool:
        for first, stop in ranges.missing_pieces(self.dataset, found, start, end, _PIECE_BYTES):
            is_ours = not only_share or self.dataset.is_ours(found.key, first)
            if is_ours and not self.dataset.has_room(stop - first):
                return False
            if is_ours or is_next:
                self.pace.admit(stop - first, is_next)
                with self._window.place() as read:
                    before = found.source_bytes
                    if not is_ours:
                        self.dataset.read_peer(found, first, stop, wanted=False)
                    elif not ranges.fill(self.dataset, found, first, stop):
                        return False
                    read.append((stop - first) * (2 * (found.source_bytes - before) > stop - first))
        return True


def _unsettled_ns(found: Found) -> int:
    """For how much longer the file's age keeps it out of the cache."""
    if found.record.kind == WRITTEN and found.source and found.source.has_content():
        return found.source.unsettled_ns
    return 0


def _refuse_if_changed(found: Found) -> None:
    if found.is_changed:
        raise OSError(errno.ESTALE, "it changed while it was copied")


class _Kept:
    """Closes a file when its thread ends or moves on."""

    def __init__(self, found: Found) -> None:
        self.found = found

    def __del__(self) -> None:
        self.found.close()
