"""The lanes of a timeline, as plain data whose size does not depend on how long or how wide the job was."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Floats, Intervals, share
from iostall.analysis.envelope import Envelope, Grid, Peak
from iostall.analysis.timeline import Timeline
from iostall.diagnose.scope import Process, Scope
from iostall.diagnose.signal_lanes import BLOCKED_THREADS, Lane, Line, SignalLanes
from iostall.recording.schema import Kind
from iostall.signals.signal import Signal

JOB_BINS = 16384
SIGNAL_BINS = 4096
HEAT_BINS = 2048
HEAT_ROWS = 512
STEP = "Step"
WAIT = "Loader wait"
COLLECTIVES = "Collectives"
OWN_WORK = "Own work"
_CHECKPOINT = "Checkpoint"
_FLUSH = "Flush"


@dataclass(frozen=True, eq=False)
class HeatMap:
    """One figure of each step, by rank and time."""

    title: str
    seconds: Floats  # the greatest in each row and bin; NaN is a gap
    peak: Peak
    peak_rank: int
    usual_seconds: float  # up to which nothing is remarkable
    notable_seconds: float  # half a step more


@dataclass(frozen=True)
class Lanes:
    findings: dict[str, Lane]  # by cause
    lanes: list[Lane]
    rows: list[list[int]]  # of the heat maps: the ranks in each
    heat_maps: list[HeatMap]
    zero: list[str]  # the titles of lanes that were measured, and never rose
    left_out: list[str]  # those for which there was no room


def build_lanes(scope: Scope) -> Lanes:
    job_grid = Grid(scope.start_seconds, scope.end_seconds, JOB_BINS)
    signal_grid = Grid(scope.start_seconds, scope.end_seconds, SIGNAL_BINS)
    heat_grid = Grid(scope.start_seconds, scope.end_seconds, HEAT_BINS)
    job: dict[str, Envelope] = {}
    by_rank: dict[str, dict[int, Envelope]] = {WAIT: {}, OWN_WORK: {}}
    signals = SignalLanes(signal_grid, several_hosts=len({part.host for part in scope.parts}) > 1)
    for process in scope.processes():
        for title, intervals, seconds in _durations(process, scope):
            if title != OWN_WORK:
                job[title] = Envelope.of(job_grid, intervals, seconds).merged(job.get(title))
            if title in by_rank and process.rank is not None:
                earlier = by_rank[title].get(process.rank)
                by_rank[title][process.rank] = Envelope.of(heat_grid, intervals, seconds).merged(earlier)
        for signal in _blocked_threads(process):
            signals.add(signal, imported=False)
    for part, signal in scope.signals():
        signals.add(signal, imported=part.imported)

    lanes = [
        Lane("Job", title, "seconds", [Line("", job[title])], of_events=title in (_CHECKPOINT, _FLUSH))
        for title in (STEP, WAIT, COLLECTIVES, _CHECKPOINT, _FLUSH)
        if title in job and not job[title].is_zero
    ]
    ranks = sorted(by_rank[WAIT])
    size = -(-len(ranks) // HEAT_ROWS) or 1
    rows = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    heat_maps = [
        _heat_map(title, envelopes, rows, job[STEP])
        for title, envelopes in by_rank.items()
        if len(ranks) > 1 and not all(envelope.is_zero for envelope in envelopes.values())
    ]
    shown, zero, left_out = signals.settle()
    return Lanes(_findings(scope, job_grid), lanes + shown, rows, heat_maps, zero, left_out)


def _durations(process: Process, scope: Scope) -> Iterator[tuple[str, Intervals, Floats]]:
    timeline = process.timeline
    if process.rank is not None:
        if not scope.training:
            timeline.leave_out_warm_up()
            timeline.add_ending()
        steps = timeline.steps
        kept = scope.training.within(steps) > steps.seconds / 2 if scope.training else np.ones(len(steps), bool)
        yield from ((title, steps.where(kept), seconds[kept]) for title, seconds in _by_step(timeline).items())
    for title, spans in ((_CHECKPOINT, timeline.checkpoints), (_FLUSH, timeline.anywhere(Kind.FLUSH))):
        if len(spans):
            yield title, spans.intervals, spans.seconds


def _by_step(timeline: Timeline) -> dict[str, Floats]:
    """Each step's durations, by lane title. They are on the GPU's clock wherever they were timed there."""
    on_gpu = timeline.step_values(timeline.step_spans.on_device, np.nan)
    step = np.where(np.isnan(on_gpu), timeline.steps.seconds, on_gpu)
    wait = timeline.per_step(timeline.waits)(timeline.waits.cost)
    collectives = timeline.per_step(timeline.collectives)(timeline.collectives.cost)
    saves = timeline.per_step(timeline.checkpoints)(timeline.checkpoints.cost)
    return {
        STEP: step,
        WAIT: wait,
        COLLECTIVES: collectives,
        OWN_WORK: np.maximum(step - wait - collectives - saves, 0),
    }


def _blocked_threads(process: Process) -> Iterator[Signal]:
    samples = process.timeline.samples
    host = process.timeline.part.host
    for mount in samples.mounts():
        threads = share(samples.per_window(samples.on_mount(mount) & samples.on_storage), samples.windows.seconds)
        yield Signal(BLOCKED_THREADS, host, {"process": process.name, "mount": mount}, samples.windows, threads, "")


def _heat_map(title: str, by_rank: dict[int, Envelope], rows: list[list[int]], steps: Envelope) -> HeatMap:
    seconds = np.array([np.fmax.reduce([by_rank[rank].high for rank in row]) for row in rows])
    worst = max((rank for rank in by_rank if not by_rank[rank].is_empty), key=lambda rank: by_rank[rank].peak.value)
    usual = float(np.nanmedian(seconds)) if title == OWN_WORK else 0.0
    return HeatMap(title, seconds, by_rank[worst].peak, worst, usual, usual + float(np.nanmedian(steps.low)) / 2)


def _findings(scope: Scope, grid: Grid) -> dict[str, Lane]:
    """The share of each bin that was lost. Rounding lets equal neighbours be stored once."""
    lanes = {}
    for cause, curve in scope.lost.items():
        lost = np.clip(curve.within(grid.bins) / grid.bins.seconds, 0, 1).round(4)
        if lost.any():
            lost[lost == 0] = np.nan
            lanes[cause] = Lane("Findings", cause, "fraction", [Line("", Envelope(grid, lost, lost))])
    return lanes
