"""Anonymous files in memory, on any build of Python."""

import errno
import os

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """A descriptor that closes on exec. Conda's Pythons are built for an old C library, and lack ``memfd_create``."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)  # noqa: TID251
    import ctypes

    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, "the C library has no memfd_create; iostall needs glibc 2.27 or newer")
    descriptor: int = create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
