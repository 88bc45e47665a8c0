"""Notes which library or program waits for a file, since that decides whether staging could serve it.

The thread's stack is not unwound. The first word on it that points into code outside the C runtime is taken for the
caller. A word left from an earlier call can mislead one look, so the diagnosis goes by the majority.
"""

import contextlib
import os
import re
import stat
import struct
from collections import Counter

from iostall.collect.threads.inspector import Thread, ThreadSample
from iostall.collect.threads.lines import is_due
from iostall.collect.threads.python_stack import PythonStacks
from iostall.collect.threads.syscalls import is_statx
from iostall.formats import maps
from iostall.formats.file_kinds import is_installed
from iostall.formats.readers import can_be_staged, reader_of
from iostall.recording.schema import State
from iostall.recording.writer import PartWriter
from iostall.system.procfs import KernelFile

_STATES = (State.READ, State.FAULT, State.METADATA)
_STACK_BYTES = 4096
_TRIES = 6  # a short wait may end while the stack is read
_MOST_DESCRIPTORS = 1024
_EARLY_LOOKS = (2, 4)  # in samples, since a map is soon read
_SQLITE_NEIGHBOUR = re.compile(r"-(journal|wal|shm)$")
_SERVED_ARROW_CALLERS = re.compile(r"/(datasets/|pyarrow/(parquet/|feather|ipc))")


class Readers:
    def __init__(self, writer: PartWriter) -> None:
        self._writer = writer
        self._stacks = PythonStacks()
        self._samples: Counter[int] = Counter()
        self._tries_left: Counter[int] = Counter()

    def on_file(self, thread: Thread, sample: ThreadSample, file: int) -> None:
        if sample.state not in _STATES or thread.syscall is None:
            return
        if is_statx(sample.call):  # staging checks its copies so, through ctypes, whatever library reads them
            return
        self._samples[file] += 1
        if self._samples[file] in _EARLY_LOOKS or is_due(self._samples[file]):
            self._tries_left[file] = _TRIES
        if not self._tries_left[file]:
            return
        self._tries_left[file] -= 1
        with contextlib.suppress(OSError, ValueError, OverflowError):
            name = _caller(thread, sample.call)
            if name == "pyarrow" and sample.state != State.FAULT:
                name = self._part_of_arrow(thread)
            if name:
                self._tries_left[file] = 0
                is_writable = _is_open_for_writing(thread, _SQLITE_NEIGHBOUR.sub("", sample.path))
                stageable = not is_writable and can_be_staged(name, is_mapped=sample.state == State.FAULT)
                self._writer.note("reader", file=file, name=name, writable=is_writable, stageable=stageable)

    def _part_of_arrow(self, thread: Thread) -> str | None:
        """pyarrow.dataset scans in the same C++ threads as read_table. Only the Python caller tells them apart."""
        frames = self._stacks.read(f"{os.path.dirname(thread.folder)}/{thread.pid}")
        if not frames:
            return None
        if any(_SERVED_ARROW_CALLERS.search(frame.path) and is_installed(frame.path) for frame in frames):
            return "pyarrow"
        return "pyarrow.dataset" if "/pyarrow/_dataset." in KernelFile(f"{thread.folder}/maps").text() else "pyarrow"


def _caller(thread: Thread, call: str) -> str | None:
    """``call`` is the thread's line in /proc, which ends with its stack pointer and its next instruction."""
    stack_pointer, instruction = (int(word, 16) for word in call.split()[-2:])
    with open(f"{thread.folder}/mem", "rb", buffering=0) as memory:
        stack = os.pread(memory.fileno(), _STACK_BYTES, stack_pointer & ~7)
    if thread.syscall is None or thread.syscall.head(256) != call:
        return None
    lines = KernelFile(f"{thread.folder}/maps").text().split("\n")
    code = maps.parse("\n".join(line for line in lines if " r-xp " in line))
    for address in (instruction, *(word for (word,) in struct.iter_unpack("Q", stack))):
        for file in code:
            if any(address in span for span in file.spans) and (name := reader_of(file.path)):
                return name
    return None


def _is_open_for_writing(thread: Thread, path: str) -> bool:
    """A descriptor's link in /proc has the mode of the open. Neither call here touches the file's mount."""
    for number in os.listdir(f"{thread.folder}/fd")[:_MOST_DESCRIPTORS]:
        link = f"{thread.folder}/fd/{number}"
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == path and os.lstat(link).st_mode & stat.S_IWUSR:
                return True
    return False
