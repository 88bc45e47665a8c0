"""Ranks the causes and gives the verdict."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, ratio
from iostall.analysis.period import find_period
from iostall.analysis.timeline import FEWEST_STEPS
from iostall.diagnose import gaps
from iostall.diagnose.causes import Cause
from iostall.diagnose.cohort import Account, Series
from iostall.diagnose.report import Finding, Hang, RankSummary, Report, Run, Steps, Verdict, Waits
from iostall.diagnose.rules import hangs
from iostall.diagnose.survey import Survey
from iostall.errors import IostallError, RecordingError
from iostall.recording.attempts import Attempt, group_attempts
from iostall.recording.reader import Part, open_parts
from iostall.units import format_duration, format_ranges, plural

_HEALTHY = 0.05
_WORTH_LISTING = 0.03
_STALL_SECONDS = 1.0
_STALL_TAIL = 0.01  # of the steps, and at least two
_BY_CODE = {cause.code: cause for cause in Cause}

Moment = float | datetime | None  # a number is seconds after the start


@dataclass(frozen=True)
class Diagnosis:
    report: Report
    series: Series | None
    parts: list[Part]  # the attempt's, then the imported ones that meet its time span
    origin: float  # the Unix time from which all other times count
    lost: dict[str, Curve]  # by a finding's cause: when its seconds were lost


def diagnose(
    directories: Iterable[Path], attempt: int | None = None, since: Moment = None, until: Moment = None
) -> Diagnosis:
    """Of the latest attempt, unless another is named. They count from 1."""
    parts, problems = open_parts(directories)
    attempts = group_attempts(parts)
    number = len(attempts) if attempt is None else attempt
    if not 1 <= number <= len(attempts):
        raise IostallError(f"there is no attempt {number}: the recording has {plural(len(attempts), 'attempt')}")
    return diagnose_attempt(attempts, number, problems, since, until)


def diagnose_attempt(
    attempts: list[Attempt], number: int, problems: list[str], since: Moment = None, until: Moment = None
) -> Diagnosis:
    parts = attempts[number - 1].parts
    first = min(parts, key=lambda part: (min((r["rank"] for r in part.records("rank")), default=0), part.extent[0]))
    origin, wall_seconds = first.extent[0], max(part.extent[1] - part.extent[0] for part in parts)
    if not any(part.records("table") for part in parts):
        raise RecordingError(f"{first.path} is empty: its journal is missing or torn, or the recorder never started")
    start, end = (
        default if moment is None else moment.timestamp() - origin if isinstance(moment, datetime) else moment
        for moment, default in ((since, -math.inf), (until, math.inf))
    )
    if start >= end or start > wall_seconds or end < 0:
        began = datetime.fromtimestamp(origin).astimezone().isoformat(timespec="seconds")
        raise IostallError(
            f"--since and --until leave nothing of this recording, which began {began} and lasted "
            f"{format_duration(wall_seconds)}"
        )

    survey = Survey(attempts[number - 1], origin, start, end)
    series = _concatenate([cohort.settle() for cohort in survey.cohorts.values()])
    ranks = _merge_ranks([rank for cohort in survey.cohorts.values() for rank in cohort.ranks])
    missing = [*survey.gaps, *problems]
    world_size = max((cohort.world_size for cohort in survey.cohorts.values()), default=0)
    if absent := sorted(set(range(world_size)) - {rank.rank for rank in ranks}):
        missing.insert(
            0,
            f"rank {format_ranges(absent)} of {world_size} has no steps in the recording, so waiting for it is "
            "not explained",
        )
    if series is None:
        missing.insert(
            0, f"lost time needs {FEWEST_STEPS} steps in the period looked at; iostall.step() marks steps in any loop"
        )
        steps, waits, findings = (
            Steps(survey.most_steps),
            None,
            sorted(survey.stepless, key=lambda f: -f.lost_seconds),
        )
    else:
        steps, waits, findings = _steps(series, ranks, survey), _waits(series), _findings(series, ranks)
    hung = sorted(survey.hung, key=lambda hang: (hang.came_back, -hang.seconds))
    # A hang is lost time even during start-up, which is otherwise left out.
    early = [hang for hang in hung if hang.start_seconds + hang.seconds <= (survey.startup_seconds or 0)]
    findings = _with_hang(findings, hung, early, series, wall_seconds)
    extra_seconds = early[0].seconds if early else 0.0
    verdict, findings = _verdict(series, findings, hung, extra_seconds, max(len(ranks), world_size), missing)
    missing += gaps.of_parts(parts, on_storage=bool(verdict.storage))
    offsets = [host.clock_offset_seconds for host in survey.hosts if host.clock_offset_seconds is not None]
    codes = [record.get("exit_code") for part in parts for record in part.records("end")]
    run = Run(
        command=[str(word) for word in first.manifest["command"]],
        slurm_job_id=first.manifest["job"].get("slurm_job_id"),
        attempt=number,
        attempts=len(attempts),
        finished=all(part.finished for part in parts),
        exit_code=next(filter(None, codes), 0) if codes else None,
        started_unix_seconds=origin,
        wall_seconds=wall_seconds,
        gpus=survey.gpus,
        clock_skew_seconds=max(offsets) - min(offsets) if len(offsets) > 1 else None,
    )
    if series and len(survey.hosts) > 1 and len(offsets) < len(survey.hosts):
        missing.append("the hosts' clocks could not all be aligned, which takes steps joined by collectives")
    mounts = sorted(survey.mounts, key=lambda mount: -mount.blocked_seconds)
    report = Report(verdict, steps, waits, findings, hung, missing, run, mounts, ranks, survey.hosts)
    lost = {
        finding.cause: Curve.sum_of(
            Curve.spread(series.steps, account.seconds)
            for account in series.accounts
            if account.cause.code == finding.cause
        )
        for finding in findings
        if series
    }
    return Diagnosis(report, series, parts, origin, lost)


def _verdict(
    series: Series | None,
    findings: list[Finding],
    hung: list[Hang],
    extra_seconds: float,
    ranks: int,
    missing: list[str],
) -> tuple[Verdict, list[Finding]]:
    if series is None and not findings:
        return Verdict(Cause.UNKNOWN.code, None, "too few steps were seen to tell lost time"), []
    lost_seconds = float(series.lost.sum()) + extra_seconds if series else findings[0].lost_seconds
    fraction = (
        min(1.0, ratio(lost_seconds, series.seconds.sum() + extra_seconds)) if series else findings[0].lost_fraction
    )
    gpu_hours = lost_seconds * ranks / 3600 if series else None
    hanging = bool(hung) and not hung[0].came_back
    if series and fraction < _HEALTHY and not hanging:
        stalls = series.wait > _STALL_SECONDS
        if stalls.sum() < max(2, _STALL_TAIL * len(stalls)):
            if gaps.HIDDEN_LOADER in missing:
                return Verdict(Cause.UNKNOWN.code, None, "the loop waits, but not for a loader that was seen"), []
            cause = Cause.HEALTHY
            return Verdict(cause.code, cause.storage, cause.meaning, None, None, fraction, lost_seconds, gpu_hours), []
    top, cause = findings[0], _BY_CODE[findings[0].cause]
    mount, rank = next(iter(top.mounts), None), next(iter(top.ranks), None)
    verdict = Verdict(cause.code, cause.storage, cause.meaning, mount, rank, fraction, lost_seconds, gpu_hours)
    return verdict, [top, *(finding for finding in findings[1:] if finding.lost_fraction >= _WORTH_LISTING)]


def _findings(series: Series, ranks: list[RankSummary]) -> list[Finding]:
    host_of = {rank.rank: rank.host for rank in ranks}
    by_cause: dict[Cause, list[Account]] = defaultdict(list)
    for account in sorted(series.accounts, key=lambda account: -account.seconds.sum()):
        by_cause[account.cause].append(account)
    findings = []
    for cause, accounts in by_cause.items():
        seconds: Floats = np.sum([account.seconds for account in accounts], axis=0)
        accounts = [account for account in accounts if account.seconds.sum() >= accounts[0].seconds.sum() / 10]
        by_rank: dict[int, float] = defaultdict(float)
        for account in accounts:
            for rank, lost in account.by_rank.items():
                by_rank[rank] += lost
        bar = max(by_rank.values(), default=0) / 3
        blamed = sorted((rank for rank in by_rank if by_rank[rank] >= bar), key=lambda rank: -by_rank[rank])
        findings.append(
            Finding(
                cause=cause.code,
                lost_seconds=float(seconds.sum()),
                lost_fraction=ratio(seconds.sum(), series.seconds.sum()),
                ranks=blamed,
                hosts=list(dict.fromkeys([*(host_of[rank] for rank in blamed), *accounts[0].hosts])),
                mounts=list(dict.fromkeys(account.mount for account in accounts if account.mount)),
                evidence=accounts[0].evidence,
                remedy=accounts[0].remedy,
                period=find_period(seconds, series.seconds),
            )
        )
    return sorted(findings, key=lambda finding: -finding.lost_seconds)


def _with_hang(
    findings: list[Finding], hung: list[Hang], early: list[Hang], series: Series | None, wall_seconds: float
) -> list[Finding]:
    """Adds a hang that no step accounts for. One that has not come back is first, however little it has cost."""
    if not hung:
        return findings
    decisive = series is None or not hung[0].came_back
    finding = next((finding for finding in findings if finding.cause == Cause.HUNG.code), None)
    if finding is None and (decisive or early):
        worst = hung[0] if decisive else early[0]
        finding = Finding(
            cause=Cause.HUNG.code,
            lost_seconds=worst.seconds,
            lost_fraction=min(
                1.0, ratio(worst.seconds, series.seconds.sum() + worst.seconds if series else wall_seconds)
            ),
            ranks=[] if worst.rank is None else [worst.rank],
            hosts=[worst.host],
            mounts=[worst.mount],
            evidence=[hangs.describe(worst.operation, worst.path, worst.seconds, worst.came_back)],
            remedy=hangs.REMEDY,
        )
        findings = [finding, *(other for other in findings if series or worst.mount not in other.mounts)]
    return sorted(findings, key=lambda other: (not (decisive and other is finding), -other.lost_seconds))


def _steps(series: Series, ranks: list[RankSummary], survey: Survey) -> Steps:
    seconds = series.seconds[series.is_step]
    p50, p95 = np.quantile(seconds, [0.5, 0.95]).tolist() if len(seconds) else (None, None)
    slowest = max(ranks, key=lambda rank: ratio(rank.compute_seconds + rank.lost_seconds, rank.steps))
    return Steps(
        count=max(rank.steps for rank in ranks),
        counted_by=survey.counted_by,
        p50_seconds=p50,
        p95_seconds=p95,
        total_seconds=float(series.seconds.sum()),
        startup_seconds=survey.startup_seconds,
        collective_seconds=float(series.collective.sum()),
        handover_seconds=float(series.handover.sum()),
        slowest_rank=slowest.rank if len(ranks) > 1 else None,
    )


def _waits(series: Series) -> Waits | None:
    if not series.wait.any():
        return None
    p50, p95, p99 = np.quantile(series.wait, [0.5, 0.95, 0.99]).tolist()
    return Waits(p50, p95, p99, float(series.wait.max()), float(np.mean(series.wait > _STALL_SECONDS)))


def _concatenate(cohorts: list[Series]) -> Series | None:
    """Cohorts follow each other in time."""
    if len(cohorts) < 2:
        return next(iter(cohorts), None)
    accounts, before, total = [], 0, sum(len(series.seconds) for series in cohorts)
    for series in cohorts:
        padding = (before, total - before - len(series.seconds))
        accounts += [replace(account, seconds=np.pad(account.seconds, padding)) for account in series.accounts]
        before += len(series.seconds)
    names = ("seconds", "is_step", "wait", "items", "lost", "collective", "handover")
    columns = {name: np.concatenate([getattr(series, name) for series in cohorts]) for name in names}
    steps = Intervals(*np.hstack([(series.steps.start, series.steps.end) for series in cohorts]))
    return Series(steps, **columns, accounts=accounts)


def _merge_ranks(summaries: list[RankSummary]) -> list[RankSummary]:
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
            idle = [one.gpu_idle_seconds for one in (earlier, summary) if one.gpu_idle_seconds is not None]
            sums = {name: getattr(earlier, name) + getattr(summary, name) for name in names}
            summary = replace(summary, span_seconds=spans, gpu_idle_seconds=sum(idle) if idle else None, **sums)
        merged[summary.rank] = summary
    return [merged[rank] for rank in sorted(merged)]
