"""Reads each trial out of the ranks' parts. Times count from its start on each host, so no clocks need agree."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, Mask
from iostall.analysis.timeline import FEWEST_STEPS, Timeline
from iostall.bench.matrix.hosts import HostReadings, HostTotals, count_host
from iostall.bench.recorded import Recorded, member
from iostall.bench.requests import WINDOW_SECONDS, Requests
from iostall.errors import RecordingError
from iostall.recording import schema
from iostall.recording.reader import Part, Record, Rows
from iostall.recording.schema import Operation


@dataclass(frozen=True)
class Steps:
    """One rank's steps during a trial."""

    seconds: Floats
    idle: Floats
    calls: dict[str, Floats]  # the collectives' times, by name
    call_bytes: dict[str, int]


@dataclass
class Trial:
    record: Record
    judged: Intervals  # the writes, where there are any. Else all of it
    steps: Steps | None = None  # of the rank whose median step is longest, which sets the job's pace
    own_seconds: dict[int, float] = field(default_factory=dict)  # by rank: its median step without collectives
    long_waits: Mask | None = None  # the steps that waited 1 s for the loader, on the rank with the most of them
    items_per_step: float = 0.0
    queued_seconds: float = 0.0
    requests: dict[int, Requests] = field(default_factory=dict)  # by operation
    loads: list[tuple[Record, Record]] = field(default_factory=list)  # each with its rank's member record
    hosts: list[HostTotals] = field(default_factory=list)

    @classmethod
    def of(cls, record: Record) -> "Trial":
        try:
            periods = [(write["start_seconds"], write["end_seconds"]) for write in record["checkpoints"]]
        except (KeyError, TypeError):
            raise RecordingError(f"the record of trial {record['trial']} is damaged") from None
        start, end = np.array(periods or [(0.0, record["seconds"])]).T
        return cls(record, Intervals(start, end))

    def overlaps(self, intervals: Intervals) -> Mask:
        return Curve.covering(self.judged.start, self.judged.end).within(intervals) > 0


class Trials:
    """A run that is still going calls ``update`` again and again, and pays only for what is new."""

    def __init__(self) -> None:
        self._trials: dict[int, Trial] = {}

    def select(self, stage: str, phase: str) -> list[Trial]:
        trials = self._trials.values()
        return [trial for trial in trials if trial.record["stage"] == stage and trial.record["phase"] == phase]

    def update(self, recorded: Recorded) -> "Trials":
        new = {}
        for record in recorded.parts[0].records("trial"):
            if record["trial"] not in self._trials:
                new[record["trial"]] = Trial.of(record)
        if not new:
            return self
        rows: dict[int, list[tuple[Rows, int]]] = defaultdict(list)
        for part in recorded.parts:
            _add_part(part, new, rows)
        for number, pieces in rows.items():
            _add_requests(new[number], pieces)
        self._trials |= new
        return self


def _add_part(part: Part, trials: dict[int, Trial], rows: dict[int, list[tuple[Rows, int]]]) -> None:
    """Add one rank's data to the trials. Its requests go to ``rows``, by trial and with the trial's start time."""
    origin = part.extent[0]
    about = member(part)
    starts_ns = {mark["trial"]: mark["start_ns"] for mark in part.records("mark") if mark["trial"] in trials}
    timelines = _trainers(part, origin)
    counters = HostReadings(part, origin)
    table = part.rows("load", columns=schema.LOAD)
    for number, start_ns in starts_ns.items():
        trial = trials[number]
        start = part.seconds_since(origin, start_ns)
        rows[number].append((table[table["trial"] == number], start_ns))
        for rank, timeline in timelines:
            _add_steps(trial, rank, timeline, start)
        if part.records("source"):
            judged = Intervals(trial.judged.start + start, trial.judged.end + start)
            trial.hosts.append(count_host(about, counters, judged))
    for record in part.records("load"):
        if record["trial"] in trials:
            trials[record["trial"]].loads.append((record, about))
    for record in part.records("queued"):
        if record["trial"] in trials:
            trial = trials[record["trial"]]
            trial.queued_seconds = max(trial.queued_seconds, record["seconds"])


def _trainers(part: Part, origin: float) -> list[tuple[int, Timeline]]:
    """The training processes, with their ranks. One that only reads batches, beside one that steps, is a prefetcher."""
    timelines = []
    for owner in part.by_id("process"):
        timeline = Timeline(part, owner, origin)
        if timeline.count >= FEWEST_STEPS:
            timelines.append(timeline)
    stepping = [timeline for timeline in timelines if timeline.counted_by != "batches"]
    trainers = []
    for timeline in stepping or timelines:
        records = part.owned("rank", timeline.owner)
        record = records[-1] if records else member(part)
        trainers.append((record["rank"], timeline))
    return trainers


def _add_steps(trial: Trial, rank: int, timeline: Timeline, start: float) -> None:
    steps = Intervals(timeline.steps.start - start, timeline.steps.end - start)
    chosen = trial.overlaps(steps)
    if not trial.record["checkpoints"]:  # the step in which the load began has had only part of it
        chosen &= steps.start >= 0
    if not chosen.any():
        return
    collectives, waits, saves = (
        timeline.per_step(spans)(spans.cost)[chosen]
        for spans in (timeline.collectives, timeline.waits, timeline.checkpoints)
    )
    seconds = steps.seconds[chosen]
    batches = timeline.waits
    trial.own_seconds[rank] = float(np.median(seconds - collectives))
    items = np.where(batches.is_batch, batches.column("count"), 0)
    trial.items_per_step += float(timeline.per_step(batches)(items)[chosen].mean())
    if batches.is_batch.any() and (trial.long_waits is None or (waits > 1).mean() > trial.long_waits.mean()):
        trial.long_waits = waits > 1
    if trial.steps is None or np.median(seconds) > np.median(trial.steps.seconds):
        spans = timeline.collectives
        step_of_span = np.minimum(np.searchsorted(timeline.steps.end, spans.end), len(chosen) - 1)
        inside = chosen[step_of_span] & timeline.per_step(spans).inside
        masks = {
            timeline.label_name(label): inside & (spans.label == label)
            for label in np.unique(spans.label[inside]).tolist()
        }
        sizes = {name: Counter(spans.rows["bytes"][mask].tolist()).most_common(1)[0][0] for name, mask in masks.items()}
        calls = {name: spans.cost[mask] for name, mask in masks.items()}
        trial.steps = Steps(seconds, np.minimum(collectives + waits + saves, seconds), calls, sizes)


def _add_requests(trial: Trial, pieces: list[tuple[Rows, int]]) -> None:
    rows = np.concatenate([rows for rows, _ in pieces])
    windows = np.concatenate([(rows["time_ns"] - start_ns) // schema.LOAD_WINDOW_NS for rows, start_ns in pieces])
    sound = (windows >= 0) & (windows < (trial.record["seconds"] + 3600) / WINDOW_SECONDS)
    for operation in np.unique(rows["operation"][sound]).tolist():
        own = sound & (rows["operation"] == operation)
        requests = Requests.of(windows[own], rows[own])
        if operation not in (Operation.WRITE, Operation.SYNC):
            requests = _steady(trial, requests)
        trial.requests[operation] = requests


def _steady(trial: Trial, requests: Requests) -> Requests:
    """Whole windows, without the first, in which the queues fill. A request that outlasted them keeps its latency."""
    starts: Floats = np.arange(max(1, int(trial.record["seconds"] / WINDOW_SECONDS)), dtype=np.float64) * WINDOW_SECONDS
    chosen = trial.overlaps(Intervals(starts, starts + WINDOW_SECONDS))
    chosen[0] = chosen[1:].sum() < 3
    steady = requests.during(chosen)
    steady.latencies[-1] += requests.latencies[len(chosen) :].sum(axis=0)
    return steady
