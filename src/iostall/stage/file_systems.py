"""What each kind of file system can tell about changes to a file, and how to ask it."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

Mounts = Sequence[Sequence[str]]  # each mount point, with a slash at its end, and its type. The deepest comes first


class FileSystem(NamedTuple):
    has_change_times: bool = False  # and inode numbers that last
    is_local: bool = False  # its times come from this node's clock
    goes_by_name: bool = False  # an open file's status and cached pages are those of whatever has its name now


class Status(NamedTuple):
    mode: int
    inode: int  # 0 where the mount makes them up
    size_bytes: int
    mtime_ns: int
    ctime_ns: int


_LOCAL_TYPES = ("bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
_NETWORK_TYPES = (
    *("beegfs", "ceph", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2", "panfs", "wekafs"),
    *("fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs"),
)
_KNOWN = {
    **dict.fromkeys(_LOCAL_TYPES, FileSystem(has_change_times=True, is_local=True)),
    **dict.fromkeys(_NETWORK_TYPES, FileSystem(has_change_times=True)),
}

# See statx(2). The fields are the mode, inode, size, change time and modification time.
_STATX = struct.Struct("=28xH2xQQ48xqI4xqI4x128x")
_STATX_BASIC_STATS = 0x7FF
_AT_EMPTY_PATH = 0x1000
_AT_STATX_FORCE_SYNC = 0x2000


def file_system_of(real_path: str, mounts: Mounts) -> FileSystem:
    """An unknown type is taken to have no change times: sshfs and others report the modification time for both."""
    for point, fstype in mounts:
        if real_path.startswith(point):
            return _KNOWN.get(fstype) or FileSystem(goes_by_name=fstype.partition(".")[0] == "fuse")
    return FileSystem()


def read_status(descriptor: int, file_system: FileSystem) -> Status:
    """An open on FUSE reads the newest content, but leaves the kernel's cached status. So that cache is bypassed."""
    if file_system.goes_by_name:
        status = _read_uncached_status(descriptor)
        if status:
            return status
    found = os.fstat(descriptor)
    inode = found.st_ino if file_system.has_change_times else 0
    return Status(found.st_mode, inode, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _read_uncached_status(descriptor: int) -> Status | None:
    """None if statx is absent or fails."""
    statx, new_buffer = _find_statx()
    buffer = new_buffer(_STATX.size)
    if statx is None or statx(descriptor, b"", _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, buffer):
        return None
    mode, _, size_bytes, ctime_seconds, ctime_ns, mtime_seconds, mtime_ns = _STATX.unpack(buffer.raw)
    return Status(mode, 0, size_bytes, mtime_seconds * 10**9 + mtime_ns, ctime_seconds * 10**9 + ctime_ns)


@functools.cache
def _find_statx() -> tuple[Any, Any]:
    """Python has no os.statx before 3.15, and glibc has no statx before 2.28."""
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer
