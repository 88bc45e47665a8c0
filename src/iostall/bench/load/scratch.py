"""The folder that holds all that a benchmark writes. These functions may hang, so they run in child processes."""

import contextlib
import errno
import mmap
import os
import shutil

from iostall.errors import IostallError
from iostall.system.channel import Message
from iostall.system.durable import ALIGNMENT_BYTES
from iostall.units import format_size

PREFIX = "iostall-scratch-"
_USABLE_FRACTION = 0.9  # of the free space, for all the sizes that the user has set
DEFAULT_SIZE_FRACTION = 0.1  # of the free space, for each size that the user has not set
_LEAST_BYTES_PER_RANK = 8 << 20


def inspect(directory: str) -> Message:
    """Check that the folder is usable, without writing. Returns its real path and its free space."""
    try:
        space = os.statvfs(directory)
    except FileNotFoundError:
        raise IostallError(f"{directory} does not exist; name a folder on the storage to test") from None
    except OSError as error:
        raise IostallError(f"cannot use {directory}: {error.strerror}") from None
    if not os.path.isdir(directory):
        raise IostallError(f"{directory} is not a folder")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise IostallError(f"{directory} is not writable, and the test needs a scratch folder in it")
    # Gateways to object stores report no size at all.
    return {
        "path": os.path.realpath(directory),
        "free_bytes": space.f_bavail * space.f_frsize if space.f_blocks else None,
    }


def check_space(directory: str, needed_bytes: float, free_bytes: int | None, ranks: int) -> None:
    needed_bytes = max(needed_bytes, _LEAST_BYTES_PER_RANK * ranks)
    if free_bytes is not None and needed_bytes > _USABLE_FRACTION * free_bytes:
        raise IostallError(
            f"{directory} has {format_size(free_bytes)} free, and the run needs {format_size(needed_bytes)} "
            "and a tenth to spare; free some space or set smaller sizes"
        )


def make(directory: str, folder: str) -> Message:
    """Create one rank's scratch folder, below a parent that the ranks share."""
    found = inspect(directory)
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(folder), 0o700)
        os.mkdir(folder, 0o700)
        return {**found, "direct": _takes_direct_io(f"{folder}/direct")}
    except OSError as error:
        raise IostallError(f"cannot write in {directory}: {error.strerror}") from None


def remove(folder: str) -> Message:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
    return {}


def _takes_direct_io(path: str) -> bool:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            os.write(descriptor, mmap.mmap(-1, ALIGNMENT_BYTES))
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return False
    return True
