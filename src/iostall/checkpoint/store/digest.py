"""A file's checksum: XXH3-128 over the XXH3-128 of each 4 MiB piece, so that threads can share the work."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

PIECE_BYTES = 4 << 20


def of_piece(piece: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(piece)


def combined(pieces: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(pieces))


def of_bytes(data: bytes | memoryview) -> str:
    running = Running()
    running.add(memoryview(data))
    return running.digest()


def of_stream(portions: Iterable[bytes]) -> str:
    running = Running()
    for portion in portions:
        running.add(memoryview(portion))
    return running.digest()


def of_file(path: Path) -> str:
    running = Running()
    buffer = memoryview(bytearray(PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            running.add(buffer[:size])
    return running.digest()


class Running:
    """The checksum of bytes that come in order, in portions of any size."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._piece = xxhash.xxh3_128()
        self._filled = 0

    def add(self, data: memoryview) -> None:
        while data:
            portion = data[: PIECE_BYTES - self._filled]
            data = data[PIECE_BYTES - self._filled :]
            self._piece.update(portion)
            self._filled += len(portion)
            if self._filled == PIECE_BYTES:
                self._pieces.append(self._piece.digest())
                self._piece = xxhash.xxh3_128()
                self._filled = 0

    def digest(self) -> str:
        if self._filled:
            return combined([*self._pieces, self._piece.digest()])
        return combined(self._pieces)
