"""A benchmark's recording as the scope of a timeline, with its trials as marks."""

from pathlib import Path

import numpy as np

from iostall.analysis.arrays import Curve
from iostall.bench.matrix.phases import PHASES, RAMP
from iostall.bench.recorded import Recorded
from iostall.diagnose.overview import marks_of
from iostall.diagnose.scope import Scope
from iostall.recording.reader import Part, Record, open_parts
from iostall.signals.signal import Mark
from iostall.units import plural


def benchmark_as_scope(recorded: Recorded, directories: list[Path]) -> Scope:
    """The scope includes whatever has been imported into those directories, such as a switch's counters."""
    leader = recorded.parts[0]
    origin, end = leader.extent

    def trial_starts(part: Part) -> dict[int, float]:
        return {mark["trial"]: part.seconds_since(origin, mark["start_ns"]) for mark in part.records("mark")}

    # Ranks begin a trial together, whatever their clocks say.
    starts = trial_starts(leader)
    offsets = {}
    for part in recorded.parts:
        ahead = [start - starts[trial] for trial, start in trial_starts(part).items() if trial in starts]
        if ahead:
            offsets[part.host] = float(np.median(ahead))
    trials = [trial for trial in leader.records("trial") if trial["trial"] in starts and trial["phase"] in PHASES]
    marks = [_mark(trial, starts[trial["trial"]]) for trial in trials]
    trained = [mark for mark, trial in zip(marks, trials, strict=True) if PHASES[trial["phase"]].training]
    training = Curve.covering(
        np.array([mark.start_seconds for mark in trained]), np.array([mark.end_seconds for mark in trained])
    )
    imported = [part for part in open_parts(directories)[0] if part.imported]
    return Scope(
        [*recorded.parts, *imported],
        origin,
        0.0,
        max(end - origin, 1.0),
        offsets,
        marks + marks_of(imported, origin),
        training=training,
    )


def _mark(trial: Record, start: float) -> Mark:
    name = f"{trial['phase']} {PHASES[trial['phase']]}"
    if trial["stage"] == RAMP:
        name = f"ramp: {plural(trial['nodes'], 'node')}"
    return Mark("trial", name, "", start, start + trial["seconds"], {"stage": trial["stage"]})
