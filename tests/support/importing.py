"""Imports files in this process, and finds series in the result."""

from pathlib import Path

from iostall.importers.importing import import_sources
from iostall.importers.options import Options
from iostall.recording.reader import open_parts
from iostall.signals.imported import imported_marks, imported_signals

NOON = 1773489600  # 2026-03-14T12:00:00Z


def imported(*contents, into=None, **options):
    """Imports each of ``contents``: a path, or a file's text or bytes. Returns the last file's summary."""
    names = []
    for number, content in enumerate(contents):
        path = content if isinstance(content, Path) else Path(f"saved{number}")
        if path is not content:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        names.append(str(path))
    return import_sources(names, Path(into) if into else None, Options(**options)).files[-1]


def named(file, name, **labels):
    return [found for found in file.series if found.name == name and labels.items() <= found.labels.items()]


def series(file, name, **labels):
    (found,) = named(file, name, **labels)
    return found


def mean(file, name, **labels):
    return series(file, name, **labels).mean


def noted(file, words):
    return any(words in note for note in file.notes)


def recorded(name, directory="rec"):
    """The levels of each signal of that name, by their intervals in seconds after NOON."""
    signals = [signal for part in open_parts([Path(directory)])[0] for signal in imported_signals(part, NOON)]
    levels = []
    for signal in signals:
        if signal.name == name:
            rows = zip(signal.intervals.start, signal.intervals.end, signal.values, strict=True)
            levels.append({(round(start, 3), round(end, 3)): round(value, 6) for start, end, value in rows})
    return levels


def marks(directory="rec"):
    return [mark for part in open_parts([Path(directory)])[0] for mark in imported_marks(part, NOON)]
