"""Reads every source and appends its raw counters. Rates are derived when the recording is read."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iostall.collect.host.cpu import Cpu
from iostall.collect.host.disks import Disks
from iostall.collect.host.interfaces import Interfaces
from iostall.collect.host.memory import Memory
from iostall.collect.host.nfs import Nfs
from iostall.collect.host.pressure import Pressure
from iostall.collect.host.source import Source
from iostall.collect.host.tcp import Tcp
from iostall.recording import schema
from iostall.recording.writer import PartWriter


def host_sources(proc: Path, sys: Path) -> list[Source]:
    return [Disks(proc, sys), Pressure(proc), Cpu(proc), Memory(proc), Interfaces(proc, sys), Tcp(proc), Nfs(proc)]


@dataclass
class _Entity:
    values: tuple[int, ...]
    time_ns: int
    id: int = 0
    written: bool = False


class HostSampler:
    def __init__(self, writer: PartWriter, sources: list[Source]) -> None:
        self._writer, self._sources = writer, sources
        self._entities: dict[str, dict[Any, _Entity]] = {source.table: {} for source in sources}
        self._outcomes: dict[str, tuple[str, str]] = {}
        for source in sources:
            writer.declare(source.table, schema.counter_columns(source.columns))

    def sample(self) -> None:
        for source in self._sources:
            try:
                self._sample(source)
                outcome = ("collected", "")
            except Exception as error:  # one source never stops the others
                self._entities[source.table] = {}  # so that there is a gap, not a spike
                absent = isinstance(error, (FileNotFoundError, PermissionError))
                outcome = ("unavailable" if absent else "failed", str(error))
            if self._outcomes.get(source.table) != outcome:
                self._outcomes[source.table] = outcome
                self._writer.note("source", name=source.table, status=outcome[0], reason=outcome[1])

    def _sample(self, source: Source) -> None:
        """Of a run of equal readings only the first and the last are written, so what is idle costs nothing."""
        readings, now_ns = source.read(), time.monotonic_ns()
        before, current = self._entities[source.table], {}
        for key, values in readings.items():
            entity = current[key] = before.get(key) or _Entity(values, now_ns)
            if values == entity.values and (entity.id or not any(values)):
                entity.written = False
            else:
                entity.id = entity.id or self._writer.define("entity", table=source.table, **source.describe(key))
                if not entity.written and entity.time_ns != now_ns:
                    self._writer.add(source.table, entity.time_ns, entity.id, *entity.values)
                self._writer.add(source.table, now_ns, entity.id, *values)
                entity.values, entity.written = values, True
            entity.time_ns = now_ns
        self._entities[source.table] = current
