"""Empties the page cache of a file, and sees what it holds. Neither needs root."""

import ctypes
import mmap
import os

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def evict(descriptor: int, offset: int = 0, size_bytes: int = 0) -> None:
    os.posix_fadvise(descriptor, offset, size_bytes, os.POSIX_FADV_DONTNEED)


def cached_bytes(descriptor: int, offset: int, size_bytes: int) -> int:
    """How many bytes of a range are in the page cache. A file that cannot be mapped has none there."""
    start = offset - offset % mmap.PAGESIZE
    length = offset + size_bytes - start
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
    if address == -1:
        return 0
    pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    _libc.mincore(address, length, pages)
    _libc.munmap(address, length)
    return round(size_bytes * (1 - pages.raw.count(0) / len(pages)))
