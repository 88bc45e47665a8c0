"""Holds two readings of each source as an in-memory part, so that the live view derives rates as a report does."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iostall.collect.host.reader import HostReader, Reading
from iostall.collect.host.sampler import HostSampler
from iostall.recording import schema
from iostall.recording.reader import Part, Rows
from iostall.recording.writer import PartWriter


class _Replay(HostReader):
    def __init__(self, pairs: Sequence[tuple[Reading, Reading]]) -> None:
        self._rounds = iter([[first for first, _ in pairs], [second for _, second in pairs]])

    def read(self) -> list[Reading]:
        return next(self._rounds)


class Excerpt(Part):
    def __init__(self, manifest: dict[str, Any], pairs: Sequence[tuple[Reading, Reading]]) -> None:
        self.path = Path()
        self.manifest = manifest
        self.host = manifest["host"]
        self.imported = False
        writer = PartWriter(self.path)
        sampler = HostSampler(writer, [first.source for first, _ in pairs], _Replay(pairs))
        sampler.sample()
        sampler.sample()
        sampler.close()
        self._files = writer.take()
        self.damage = set()
        self._journal = {}
        for record in map(json.loads, self._files.get(schema.JOURNAL, ())):
            self._journal.setdefault(record["type"], []).append(record)

    def rows(self, table: str, owner: int | None = None, columns: tuple[tuple[str, str], ...] = ()) -> Rows:
        dtype = self._dtypes.get(table, [("time_ns", "<i8"), ("entity", "<u4")])
        return np.frombuffer(b"".join(self._files.get(schema.table_file(table, owner), ())), dtype)
