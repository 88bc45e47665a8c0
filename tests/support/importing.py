"""Imports files in this process, and finds series in the result."""

from pathlib import Path

from iostall.importers.importing import import_sources
from iostall.importers.options import Options
from iostall.recording.reader import open_parts
from iostall.signals.imported import imported_marks, imported_signals

NOON = 1773489600  # 2026-03-14T12:00:00Z


def imported(*contents, into=None, **options):
    """Each is a path, or a file's text or bytes. The last file's summary is returned."""
    names = []
    for number, content in enumerate(contents):
        path = content if isinstance(content, Path) else Path(f"saved{number}")
        if path is not content:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        names.append(str(path))
    return import_sources(names, into and Path(into), Options(**options)).files[-1]


def named(file, name, **labels):
    return [one for one in file.series if one.name == name and labels.items() <= one.labels.items()]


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
    return [
        {
            (round(start, 3), round(end, 3)): round(value, 6)
            for start, end, value in zip(one.intervals.start, one.intervals.end, one.values, strict=True)
        }
        for one in signals
        if one.name == name
    ]


def marks(directory="rec"):
    return [mark for part in open_parts([Path(directory)])[0] for mark in imported_marks(part, NOON)]
