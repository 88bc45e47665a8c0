"""Modes, times and inherited settings of files and folders, on file systems that may have none. Any call may hang."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

UNSUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)  # by those without modes, times or links


def inherit(parent: Path, folder: Path) -> None:
    """Gives ``folder`` the group, default ACL and Lustre layout that it would have got inside ``parent``."""
    found = parent.stat()
    with contextlib.suppress(OSError):
        if found.st_mode & stat.S_ISGID:
            os.chown(folder, -1, found.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(parent, folder)


@contextlib.contextmanager
def opened_folder(path: Path) -> Iterator[int]:
    """A descriptor for calls inside the folder. Without it, a mount that caches no names looks up the whole path."""
    descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def set_time(file: Path | str | int, mtime_ns: int, folder_descriptor: int | None = None) -> None:
    """``file`` is a path or a descriptor. A symbolic link gets the time itself."""
    try:
        os.utime(file, ns=(mtime_ns, mtime_ns), follow_symlinks=isinstance(file, int), dir_fd=folder_descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def set_mode(path: Path, mode: int) -> None:
    """``mode`` is as in stat, with the file type. A folder keeps the set-group-ID bit that it has inherited."""
    inherited = path.stat().st_mode & stat.S_ISGID if stat.S_ISDIR(mode) else 0
    try:
        path.chmod(mode & 0o777 | inherited)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def remove_tree(folder: Path) -> None:
    """Removes as much as it can, read-only folders too."""
    if os.path.isdir(folder):
        for inner, _, _ in os.walk(folder):
            with contextlib.suppress(OSError):
                os.chmod(inner, stat.S_IRWXU)
        shutil.rmtree(folder, ignore_errors=True)
