"""The timeline's data in the form that the page's script reads. Arrays are little-endian, in base64."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from iostall.analysis.envelope import Envelope
from iostall.diagnose.lanes import JOB_BINS, HeatMap, Lanes
from iostall.diagnose.scope import Scope
from iostall.diagnose.signal_lanes import Lane
from iostall.signals.signal import Mark
from iostall.units import format_ranges, printable

_MOST_MARKS = 500  # of each kind
_MOST_MARK_ROWS = 6  # for each kind
_LONGEST_TEXT = 200
# With these two, neighbouring levels of a heat map differ by 4%.
_HEAT_LEVELS = 255
_HEAT_OCTAVES = 14


@dataclass(frozen=True)
class Timeline:
    scope: Scope
    lanes: Lanes

    @cached_property
    def groups(self) -> dict[str, list[tuple[int, Lane]]]:
        """The lanes by group, each with its index in ``data``."""
        groups: dict[str, list[tuple[int, Lane]]] = {}
        for index, lane in enumerate(self._all_lanes):
            groups.setdefault(lane.group, []).append((index, lane))
        return groups

    @cached_property
    def marks(self) -> dict[str, list[list[Mark]]]:
        """The marks by kind, in rows without overlaps. Where there are too many marks, the longest are kept."""
        kinds: dict[str, list[Mark]] = {}
        for mark in sorted(self.scope.marks, key=lambda mark: mark.start_seconds - mark.end_seconds):
            kinds.setdefault(mark.kind, []).append(mark)
        return {kind: _in_rows(marks[:_MOST_MARKS]) for kind, marks in kinds.items()}

    @property
    def is_empty(self) -> bool:
        return not (self.groups or self.marks)

    @property
    def marks_left_out(self) -> int:
        return len(self.scope.marks) - sum(len(row) for rows in self.marks.values() for row in rows)

    @property
    def data(self) -> dict[str, Any]:
        return {
            "origin": self.scope.origin,
            "start": self.scope.start_seconds,
            "end": self.scope.end_seconds,
            "bins": JOB_BINS,
            "lanes": [
                {"unit": lane.unit, "ofEvents": lane.of_events, "lines": [_runs(line.envelope) for line in lane.lines]}
                for lane in self._all_lanes
            ],
            "marks": [[list(map(_mark, row)) for row in rows] for rows in self.marks.values()],
            "ranks": [format_ranges(row) for row in self.lanes.rows],
            "heatMaps": [_heat(heat_map) for heat_map in self.lanes.heat_maps],
        }

    @property
    def _all_lanes(self) -> list[Lane]:
        return [*self.lanes.findings.values(), *self.lanes.lanes]


def _in_rows(marks: list[Mark]) -> list[list[Mark]]:
    rows: list[list[Mark]] = [[] for _ in range(_MOST_MARK_ROWS)]
    for mark in sorted(marks, key=lambda mark: mark.start_seconds):
        free = next((row for row in rows if not row or row[-1].end_seconds <= mark.start_seconds), None)
        if free is not None:
            free.append(mark)
    return list(filter(None, rows))


def _mark(mark: Mark) -> dict[str, Any]:
    details = ", ".join(filter(None, [mark.host, *(f"{key} {value}" for key, value in mark.details.items())]))
    return {
        "start": mark.start_seconds,
        "end": mark.end_seconds,
        "name": printable(mark.name[:_LONGEST_TEXT]),
        "details": printable(details[:_LONGEST_TEXT]),
    }


def _runs(envelope: Envelope) -> dict[str, Any]:
    """Run-length encodes the envelope, so that a short job makes a small file."""
    largest = np.finfo(np.float32).max
    both = np.clip([envelope.low, envelope.high], -largest, largest).astype("<f4")
    first = np.flatnonzero(np.append(True, np.diff(both.view("<u4")).any(axis=0)))
    low, high = (_packed(values) for values in both[:, first])
    return {"bins": envelope.grid.count, "first": _packed(first.astype("<u2")), "low": low, "high": high}


def _heat(heat_map: HeatMap) -> dict[str, Any]:
    """A byte for each cell: 0 is a gap, 1 is next to nothing, and the rest rise by a constant factor."""
    top = heat_map.peak.value
    per_octave = _HEAT_LEVELS / _HEAT_OCTAVES
    octaves = np.log2(np.maximum(heat_map.seconds / top, 2.0**-_HEAT_OCTAVES))
    levels = np.nan_to_num(np.maximum(np.round(_HEAT_LEVELS + octaves * per_octave), 1)).astype(np.uint8)
    seconds = [0.0, 0.0]
    seconds += [top * 2 ** ((level - _HEAT_LEVELS) / per_octave) for level in range(2, _HEAT_LEVELS + 1)]
    scale = {"usual": heat_map.usual_seconds, "notable": heat_map.notable_seconds}
    return {"bins": levels.shape[1], "levels": _packed(levels), "seconds": seconds, **scale}


def _packed(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()
