"""Appends to one part of a recording: what one `iostall run` saw on one host."""

import json
import os
import re
import struct
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from iostall.errors import RecordingError
from iostall.recording import schema
from iostall.system.durable import write_atomically


class PartWriter:
    """Any thread may add records. They wait in memory until ``flush`` appends them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._pending: dict[str, list[bytes]] = defaultdict(list)
        self._rows: dict[str, struct.Struct] = {}
        self._last_id = 0

    @classmethod
    def create(cls, directory: Path, manifest: dict[str, Any]) -> "PartWriter":
        """Start a part under a name of its own, so that nothing earlier is ever overwritten."""
        host = re.sub(r"[^\w.-]", "_", manifest["host"])[:64]
        path = directory / f"{host}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}"
        path.mkdir(parents=True)
        header = {"format": schema.FORMAT, "version": schema.VERSION, "redacted": True}
        text = json.dumps({**header, **manifest}, indent=1) + "\n"
        write_atomically(path / schema.MANIFEST, text.encode(), sync=False)
        return cls(path)

    def note(self, record_type: str, /, **fields: object) -> None:
        """Add one record to the journal."""
        line = json.dumps({"type": record_type, "time_ns": time.monotonic_ns(), **fields}) + "\n"
        with self._lock:
            self._pending[schema.JOURNAL].append(line.encode())

    def define(self, record_type: str, /, **fields: object) -> int:
        """Journal something that rows refer to, and return its id. Id 0 means none."""
        with self._lock:
            self._last_id += 1
            new_id = self._last_id
        self.note(record_type, id=new_id, **fields)
        return new_id

    def declare(self, table: str, columns: tuple[tuple[str, str], ...]) -> None:
        self._rows[table] = struct.Struct(schema.struct_format(columns))
        self.note("table", name=table, columns=columns)

    def add(self, table: str, *values: float, owner: int | None = None) -> None:
        self.add_packed(table, self._rows[table].pack(*values), owner)

    def add_packed(self, table: str, rows: bytes, owner: int | None = None) -> None:
        with self._lock:
            self._pending[schema.table_file(table, owner)].append(rows)

    def take(self) -> dict[str, list[bytes]]:
        """Removes and returns the pending data by file name, as for a part whose files are on another host."""
        with self._lock:
            pending = self._pending
            self._pending = defaultdict(list)
        return pending

    def put(self, name: str, data: bytes) -> None:
        """Add what another writer's ``take`` gave."""
        if name != schema.JOURNAL and not re.fullmatch(r"[\w-]+\.bin", name):
            raise RecordingError(f"{name!r} is not a file of a recording")
        with self._lock:
            self._pending[name].append(data)

    def flush(self) -> None:
        """Appends the pending data. Do not call it again after an error: the next append would follow a torn row."""
        pending = self.take()
        # The journal goes first, so that a reader meets no row before its definitions.
        for name in sorted(pending, key=lambda name: name != schema.JOURNAL):
            with open(self.path / name, "ab") as file:
                file.writelines(pending[name])
