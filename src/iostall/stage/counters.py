"""What the processes of one job on one node share: counters, a few signals, and a pipe to the background filler.

It is anonymous memory, which others reach through its creator's /proc entry. So it cannot outlive the job, and a full
or truncated disk cannot fault it.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import posix
import select
import zlib
from typing import Any

from ..system.memory_file import memory_file
from .path_set import PathSet

COUNTERS = (
    "hit_bytes",  # read from this node's cache
    "peer_bytes",  # from a peer's
    "missed_bytes",  # from the source, on their way into the cache
    "passed_bytes",  # the size of files for which the job was given the source itself
    "background_bytes",  # from the source, ahead of the job or for a peer
    "timed_bytes",  # of the misses that had the path to themselves
    "timed_ns",
    "waited_ns",  # for another process's fill, or for a peer
    "checked_ns",  # for the source to confirm a copy
    "refusals",  # for lack of room
    "failures",
    "moved_bytes",  # the missed bytes of files whose maps have moved to their copies
)
HIT, PEER, MISSED, PASSED, BACKGROUND, TIMED_BYTES, TIMED_NS, WAITED_NS, CHECKED_NS, REFUSALS, FAILURES = range(11)
MOVED = 11
# Words of the header, after its token. Times are monotonic.
ENDED, JOB_WAITED_NS, SOURCE_USED_NS, FILLS_IN_FLIGHT, USUAL_NS_PER_MB = range(2, 7)
HAS_CHANGED_FILES, WRITE_ROUND = range(7, 9)  # see own_writes.py
# Those about large files. While the job's page faults wait for the filler, AWAITED_BYTES is what it has left to copy.
COPIES_FINISHED, AWAITED_BYTES, AWAITED_RATE, PROGRESS_SHOWN_NS, IS_DISK_SLOWER = range(11, 16)
FAILED_HOOK = "failed hook"  # the topic under which a process says why it cannot stage a library's reads
NO_COORDINATOR = "no coordinator"  # and the one under which a fill says why it gets no slot

_ROW_WORDS = 16
_ROWS = 4096  # a row of counters for each process. Two processes that share a row can only lose a count
_NOTE_BYTES = 2048
_NOTES = 64
_NOTES_AT = 8 * _ROW_WORDS * (1 + _ROWS)
_PATH_SETS_AT = _NOTES_AT + _NOTE_BYTES * _NOTES
_PATH_SET_BYTES = 4 << 20  # with 100,000 paths in it, it takes one in 3,000 others for one of them
_SIZE_BYTES = _PATH_SETS_AT + 3 * _PATH_SET_BYTES
_F_SETPIPE_SZ = 1031


class SharedCounters:
    def __init__(self, address: list[Any] | None = None) -> None:
        """Creates the shared memory, or attaches to that at ``address``. Raises OSError if its job has ended."""
        self.pipe = -1
        self._memory_file = -1
        if address is None:
            address = self._create()
        else:
            self._attach(*address)
        self.address = address
        self.words = memoryview(self._memory).cast("q")
        self.lock_path = f"/proc/self/fd/{self._memory_file}"
        # Real paths of the files that the job has changed in any way, has renamed or removed, and has mapped a copy of.
        self.changed_paths = self._path_set(0)
        self.replaced_paths = self._path_set(1)
        self.mapped_paths = self._path_set(2)

    def __del__(self, close: Any = os.close) -> None:
        for descriptor in (self.pipe, self._memory_file):
            if descriptor >= 0:
                close(descriptor)

    def _create(self) -> list[Any]:
        self._memory_file = memory_file("iostall-stage")
        os.ftruncate(self._memory_file, _SIZE_BYTES)
        self._memory = mmap.mmap(self._memory_file, _SIZE_BYTES)
        token = os.urandom(16)
        self._memory[:16] = token
        ends = os.pipe()
        self.pipe = _open_pipe(f"/proc/self/fd/{ends[0]}")
        for end in ends:
            os.close(end)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.pipe, _F_SETPIPE_SZ, 1 << 20)
        return [os.getpid(), self._memory_file, self.pipe, token.hex()]

    def _attach(self, pid: int, descriptor: int, pipe: int, token: str) -> None:
        if not _is_shared_memory(pid, descriptor):
            raise FileNotFoundError("the job has ended")
        self._memory_file = posix.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR)
        if os.pread(self._memory_file, 16, 0).hex() != token:
            raise FileNotFoundError("the job has ended")
        self._memory = mmap.mmap(self._memory_file, _SIZE_BYTES)
        self.pipe = _open_pipe(f"/proc/{pid}/fd/{pipe}")

    def _path_set(self, index: int) -> PathSet:
        start = _PATH_SETS_AT + index * _PATH_SET_BYTES
        return PathSet(memoryview(self._memory)[start : start + _PATH_SET_BYTES])

    def is_over(self) -> bool:
        return bool(self.words[ENDED]) or not _is_shared_memory(*self.address[:2])

    def add(self, counter: int, amount: int) -> None:
        self.words[(1 + os.getpid() % _ROWS) * _ROW_WORDS + counter] += amount

    def totals(self) -> dict[str, int]:
        rows = self.words[_ROW_WORDS : _NOTES_AT // 8]
        return {name: sum(rows[index::_ROW_WORDS]) for index, name in enumerate(COUNTERS)}

    def send(self, *message: object) -> None:
        """Sends to the filler without waiting. A message too long for the pipe, or for one write to it, is dropped."""
        line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
        if len(line) <= select.PIPE_BUF:
            with contextlib.suppress(BlockingIOError):
                os.write(self.pipe, line)

    def publish(self, topic: str, value: object) -> None:
        """Shares a small value with the job's other processes. Another topic may overwrite it."""
        text = json.dumps([topic, value]).encode().ljust(_NOTE_BYTES - 4)
        if len(text) == _NOTE_BYTES - 4:
            self._memory[_place_of(topic)] = zlib.crc32(text).to_bytes(4, "little") + text

    def lookup(self, topic: str) -> Any:
        note = self._memory[_place_of(topic)]
        if zlib.crc32(note[4:]).to_bytes(4, "little") != note[:4]:
            return None
        found, value = json.loads(note[4:])
        return value if found == topic else None


def _place_of(topic: str) -> slice:
    start = _NOTES_AT + zlib.crc32(ascii(topic).encode()) % _NOTES * _NOTE_BYTES
    return slice(start, start + _NOTE_BYTES)


def _is_shared_memory(pid: int, descriptor: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith("/memfd:iostall-stage")
    except OSError:
        return False


def _open_pipe(path: str) -> int:
    """Opens the pipe for both reading and writing, so that a write never meets SIGPIPE."""
    return posix.open(path, os.O_RDWR | os.O_NONBLOCK)
