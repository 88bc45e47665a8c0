"""The files of a handoff that come straight from the recording: its copy, the ranks' logs and the counters."""

import csv
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from iostall.bench.handoff.masking import Masks
from iostall.recording import schema
from iostall.recording.reader import Part
from iostall.units import format_moment, printable

_COUNTER_TABLES = ("interfaces", "tcp", "nics", "rdma", "slingshot", "nfs", "lustre", "disks", "nvme", "cpu")
_ENTITY_NAME_KEYS = ("name", "counter", "direction", "priority", "operation")


def copy_recording(parts: list[Part], folder: Path, *, redact: bool) -> dict[str, str]:
    """Copy only the recording's own files, not others in its folders. Returns the host names by their masks."""
    masks = Masks(parts) if redact else None
    for part in parts:
        target = folder / (masks.folder_name(part) if masks else part.path.name)
        target.mkdir(parents=True)
        tables = "|".join(re.escape(table["name"]) for table in part.records("table"))
        names = [path.name for path in part.path.iterdir() if re.fullmatch(rf"({tables})(-\d+)?\.bin", path.name)]
        if masks:
            (target / schema.MANIFEST).write_bytes(masks.manifest(part))
            (target / schema.JOURNAL).write_bytes(masks.journal(part))
        else:
            _write_as_read(part, target)
        for name in names:
            shutil.copyfile(part.path / name, target / name)
    return masks.hosts if masks else {}


def _write_as_read(part: Part, target: Path) -> None:
    """Write the manifest and journal from the reader's data. The stored files may hold secrets, which it removes."""
    (target / schema.MANIFEST).write_text(json.dumps(part.manifest, indent=1) + "\n")
    # The lines that could not be read are left out, so the copy must say that there were some.
    damage = [
        {"type": "limit", "time_ns": part.manifest["monotonic_ns"], "text": f"{text}; the rest was read"}
        for text in sorted(part.damage)
        if text.startswith(schema.JOURNAL)
    ]
    with open(target / schema.JOURNAL, "w") as journal:
        journal.writelines(json.dumps(record) + "\n" for record in (*damage, *part.all_records()))


def write_logs(parts: list[Part], folder: Path) -> None:
    """Write one log for each rank of a benchmark. A traced job keeps its own output."""
    for part in parts:
        if records := part.records("log"):
            folder.mkdir(exist_ok=True)
            lines = [f"{_moment(part, entry['time_ns'])} {part.host} {printable(entry['text'])}\n" for entry in records]
            (folder / f"rank-{part.records('member')[0]['rank']}.log").write_text("".join(lines), "utf-8")


def write_counters(parts: list[Part], folder: Path) -> None:
    """One CSV file for each table, with the kernel's raw counts."""
    for table in _COUNTER_TABLES:
        if holders := [part for part in parts if len(part.rows(table))]:
            columns = [name for name in holders[0].rows(table).dtype.names or () if name not in ("time_ns", "entity")]
            folder.mkdir(exist_ok=True)
            with open(folder / f"{table}.csv", "w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                writer.writerow(["time", "host", "name", *map(_cell, columns)])
                for part in holders:
                    writer.writerows(_counter_rows(part, table, columns))


def _counter_rows(part: Part, table: str, columns: list[str]) -> Iterator[list[object]]:
    rows = part.rows(table)
    host = _cell(part.host)
    names = {}
    for number, entity in part.by_id("entity").items():
        words = [str(entity[key]) for key in _ENTITY_NAME_KEYS if entity.get(key) not in (None, "")]
        names[number] = _cell(" ".join(words))
    for values in rows.tolist():
        row = dict(zip(rows.dtype.names or (), values, strict=True))
        yield [_moment(part, row["time_ns"]), host, names.get(row["entity"], ""), *map(row.get, columns)]


def _cell(text: str) -> str:
    """Escape text that a spreadsheet would otherwise run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _moment(part: Part, time_ns: int) -> str:
    return format_moment(part.seconds_since(0, time_ns))
