"""Reads every source and appends its raw counters. Rates are derived when the recording is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iostall.collect.host.amd import AmdGpus
from iostall.collect.host.cpu import Cpu
from iostall.collect.host.disks import Disks
from iostall.collect.host.gds import Cufile, Gds
from iostall.collect.host.interfaces import Interfaces
from iostall.collect.host.lustre import LustreCalls, LustreRequests, LustreTargets
from iostall.collect.host.memory import Memory
from iostall.collect.host.nfs import Nfs, NfsTransports
from iostall.collect.host.nics import Nics
from iostall.collect.host.nvidia import NvidiaGpus, NvidiaPcie
from iostall.collect.host.nvme import Nvme, NvmeQueues, NvmeSmart
from iostall.collect.host.pressure import Pressure
from iostall.collect.host.rdma import Rdma
from iostall.collect.host.reader import HostReader, Reading
from iostall.collect.host.slingshot import Slingshot
from iostall.collect.host.source import Source, Values
from iostall.collect.host.tcp import Tcp
from iostall.recording import schema
from iostall.recording.writer import PartWriter

_IDLE_ROW_NS = 60 * 10**9  # unchanged counters get a row this often, which limits what a cut-off recording loses
_LARGEST = 2**64 - 1


def host_sources(proc: Path, sys: Path, *, link_period_seconds: float = 1.0) -> list[Source]:
    """The sources that every host has, and then, from ``Nics`` on, those that may be absent.

    With a period of 0, NICs and RDMA ports are read in every sample, as a benchmark's short trials need.
    """
    return [
        Disks(proc, sys),
        Pressure(proc),
        Cpu(proc),
        Memory(proc),
        Interfaces(proc, sys),
        Tcp(proc),
        Nics(sys, link_period_seconds),
        Rdma(sys, link_period_seconds),
        Slingshot(sys),
        Nfs(proc),
        NfsTransports(proc),
        LustreRequests(proc, sys),
        LustreTargets(proc, sys),
        LustreCalls(proc, sys),
        Nvme(sys),
        NvmeQueues(sys),
        NvmeSmart(sys),
        NvidiaGpus(proc),
        NvidiaPcie(proc),
        AmdGpus(sys),
        Gds(proc),
        Cufile(proc),
    ]


@dataclass
class _Entity:
    values: Values
    time_ns: int  # of the last reading
    id: int = 0
    written_ns: int = 0


class HostSampler:
    def __init__(self, writer: PartWriter, sources: Sequence[Source], reader: HostReader | None = None) -> None:
        """A caller that wants other deadlines passes its own ``reader`` of the same sources."""
        self._writer = writer
        self._reader = reader or HostReader(sources)
        self._entities: dict[str, dict[Any, _Entity]] = {source.table: {} for source in sources}
        self._last: dict[str, Reading] = {}
        for source in sources:
            writer.declare(source.table, schema.counter_columns(source.columns))

    def sample(self) -> list[Reading]:
        """Records the new readings, and returns all readings for a caller that also shows them."""
        readings = self._reader.read()
        for reading in readings:
            table = reading.source.table
            last = self._last.get(table)
            self._last[table] = reading
            if reading is not last:
                if last is None or (last.status, last.reason) != (reading.status, reading.reason):
                    self._note_outcome(reading)
                self._record(reading)
        return readings

    def close(self) -> None:
        """Writes the last reading of unchanged entities, so that a reader can tell them from entities that vanished."""
        for table, entities in self._entities.items():
            for entity in entities.values():
                self._write(table, entity)

    def _note_outcome(self, reading: Reading) -> None:
        """An absent source gets its own record type, since readers treat any uncollected ``source`` as a gap."""
        name = reading.source.table
        status = reading.status
        reason = reading.reason
        if status == "absent":
            self._writer.note("absent", name=name, reason=reason)
        elif status == "needs_root":
            self._writer.note("source", name=name, status="unavailable", reason=reason, needs_root=True)
        else:
            self._writer.note("source", name=name, status=status, reason=reason)

    def _record(self, reading: Reading) -> None:
        """Of a run of equal readings only the first, the last and one a minute are written."""
        table = reading.source.table
        now_ns = reading.time_ns
        before = self._entities[table]
        current = {}
        for key, values in reading.values.items():
            entity = before.pop(key, None) or _Entity(values, now_ns)
            if values != entity.values and _known(values) != _known(entity.values):
                self._write(table, entity)
                entity = _Entity(values, now_ns)
            current[key] = entity
            if not entity.id and key in reading.about:
                entity.id = self._define(reading, key)
            if values != entity.values or not entity.written_ns or now_ns - entity.written_ns >= _IDLE_ROW_NS:
                if values != entity.values:
                    self._write(table, entity)
                entity.values = values
                entity.time_ns = now_ns
                self._write(table, entity)
            entity.time_ns = now_ns
        for gone in before.values():  # one that returns becomes a new entity, which gives a gap and not a spike
            self._write(table, gone)
        self._entities[table] = current

    def _define(self, reading: Reading, key: Any) -> int:
        about = reading.about[key]
        values = reading.values[key]
        if None in values:  # unknown values are stored as 0, so list the columns that are known
            known_columns = [
                name for name, value in zip(reading.source.columns, values, strict=True) if value is not None
            ]
            about = {**about, "columns": known_columns}
        return self._writer.define("entity", table=reading.source.table, **about)

    def _write(self, table: str, entity: _Entity) -> None:
        if entity.id and entity.written_ns != entity.time_ns:
            entity.written_ns = entity.time_ns
            self._writer.add(table, entity.time_ns, entity.id, *[(value or 0) & _LARGEST for value in entity.values])


def _known(values: Values) -> list[bool] | None:
    return [value is not None for value in values] if None in values else None
