"""Brings each node's messages to the watcher through srun's output, which needs no shared file system and no port.

srun keeps only lines of up to 1,024 bytes whole. So a message is JSON, compressed, in pieces of base64:

    iostall-watch NODE + PIECE      more follow
    iostall-watch NODE . PIECE      the last
"""

import base64
import json
import zlib
from collections import defaultdict
from typing import Any

from iostall.errors import FormatError

_MARK = b"iostall-watch"
_PIECE_BYTES = 700


class DamagedMessageError(FormatError):
    def __init__(self, node: str) -> None:
        super().__init__(f"a message from {node} was damaged on its way through srun")
        self.node = node


def encode(node: str, message: dict[str, Any]) -> list[bytes]:
    text = base64.b64encode(zlib.compress(json.dumps(message).encode()))
    return [
        b" ".join([_MARK, node.encode(), b"+" if end < len(text) else b".", text[end - _PIECE_BYTES : end]]) + b"\n"
        for end in range(_PIECE_BYTES, len(text) + _PIECE_BYTES, _PIECE_BYTES)
    ]


class Decoder:
    def __init__(self) -> None:
        self._pieces: dict[bytes, list[bytes]] = defaultdict(list)

    def feed(self, line: bytes) -> tuple[str, dict[str, Any]] | None:
        """Returns a node and its message if the line completes one. Other lines, such as a prolog's, are skipped."""
        words = line.rpartition(_MARK)[2].split() if _MARK in line else []
        if len(words) != 3:
            return None
        node, more, piece = words
        self._pieces[node].append(piece)
        if more == b"+":
            return None
        name = node.decode(errors="replace")
        try:
            return name, json.loads(zlib.decompress(base64.b64decode(b"".join(self._pieces.pop(node)))))
        except (zlib.error, ValueError):
            raise DamagedMessageError(name) from None
