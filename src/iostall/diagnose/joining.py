"""Puts cohorts end to end, as one job."""

from dataclasses import replace

import numpy as np

from iostall.analysis.arrays import Intervals
from iostall.diagnose.cohort import Series
from iostall.diagnose.report import RankSummary


def concatenate(cohorts: list[Series]) -> Series | None:
    """Cohorts follow each other in time."""
    if len(cohorts) < 2:
        return next(iter(cohorts), None)
    job_losses = []
    before = 0
    total = sum(len(series.seconds) for series in cohorts)
    for series in cohorts:
        padding = (before, total - before - len(series.seconds))
        job_losses += [replace(job_loss, seconds=np.pad(job_loss.seconds, padding)) for job_loss in series.job_losses]
        before += len(series.seconds)
    names = ("seconds", "is_step", "wait", "items", "lost", "collective", "handover")
    columns = {name: np.concatenate([getattr(series, name) for series in cohorts]) for name in names}
    steps = Intervals(*np.hstack([(series.steps.start, series.steps.end) for series in cohorts]))
    return Series(steps, **columns, job_losses=job_losses)


def merge_ranks(summaries: list[RankSummary]) -> list[RankSummary]:
    """One line for each rank, over all its cohorts."""
    merged: dict[int, RankSummary] = {}
    for summary in summaries:
        if earlier := merged.get(summary.rank):
            names = (
                "steps",
                "wait_seconds",
                "collective_seconds",
                "compute_seconds",
                "lost_seconds",
                "checkpoints",
                "fetches",
            )
            spans = {
                name: earlier.span_seconds.get(name, 0) + summary.span_seconds.get(name, 0)
                for name in earlier.span_seconds | summary.span_seconds
            }
            idle = [part.gpu_idle_seconds for part in (earlier, summary) if part.gpu_idle_seconds is not None]
            sums = {name: getattr(earlier, name) + getattr(summary, name) for name in names}
            summary = replace(summary, span_seconds=spans, gpu_idle_seconds=sum(idle) if idle else None, **sums)
        merged[summary.rank] = summary
    return [merged[rank] for rank in sorted(merged)]
