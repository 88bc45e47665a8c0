"""Adds imported files to a recording, each as a part of its own."""

import dataclasses
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from iostall import __version__
from iostall.errors import RecordingError
from iostall.importers.imported import Imported, summarise
from iostall.recording import schema
from iostall.recording.reader import open_parts
from iostall.recording.writer import PartWriter
from iostall.system.durable import sync_folder, sync_path

_ROW = np.dtype([(name, "<" + code) for name, code in schema.LEVELS])


class Destination:
    """A recording, or a directory that is to become one."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        if directory.exists() and not directory.is_dir():
            raise RecordingError(f"{directory} is a file; -o takes the directory of a recording")
        if (directory / schema.MANIFEST).exists():
            raise RecordingError(f"{directory} is one part of a recording; give -o the directory above it")
        self._parts = open_parts([directory])[0] if any(directory.glob(f"*/{schema.MANIFEST}")) else []
        live = [part for part in self._parts if not part.imported]
        self.hosts = sorted({part.host for part in live})
        self.extent: tuple[float, float] | None = None
        if live:
            self.extent = (min(part.extent[0] for part in live), max(part.extent[1] for part in live))

    def add(self, imports: list[Imported]) -> None:
        """Parts are written in a hidden folder and then renamed, so that no reader sees half an import."""
        starts = [imported.extent[0] for imported in imports if imported.extent]
        starts += [part.extent[0] for part in self._parts]
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".import-", dir=self.directory) as hidden:
                default_start = min(starts, default=time.time())
                written = [self._write(imported, Path(hidden), default_start) for imported in imports]
                for path in written:
                    os.rename(path, self.directory / path.name)
            sync_folder(self.directory)
            self._remove_replaced({_node(imported) for imported in imports})
        except OSError as error:
            raise RecordingError(f"cannot write to {self.directory}: {error.strerror}") from error

    def _write(self, imported: Imported, folder: Path, default_start: float) -> Path:
        start, end = imported.extent or (default_start, default_start)
        hosts = {levels.host for levels in imported.levels} | {event.host for event in imported.events}
        only_host = hosts.pop() if len(hosts) == 1 else ""
        about = {"file": imported.name, "format": imported.format, "written_ns": time.time_ns()}
        manifest = {
            "written_by": __version__,
            "host": only_host or "imported",
            "node": _node(imported),
            "monotonic_ns": 0,
            "wall_ns": round(start * 1e9),
            "job": {},
            "command": ["iostall", "import"],
            "imported": about | {"duration_ns": round((end - start) * 1e9)},
        }
        writer = PartWriter.create(folder, manifest)
        writer.note("table", time_ns=0, name="levels", columns=schema.LEVELS)
        for levels in imported.levels:
            summary = dataclasses.asdict(summarise(levels)) | {"host": levels.host}
            series = writer.define("series", **summary, time_ns=0)
            if levels.starts is not None and levels.ends is not None:
                rows = np.empty(len(levels.values), _ROW)
                rows["time_ns"] = np.rint((levels.starts - start) * 1e9)
                rows["duration_ns"] = np.rint((levels.ends - start) * 1e9).astype(np.int64) - rows["time_ns"]
                rows["value"] = levels.values
                rows["series"] = series
                writer.add_packed("levels", rows.tobytes())
        self._write_events(imported, writer, start)
        writer.note("end", time_ns=0, exit_code=0)
        writer.flush()
        for path in writer.path.iterdir():
            sync_path(path)
        sync_folder(writer.path)
        return writer.path

    def _write_events(self, imported: Imported, writer: PartWriter, start: float) -> None:
        """Skips the jobs that another file already listed, as happens when the periods of two listings overlap."""
        known = set()
        for part in self._parts:
            if part.manifest["node"] == _node(imported):
                continue
            for record in part.records("event"):
                if record["kind"] == "job":
                    began = round(part.seconds_since(0, record["time_ns"]))
                    known.add((record["name"], record["host"], began, record["duration_ns"]))
        for event in imported.events:
            begin = event.start_unix_seconds
            duration_ns = round(event.seconds * 1e9)
            if begin and (event.name, event.host, round(begin), duration_ns) not in known:
                fields = {"kind": event.kind, "name": event.name, "host": event.host, "details": event.details}
                writer.note("event", time_ns=round((begin - start) * 1e9), duration_ns=duration_ns, **fields)

    def _remove_replaced(self, nodes: set[str]) -> None:
        """Removes earlier imports of the same files. That only frees space, since readers take the latest."""
        for part in self._parts:
            if part.imported and part.manifest["node"] in nodes:
                shutil.rmtree(part.path, ignore_errors=True)


def _node(imported: Imported) -> str:
    return f"import-{imported.digest}"
