"""Cheap reads of kernel files."""

import os
from pathlib import Path

_PIECE_BYTES = 8192


class KernelFile:
    """A file in /proc or /sys. It stays open between reads, since opening costs more than reading."""

    def __init__(self, path: Path | str) -> None:
        self._path = path
        self._descriptor = -1

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def head(self, size: int = 1024) -> str:
        """The start of the file, which for most kernel files is all of it."""
        return self._read(size, 0).decode(errors="surrogateescape")

    def text(self) -> str:
        data = bytearray()
        while piece := self._read(_PIECE_BYTES, len(data)):  # a short read is not the end
            data += piece
        return data.decode(errors="surrogateescape")

    def _read(self, size: int, offset: int) -> bytes:
        if self._descriptor < 0:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        return os.pread(self._descriptor, size, offset)


def read_optional(path: Path | str) -> str:
    """A small file's text, or an empty string if it is absent, forbidden or has no value."""
    try:
        return KernelFile(path).head(4096).strip()
    except OSError:
        return ""


def read_number(path: Path | str) -> int | None:
    """The number in a file, or None if the file is absent or says something like -1 or N/A."""
    text = read_optional(path)
    return int(text) if text.isdecimal() else None


def listed(folder: Path | str) -> list[str]:
    """The names in a folder, in order, or none if there is no such folder."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
