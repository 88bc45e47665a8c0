"""A benchmark's recording as the scope of a timeline, with its trials as marks."""

import numpy as np

from iostall.analysis.arrays import Curve
from iostall.analysis.signals import Mark
from iostall.bench.matrix.phases import PHASES
from iostall.bench.recorded import Recorded
from iostall.diagnose.scope import Scope
from iostall.recording.reader import Part


def benchmark_as_scope(recorded: Recorded) -> Scope:
    leader = recorded.parts[0]
    origin, end = leader.extent

    def trial_starts(part: Part) -> dict[int, float]:
        return {mark["trial"]: part.seconds_since(origin, mark["start_ns"]) for mark in part.records("mark")}

    # Ranks begin a trial together, whatever their clocks say.
    starts, offsets = trial_starts(leader), {}
    for part in recorded.parts:
        if ahead := [start - starts[trial] for trial, start in trial_starts(part).items() if trial in starts]:
            offsets[part.host] = float(np.median(ahead))
    marks = [
        Mark("trial", _name(trial["phase"]), "", start, start + trial["seconds"], {"stage": trial["stage"]})
        for trial in leader.records("trial")
        if (start := starts.get(trial["trial"])) is not None
    ]
    trials = Curve.covering(np.array([m.start_seconds for m in marks]), np.array([m.end_seconds for m in marks]))
    return Scope(recorded.parts, origin, 0.0, max(end - origin, 1.0), offsets, marks, trials=trials)


def _name(phase: str) -> str:
    return f"{phase} {PHASES[phase]}" if phase in PHASES else phase
