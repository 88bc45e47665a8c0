"""What the cache knows of one file of a source.

A record is the text of a symbolic link: it is replaced in one step, read in one call, and takes no block of the disk.
"""

from __future__ import annotations

import os
import re
import time
from hashlib import blake2b
from typing import NamedTuple

WHOLE = "w"  # a complete copy
BLOCKS = "b"  # a copy with holes
SEEN = "s"  # no copy: a peer holds it
WRITTEN = "x"  # a job writes it, so it is read from the source

# A second change within the same tick of the source's clock would leave the times as they are.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
_SUFFIX = re.compile(r"(\.[A-Za-z]{1,4})?\.\w{1,12}$", re.ASCII)


class Record(NamedTuple):
    kind: str
    generation: int  # of the latest job that has checked it. That check also holds for every job that began earlier
    size_bytes: int = 0
    version: str = ""
    is_settled: bool = False  # whether the version tells it from any later content
    copy_mtime_ns: int = 0  # any write to a whole copy changes this
    suffix: str = ""  # libraries choose a decoder by it

    def encode(self) -> str:
        kind = self.kind if self.is_settled else self.kind.upper()
        return f"{kind},{self.generation:x},{self.size_bytes:x},{self.version},{self.copy_mtime_ns:x},{self.suffix}"

    def describes(self, other: Record) -> bool:
        return (self.size_bytes, self.version) == (other.size_bytes, other.version)


def decode(text: str) -> Record:
    kind, generation, size, version, mtime, suffix = text.split(",")
    return Record(kind.lower(), int(generation, 16), int(size, 16), version, kind.islower(), int(mtime, 16), suffix)


def record_of(name: str, found: os.stat_result, generation: int) -> Record:
    """Inode numbers are left out, since FUSE makes them up."""
    version = blake2b(b"%d %d" % (found.st_mtime_ns, found.st_ctime_ns), digest_size=6).hexdigest()
    tick_ns = _FINE_TICK_NS if found.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    is_settled = abs(time.time_ns() - found.st_ctime_ns) > tick_ns
    suffix = _SUFFIX.search(name)
    return Record(SEEN, generation, found.st_size, version, is_settled, found.st_mtime_ns, suffix[0] if suffix else "")


def key_of(name: str) -> str:
    """So no name of the user's, and none that a peer sends, ever becomes a path in the cache."""
    return blake2b(name.encode("utf-8", "surrogateescape"), digest_size=12).hexdigest()
