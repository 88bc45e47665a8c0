"""Everything that a recording's parts hold for the timeline, whether it was sampled live or imported."""

from collections.abc import Iterable

from iostall.recording.reader import Part
from iostall.signals.imported import imported_marks, imported_signals
from iostall.signals.live import live_signals
from iostall.signals.signal import Mark, Signal


def signals_of(parts: Iterable[Part], origin: float) -> list[Signal]:
    """The parts of one node sampled the same counters, so only the longest part is read."""
    parts = list(parts)
    by_length = sorted((part for part in parts if not part.imported), key=lambda part: part.extent[1] - part.extent[0])
    longest = {part.manifest["node"]: part for part in by_length}
    signals = []
    for part in parts:
        if part.imported:
            signals += imported_signals(part, origin)
        elif longest[part.manifest["node"]] is part:
            signals += live_signals(part, origin)
    return signals


def marks_of(parts: Iterable[Part], origin: float) -> list[Mark]:
    """The imported marks, in the order of their starts."""
    marks = (mark for part in parts if part.imported for mark in imported_marks(part, origin))
    return sorted(marks, key=lambda mark: mark.start_seconds)
