"""Reads the parts of a recording, whether finished, growing or cut off."""

import contextlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iostall.errors import RecordingError
from iostall.recording import schema
from iostall.recording.record_shapes import RECORD_SHAPES, has_shape
from iostall.recording.scrub import scrub

Record = dict[str, Any]
Rows = NDArray[np.void]

_READ_AHEAD_BYTES = 1 << 29
_MANIFEST_KEYS = {"host": str, "node": str, "monotonic_ns": int, "wall_ns": int, "job": dict, "command": list}
_IMPORTED_KEYS = {"file": str, "format": str, "duration_ns": int, "written_ns": int}


class Part:
    """One `iostall run` on one host, or one imported file. Secrets in its files are removed as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = _read_manifest(path / schema.MANIFEST)
        self.imported = "imported" in self.manifest
        self.folders = {_folder_of(path)}  # the recordings that hold this part or a copy of it
        self.damage: set[str] = set()
        self._journal = self._read_journal()
        scrub(self.manifest, self._journal)
        self.host: str = self.manifest["host"]
        self._owned: dict[str, dict[int, list[Record]]] = {}

    def records(self, record_type: str) -> list[Record]:
        return self._journal.get(record_type, [])

    def all_records(self) -> list[Record]:
        """All journal records, in the order of their times."""
        return sorted(itertools.chain(*self._journal.values()), key=lambda record: record["time_ns"])

    def by_id(self, record_type: str) -> dict[int, Record]:
        return {record["id"]: record for record in self.records(record_type)}

    def owned(self, record_type: str, owner: int) -> list[Record]:
        if record_type not in self._owned:
            self._owned[record_type] = defaultdict(list)
            for record in self.records(record_type):
                self._owned[record_type][record["owner"]].append(record)
        return self._owned[record_type].get(owner, [])

    def seconds_since(self, origin: float, time_ns: Any) -> Any:
        """Monotonic readings as seconds after a Unix time, by this host's clock."""
        return (time_ns - self.manifest["monotonic_ns"]) / 1e9 + (self.manifest["wall_ns"] / 1e9 - origin)

    @property
    def finished(self) -> bool:
        return bool(self.records("end"))

    @property
    def imported_from(self) -> str:
        """The file's name, or the server's address."""
        return str(self.manifest["imported"]["file"]) if self.imported else ""

    @cached_property
    def extent(self) -> tuple[float, float]:
        """Unix times of the start and of the last record or tick."""
        start = self.manifest["wall_ns"] / 1e9
        if self.imported:
            return start, start + self.manifest["imported"]["duration_ns"] / 1e9
        last = max((records[-1]["time_ns"] for records in self._journal.values()), default=0)
        ticks = self.rows("ticks")
        if len(ticks):
            last = max(last, int(ticks["time_ns"][-1]))
        return start, max(start, self.seconds_since(0, last))

    def rows(self, table: str, owner: int | None = None, columns: tuple[tuple[str, str], ...] = ()) -> Rows:
        """A table's whole rows. ``columns`` are those that the caller needs."""
        path = self.path / schema.table_file(table, owner)
        needed = columns or (("time_ns", "i8"),)
        dtype = self._dtypes.get(table)
        try:
            size = path.stat().st_size
            if dtype is None or not {name for name, _ in needed} <= set(dtype.names or ()):
                self.damage.add(f"the journal does not describe {path.name}")
                return np.empty(0, _dtype(needed))
            rows: Rows = np.fromfile(path, dtype, count=size // dtype.itemsize)
        except FileNotFoundError:
            return np.empty(0, dtype or _dtype(needed))
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from error
        if size % dtype.itemsize:
            self.damage.add(f"{path.name} is torn in its last row")
        # A power loss leaves zeros in place of rows. Other damage shows as an impossible time.
        start = self.manifest["monotonic_ns"]
        sound = (rows["time_ns"] >= start) & (rows["time_ns"] < start + 10**17)
        if not sound.all():
            self.damage.add(f"{path.name} has {len(rows) - int(sound.sum())} damaged rows")
            rows = rows[sound]
        return rows

    @property
    def size_bytes(self) -> int:
        """Of the files that can be seen. A live part's temporary files come and go."""
        size_bytes = 0
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                size_bytes += path.stat().st_size
        return size_bytes

    def read_ahead(self) -> None:
        """Bring the tables into the page cache. Another thread calls it while the previous part is analysed."""
        buffer = bytearray(1 << 20)
        budget = _READ_AHEAD_BYTES
        with contextlib.suppress(OSError):  # ``rows`` reports the error if the table is needed
            for path in self.path.iterdir():
                with open(path, "rb", buffering=0) as file:
                    while budget > 0 and (size := file.readinto(buffer)):
                        budget -= size

    @cached_property
    def _dtypes(self) -> dict[str, np.dtype[np.void]]:
        dtypes = {}
        for table in self.records("table"):
            try:
                dtypes[table["name"]] = _dtype(table["columns"])
            except (TypeError, ValueError):
                self.damage.add(f"the columns of table {table['name']} are damaged")
        return dtypes

    def _read_journal(self) -> dict[str, list[Record]]:
        path = self.path / schema.JOURNAL
        journal = defaultdict(list)
        try:
            with open(path, "rb") as file:
                for line in file:
                    if record := _parse_record(line):
                        journal[record["type"]].append(record)
                    elif line.strip():
                        torn = not line.endswith(b"\n")
                        self.damage.add(f"{path.name} {'is torn in its last line' if torn else 'has damaged lines'}")
        except FileNotFoundError:
            pass  # the part's copy has only just begun
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from error
        return dict(journal)


def open_parts(directories: Iterable[Path]) -> tuple[list[Part], list[str]]:
    """Every part in the directories, and why any others were left out. A copy of a part counts once."""
    parts: dict[tuple[str, int], Part] = {}
    problems: list[str] = []
    for directory in directories:
        found = []
        unreadable = []
        for path in part_paths(directory):
            try:
                found.append(Part(path))
            except _NewerFormatError:
                raise
            except RecordingError as error:
                unreadable.append(str(error))
        if not found:
            raise RecordingError(unreadable[0])
        problems += unreadable
        for part in found:
            key = (part.manifest["node"], part.manifest["monotonic_ns"])
            known = parts.setdefault(key, part)
            if known is not part and _freshness(part) > _freshness(known):
                parts[key] = part
            parts[key].folders = known.folders | part.folders
    return list(parts.values()), problems


def manifests(directories: Iterable[Path]) -> Iterator[Record]:
    """The manifests that can be read. This is quick, since it reads no journal."""
    for path in (path for directory in directories for path in part_paths(directory)):
        with contextlib.suppress(RecordingError):
            yield _read_manifest(path / schema.MANIFEST)


class _NewerFormatError(RecordingError):
    """Never skipped like a damaged part: the remedy is an upgrade."""


def _freshness(part: Part) -> float:
    """Of two copies of a run, the longer counts. Of two imports of a file, the later: it may correct the zone."""
    return float(part.manifest["imported"]["written_ns"]) if part.imported else part.extent[1]


def _folder_of(part: Path) -> Path:
    """The part's recording folder as a canonical path, made relative if it lies below the current folder."""
    folder = Path(os.path.realpath(part / ".."))
    with contextlib.suppress(ValueError, OSError):
        return folder.relative_to(Path.cwd())
    return folder


def part_paths(directory: Path) -> list[Path]:
    def is_part(path: Path) -> bool:
        return os.path.exists(path / schema.MANIFEST) or os.path.exists(path / schema.JOURNAL)

    try:
        entries = sorted(directory.iterdir())
    except FileNotFoundError:
        raise RecordingError(f"{directory} does not exist") from None
    except NotADirectoryError:
        raise RecordingError(f"{directory} is a file, not a recording; give the directory of `run -o`") from None
    except OSError as error:
        raise RecordingError(f"cannot read {directory}: {error.strerror}") from error
    if paths := [path for path in entries if is_part(path)]:
        return paths
    if is_part(directory):
        return [directory]
    if not entries:
        raise RecordingError(f"{directory} is empty: nothing has been recorded there")
    raise RecordingError(f"{directory} is not an iostall recording: no folder in it holds a {schema.MANIFEST}")


def _read_manifest(path: Path) -> Record:
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from error
    except ValueError:
        raise RecordingError(f"{path} is damaged: it is empty, torn or not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != schema.FORMAT:
        raise RecordingError(f"{path.parent} is not an iostall recording: another tool wrote {path.name}")
    version = manifest.get("version")
    if isinstance(version, int) and version > schema.VERSION:
        raise _NewerFormatError(
            f"{path.parent} has the newer format version {version}, and this iostall reads up to "
            f"version {schema.VERSION}; upgrade iostall"
        )
    for key, kind in {"version": int, **_MANIFEST_KEYS}.items():
        if not isinstance(manifest.get(key), kind):
            raise RecordingError(f"{path} is damaged: {key!r} is missing or has the wrong type")
    if "imported" in manifest and not has_shape(manifest["imported"], _IMPORTED_KEYS):
        raise RecordingError(f"{path} is damaged: 'imported' is incomplete")
    return manifest


def _parse_record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
        keys = {"type": str, "time_ns": int, **RECORD_SHAPES.get(record["type"], {})}
        return record if has_shape(record, keys) else None
    except (ValueError, KeyError, TypeError):
        return None


def _dtype(columns: Iterable[Iterable[str]]) -> np.dtype[np.void]:
    return np.dtype([(name, "<" + code) for name, code in columns])
