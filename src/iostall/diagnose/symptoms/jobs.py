"""Other jobs and benchmarks. That they ran is no fault, so they count only if they came and went with the stalls."""

from collections.abc import Iterable, Iterator

import numpy as np

from iostall.analysis.arrays import Intervals
from iostall.diagnose.symptoms.symptom import ON_THE_NETWORK, Check, Symptom, Where
from iostall.signals.signal import Mark
from iostall.units import format_duration

_STARTING_SECONDS = (30, 120, 600)  # how long a job may take to load its software, data and checkpoint
_MOST_SLICES = 2000
_MOSTLY = 0.8  # of the period; what ran for longer leaves nothing to compare with

_OTHER_JOB = Check(
    "job.coincides",
    "If that job uses the same storage, stagger the two or limit its rate, which delays it instead.",
    explains=ON_THE_NETWORK,
    worth_a_note=False,
)


def job_symptoms(marks: Iterable[Mark], own_job: str | None, start: float, end: float) -> Iterator[Symptom]:
    edges = np.linspace(start, end, 2 + min(_MOST_SLICES, int(end - start)))
    slices = Intervals(edges[:-1], edges[1:])
    for mark in marks:
        if mark.kind not in ("job", "benchmark") or mark.end_seconds < start or mark.start_seconds > end:
            continue
        if own_job and own_job == mark.details.get("id", "").partition(".")[0]:
            continue
        name = f"Slurm job {mark.name}" if mark.kind == "job" else mark.name
        if user := mark.details.get("user"):
            name += f" of {user}"
        length = mark.end_seconds - mark.start_seconds
        spans = {f"{name} was running": length}
        for starting in _STARTING_SECONDS:
            if starting < length:
                spans[f"{name} was in its first {format_duration(starting)}"] = starting
        for text, seconds in spans.items():
            bad = (slices.end > mark.start_seconds) & (slices.start < mark.start_seconds + seconds)
            if 0 < bad.mean() < _MOSTLY:
                yield Symptom(_OTHER_JOB, "", Where.JOB, name, slices, bad, text)
