"""Divides an attempt into launches. A launch is one start of the training processes, until they end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, running_total, summed
from iostall.analysis.startup import StartupBreakdown, StartupTable, pid_of
from iostall.analysis.timeline import Timeline
from iostall.diagnose.causes import Cause
from iostall.diagnose.cohort import Series
from iostall.diagnose.ranks import lowest_rank
from iostall.diagnose.report import Run
from iostall.formats.file_kinds import FileKind, is_checkpoint
from iostall.recording.checkpoint_keys import checkpoint_key
from iostall.recording.reader import Part
from iostall.recording.schema import Flag, Kind

_SAVING = (Cause.CHECKPOINT_WRITE, Cause.SERIALIZE)
_READING = (Cause.BANDWIDTH, Cause.LATENCY, Cause.METADATA, Cause.CONCURRENCY, Cause.CONTENTION)
_LEAST_UNTRACED_SAVE_SECONDS = 0.02


@dataclass(frozen=True)
class Save:
    time: float  # when it began
    key: int  # 0 if its path is not known


@dataclass(frozen=True)
class Load:
    start: float
    end: float
    key: int
    is_named_as_checkpoint: bool


@dataclass(frozen=True)
class Launch:
    """Times are Unix times. An attempt that took no steps is one launch that is all start-up."""

    attempt: int
    start: float
    end: float
    startup_seconds: float  # restoring included
    has_failed: bool  # its attempt ended with an error, or was cut off
    is_restart: bool = False  # its launcher or its scheduler says that the job has run before
    step_ends: Floats = field(default_factory=lambda: np.empty(0))
    work: Floats = field(default_factory=lambda: np.empty(0))  # each step's seconds without its losses
    loader_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    saves: list[Save] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    reading_checkpoints: Curve = field(default_factory=lambda: Curve.sum_of([]))  # as the sampler saw it
    flush_seconds: list[float] = field(default_factory=list)

    def work_until(self, time: float) -> float:
        return float(running_total(self.work)[np.searchsorted(self.step_ends, time, "right")])

    @property
    def save_steps(self) -> list[int]:
        """For each checkpoint, the steps that came before it. One checkpoint is often several files."""
        return sorted(set(np.searchsorted(self.step_ends, [save.time for save in self.saves], "right").tolist()))


def find_launches(
    run: Run, parts: list[Part], cohorts: Sequence[tuple[Part, int, Series]], clock_offsets: Mapping[str, float]
) -> list[Launch]:
    """Each cohort comes with the part and the owner of its first rank, which stands for the others.

    A watch or a benchmark has no launches. A watch beside a job has its own length and end, so it is left out.
    """
    parts = [part for part in parts if not {"watched", "bench"} & part.manifest.keys()]
    if not parts:
        return []
    origin = run.started_unix_seconds
    began, ended = _extent(parts, origin, clock_offsets)
    has_failed = any(not part.finished or part.records("end")[-1].get("exit_code") for part in parts)
    is_requeued = parts[0].manifest["job"].get("slurm_restart_count") not in (None, "0", 0)
    if not cohorts:
        return [Launch(run.attempt, origin + began, origin + ended, ended - began, has_failed, is_requeued)]
    launches = []
    end = 0.0
    for index, (part, owner, series) in enumerate(cohorts):
        timeline = Timeline(part, owner, origin)
        is_last = index == len(cohorts) - 1
        start = min(max(_born(timeline), end), timeline.step_spans.end[0]) if index else began
        end = max(ended if is_last else _last_seen(timeline), float(series.steps.end[-1]))
        is_restart = _was_restarted(run, timeline) if index else is_requeued
        launches.append(_launch(run, timeline, series, start, end, has_failed and is_last, is_restart))
    return launches


def _was_restarted(run: Run, timeline: Timeline) -> bool:
    """By its launcher. Release 0.1.0 did not note torchrun's count of restarts, so there the option must do."""
    if records := timeline.part.owned("startup", timeline.owner):
        return any(record.get("restarts") for record in records)
    return any(word.startswith(("--max-restarts", "--max_restarts")) for word in run.command)


def _extent(parts: list[Part], origin: float, clock_offsets: Mapping[str, float]) -> tuple[float, float]:
    """From the first start of a part to the last end, in seconds after ``origin`` on the lowest rank's clock."""
    first = min(parts, key=lambda part: (lowest_rank(part), part.extent[0]))
    starts = []
    ends = []
    for part in parts:
        start, end = part.extent
        if part.host == first.host:
            offset = 0.0
        elif part.host in clock_offsets and first.host in clock_offsets:
            offset = clock_offsets[part.host] - clock_offsets[first.host]
        else:
            offset = start - first.extent[0]  # nothing aligns its clock, so it is taken to start with the first
        starts.append(start - offset - origin)
        ends.append(end - offset - origin)
    return min(starts), max(ends)


def _launch(
    run: Run, timeline: Timeline, series: Series, start: float, end: float, has_failed: bool, is_restart: bool
) -> Launch:
    origin = run.started_unix_seconds
    seconds = series.steps.seconds
    checkpoint = np.minimum(_lost_to(series, _SAVING), seconds)
    waiting = np.minimum(series.wait, series.lost + series.handover - checkpoint)
    loader = np.clip(np.maximum(waiting, _lost_to(series, _READING)), 0, seconds - checkpoint)
    work = np.maximum(seconds - np.maximum(series.lost, checkpoint + loader), 0) * series.is_step

    # The series leaves out the first steps, which wait for the loader's start. They did a step's work like any other.
    first_start = float(series.steps.start[0])
    usual_work = float(np.median(work))
    early_ends = timeline.step_spans.end[timeline.step_spans.end <= first_start]
    early_work = np.minimum(np.diff(early_ends, prepend=start).clip(0), usual_work)

    after_steps = Intervals(series.steps.end[-1:], np.array([end]))
    samples = timeline.samples
    # A save that was cut off left no event, only samples.
    in_save = samples.curve((samples.tid == timeline.tid) & (samples.activity == Kind.CHECKPOINT))
    last_save_seconds = max(timeline.checkpoints.coverage.total(after_steps), in_save.total(after_steps))
    return Launch(
        attempt=run.attempt,
        start=origin + start,
        end=origin + end,
        startup_seconds=max(first_start - start - float(early_work.sum()), 0.0),
        has_failed=has_failed,
        is_restart=is_restart,
        step_ends=origin + np.concatenate([early_ends, series.steps.end[series.is_step]]),
        work=np.concatenate([early_work, work[series.is_step]]),
        loader_seconds=float(loader.sum()),
        checkpoint_seconds=float(checkpoint.sum()) + min(last_save_seconds, float(after_steps.seconds[0])),
        saves=_saves(timeline, series.steps.start[checkpoint > _LEAST_UNTRACED_SAVE_SECONDS]),
        loads=_loads(timeline),
        reading_checkpoints=_reading_checkpoints(timeline, start),
        flush_seconds=_flush_seconds(timeline),
    )


def _lost_to(series: Series, causes: tuple[Cause, ...]) -> Floats:
    return summed((loss.seconds for loss in series.job_losses if loss.cause in causes), len(series.seconds))


def _born(timeline: Timeline) -> float:
    """When its Python started. Release 0.1.0 noted only the first event."""
    part = timeline.part
    times_ns = [record["start_ns"] for record in part.owned("startup", timeline.owner)]
    times_ns.append(part.by_id("process")[timeline.owner]["time_ns"])
    return float(part.seconds_since(timeline.origin, min(times_ns)))


def _last_seen(timeline: Timeline) -> float:
    samples = timeline.samples
    own = samples.per_window(samples.tid == timeline.tid)
    sampled = (samples.windows.start + np.minimum(own, samples.windows.seconds))[own > 0]
    ends = [timeline.step_spans.end, timeline.waits.end, timeline.checkpoints.end, sampled]
    return float(np.concatenate(ends).max())


def _saves(timeline: Timeline, stalled_step_starts: Floats) -> list[Save]:
    """The saves that ended, in order. Those of pickle or Orbax have no events, and show only as stalls."""
    origin = timeline.origin
    spans = timeline.anywhere(Kind.CHECKPOINT)
    # What is saved before the first step holds no progress. It is often a cache, which an unrelated run loads too.
    whole = ~spans.flagged(Flag.FAILED) & (spans.start >= timeline.step_spans.end[0])
    starts = (origin + spans.start[whole]).tolist()
    saves = list(map(Save, starts, spans.rows["count"][whole].tolist()))
    # `run --checkpoints` knows the paths of saves that went through a buffer, as Lightning's do.
    latest_end = starts[-1] + float(spans.seconds.max()) if starts else 0.0
    for record in timeline.part.records("checkpoints"):
        for save in record["saves"]:
            began = [start for start in starts if start <= save["saved_ns"] / 1e9 <= latest_end]
            saves += [Save(start, checkpoint_key(path)) for start in began[-1:] for path in save["path"]]
    saves = saves or [Save(origin + start, 0) for start in stalled_step_starts.tolist()]
    return sorted(saves, key=lambda save: save.time)


def _loads(timeline: Timeline) -> list[Load]:
    loads = []
    for record in timeline.part.owned("loaded", timeline.owner):
        start = timeline.part.seconds_since(0, record["start_ns"])
        loads.append(Load(start, start + record["duration_ns"] / 1e9, record["key"], is_checkpoint(record["path"])))
    return loads


def _reading_checkpoints(timeline: Timeline, start: float) -> Curve:
    """It covers what no hook times: pickles, and the page faults of a mapped file."""
    startup = StartupBreakdown(timeline, StartupTable(timeline.part, timeline.origin, [pid_of(timeline)]))
    slices = startup.slices
    waits = (wait.seconds for wait in startup.file_waits if wait.file.kind is FileKind.CHECKPOINT)
    seconds = np.minimum(summed(waits, len(slices)), slices.seconds) * (slices.start >= start)
    return Curve.spread(Intervals(timeline.origin + slices.start, timeline.origin + slices.end), seconds)


def _flush_seconds(timeline: Timeline) -> list[float]:
    seconds: list[float] = timeline.anywhere(Kind.FLUSH).seconds.tolist()
    saves = (save for record in timeline.part.records("checkpoints") for save in record["saves"])
    return seconds or [(save["durable_ns"] - save["saved_ns"]) / 1e9 for save in saves if save["durable_ns"]]
