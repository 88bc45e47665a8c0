"""System calls that a thread can be blocked in, by the number that /proc/PID/task/TID/syscall shows.

The numbers are from Linux's arch/x86/entry/syscalls/syscall_64.tbl and include/uapi/asm-generic/unistd.h.
"""

import os
from enum import Enum, auto
from typing import NamedTuple

from iostall.recording.schema import State


class Subject(Enum):
    """Where the arguments say what the call acts on."""

    NOTHING = auto()
    DESCRIPTOR = auto()  # the first
    LISTING = auto()  # the first is a folder's descriptor
    SIZED = auto()  # a descriptor, a buffer and its size
    VECTOR = auto()  # a descriptor and an array of buffers
    PATH = auto()
    PATH_AT = auto()  # a folder's descriptor, then a path
    COPY = auto()  # descriptors to read from and to write to: the first and the third
    SEND_FILE = auto()  # descriptors to write to and to read from
    CLOSED = auto()  # a descriptor that has left the table already
    RELEASED = auto()  # descriptors or mappings that have gone already
    EVERY_FILE = auto()
    POLL = auto()  # an array of descriptors
    OPEN_FILES = auto()  # asynchronous I/O on some open file
    NEW_MAP = auto()  # the fifth is a descriptor
    MAPS = auto()  # some mapped file


class Call(NamedTuple):
    state: int
    subject: Subject


# The state, the subject, then the numbers on x86-64 and on AArch64.
_CALLS: list[tuple[int, Subject, list[int], list[int]]] = [
    (State.READ, Subject.SIZED, [0, 17, 187], [63, 67, 213]),  # read, pread64, readahead
    (State.READ, Subject.VECTOR, [19, 295, 327], [65, 69, 286]),  # readv, preadv, preadv2
    (State.READ, Subject.DESCRIPTOR, [221], [223]),  # fadvise64
    (State.READ, Subject.COPY, [275, 326], [76, 285]),  # splice, copy_file_range
    (State.READ, Subject.SEND_FILE, [40], [71]),
    (State.READ, Subject.OPEN_FILES, [208, 209, 333, 426], [4, 2, 292, 426]),  # AIO, io_uring_enter
    (State.WRITE, Subject.SIZED, [1, 18], [64, 68]),  # write, pwrite64
    (State.WRITE, Subject.VECTOR, [20, 296, 328], [66, 70, 287]),  # writev, pwritev, pwritev2
    (State.WRITE, Subject.DESCRIPTOR, [77, 285], [46, 47]),  # ftruncate, fallocate
    (State.SYNC, Subject.DESCRIPTOR, [74, 75, 277, 306], [82, 83, 84, 267]),  # fsync and its kin
    (State.SYNC, Subject.EVERY_FILE, [162], [81]),  # sync
    (State.SYNC, Subject.MAPS, [26], [227]),  # msync
    (State.FAULT, Subject.MAPS, [-1, 28, 149], [-1, 233, 228]),  # no call at all, madvise, mlock
    (State.FAULT, Subject.NEW_MAP, [9], [222]),  # mmap, which reads with MAP_POPULATE
    (State.METADATA, Subject.PATH, [80, 86], [49]),  # chdir, link
    (State.METADATA, Subject.PATH_AT, [265, 268, 280], [37, 53, 88]),  # linkat, fchmodat, utimensat
    (State.METADATA, Subject.LISTING, [78, 217], [61]),  # getdents, getdents64
    # fstat, lseek, fchmod, fchown, fstatfs, fgetxattr
    (State.METADATA, Subject.DESCRIPTOR, [5, 8, 91, 93, 138, 193], [80, 62, 52, 55, 44, 10]),
    # open, stat, lstat, access, truncate, rename, mkdir, rmdir, creat, unlink, readlink, chmod, statfs, xattrs
    (State.METADATA, Subject.PATH, [2, 4, 6, 21, 76, 82, 83, 84, 85, 87, 89, 90, 137, 191, 192], [45, 43, 8, 9]),
    # openat, mkdirat, fstatat, unlinkat, renameat, readlinkat, faccessat, renameat2, statx, openat2, faccessat2
    (
        State.METADATA,
        Subject.PATH_AT,
        [257, 258, 262, 263, 264, 267, 269, 316, 332, 437, 439],
        [56, 34, 79, 35, 38, 78, 48, 276, 291, 437, 439],
    ),
    (State.METADATA, Subject.CLOSED, [3], [57]),
    # munmap, dup2, dup3, close_range, exit, exit_group
    (State.METADATA, Subject.RELEASED, [11, 33, 292, 436, 60, 231], [215, 24, 436, 93, 94]),
    # connect, sendto, recvfrom, sendmsg, recvmsg
    (State.SOCKET, Subject.DESCRIPTOR, [42, 44, 45, 46, 47], [203, 206, 207, 211, 212]),
    (State.SOCKET, Subject.NOTHING, [232, 281, 441], [22, 441]),  # epoll: an event loop
    (State.PIPE, Subject.POLL, [7, 271], [73]),  # poll, ppoll
    (State.PIPE, Subject.NOTHING, [61, 247, 56, 58, 435], [260, 95, 220, 435]),  # wait4, waitid, making a child
    (State.SLEEP, Subject.NOTHING, [35, 230, 23, 270], [101, 115, 72]),  # nanosleep, clock_nanosleep, select
    (State.LOCK, Subject.NOTHING, [202, 449, 72, 73, 65], [98, 449, 25, 32, 193]),  # futex, fcntl, flock, semop
]

TABLES = {
    "x86_64": {number: Call(state, subject) for state, subject, numbers, _ in _CALLS for number in numbers},
    "aarch64": {number: Call(state, subject) for state, subject, _, numbers in _CALLS for number in numbers},
}

# By processor: for each call that opens a file, the place of its flags in the line. Then the calls that change a
# folder: creat, rename, unlink, rmdir, link and their kin. Jobs also call mkdir for folders that they only read.
_OPEN_FLAGS = {"x86_64": {"2": 2, "257": 3}, "aarch64": {"56": 3}}.get(os.uname().machine, {})
_CHANGING = {
    "x86_64": {"82", "84", "85", "86", "87", "263", "264", "265", "316"},
    "aarch64": {"35", "37", "38", "276"},
}.get(os.uname().machine, set())
_STATX = {"x86_64": "332", "aarch64": "291"}.get(os.uname().machine)


def is_statx(line: str) -> bool:
    return line.partition(" ")[0] == _STATX


def changes_a_file(line: str) -> bool:
    """Whether the call in a thread's syscall line creates, renames or removes a file, or opens it to write.

    O_RDWR does not count, since datasets are often opened so.
    """
    number = line.partition(" ")[0]
    if number in _OPEN_FLAGS:
        return bool(int(line.split()[_OPEN_FLAGS[number]], 16) & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND))
    return number in _CHANGING
