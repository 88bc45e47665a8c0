"""Ranks the causes and gives the verdict."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from iostall.analysis.arrays import Floats, ratio
from iostall.analysis.period import find_period
from iostall.diagnose import gaps
from iostall.diagnose.causes import CAUSES_BY_CODE, HEALTHY_FRACTION, Cause
from iostall.diagnose.cohort import JobLoss, Series
from iostall.diagnose.report import Finding, Hang, RankSummary, Verdict
from iostall.diagnose.rules import hangs
from iostall.diagnose.startup import Startup
from iostall.diagnose.stepless import SteplessLoss
from iostall.units import figure

STALL_SECONDS = 1.0
_WORTH_LISTING = 0.03
_STALL_TAIL = 0.01  # of the steps, and at least two
_BUSY_CORES = 0.5


def give_verdict(
    series: Series | None,
    findings: list[Finding],
    hung: list[Hang],
    startup: Startup,
    early_hang_seconds: float,
    ranks: int,
    missing: list[str],
) -> tuple[Verdict, list[Finding]]:
    if series:
        lost_seconds = float(series.lost.sum()) + startup.lost_seconds + early_hang_seconds
        fraction = min(1.0, ratio(lost_seconds, series.seconds.sum() + startup.seconds + early_hang_seconds))
        gpu_hours = lost_seconds * ranks / 3600
    else:
        lost_seconds = findings[0].lost_seconds
        fraction = findings[0].lost_fraction
        gpu_hours = None
    hanging = bool(hung) and not hung[0].came_back
    if series and fraction < HEALTHY_FRACTION and not hanging:
        stalls = series.wait > STALL_SECONDS
        if stalls.sum() < max(2, _STALL_TAIL * len(stalls)):
            if gaps.HIDDEN_LOADER in missing:
                return Verdict(Cause.UNKNOWN.code, None, "the loop waits, but not for a loader that was seen"), []
            cause = Cause.HEALTHY
            return Verdict(cause.code, cause.storage, cause.meaning, None, None, fraction, lost_seconds, gpu_hours), []
    top = findings[0]
    cause = CAUSES_BY_CODE[findings[0].cause]
    mount = next(iter(top.mounts), None)
    rank = next(iter(top.ranks), None)
    verdict = Verdict(cause.code, cause.storage, cause.meaning, mount, rank, fraction, lost_seconds, gpu_hours)
    if series is None and cause is Cause.LOADER_CPU:  # nothing shows how long the loop waited for busy workers
        verdict = replace(verdict, lost_fraction=None, lost_seconds=None)
    return verdict, [top, *(finding for finding in findings[1:] if finding.lost_fraction >= _WORTH_LISTING)]


def step_findings(series: Series, ranks: list[RankSummary]) -> list[Finding]:
    host_of = {rank.rank: rank.host for rank in ranks}
    by_cause: dict[Cause, list[JobLoss]] = defaultdict(list)
    for job_loss in sorted(series.job_losses, key=lambda job_loss: -job_loss.seconds.sum()):
        by_cause[job_loss.cause].append(job_loss)
    findings = []
    for cause, job_losses in by_cause.items():
        seconds: Floats = np.sum([job_loss.seconds for job_loss in job_losses], axis=0)
        largest, *others = job_losses  # rounding can leave even the largest just below zero
        job_losses = [largest, *(other for other in others if other.seconds.sum() >= largest.seconds.sum() / 10)]
        by_rank: dict[int, float] = defaultdict(float)
        for job_loss in job_losses:
            for rank, lost in job_loss.by_rank.items():
                by_rank[rank] += lost
        threshold = max(by_rank.values(), default=0) / 3
        blamed = sorted((rank for rank in by_rank if by_rank[rank] >= threshold), key=lambda rank: -by_rank[rank])
        findings.append(
            Finding(
                cause=cause.code,
                lost_seconds=float(seconds.sum()),
                lost_fraction=ratio(seconds.sum(), series.seconds.sum()),
                ranks=blamed,
                hosts=list(dict.fromkeys([*(host_of[rank] for rank in blamed), *largest.hosts])),
                mounts=list(dict.fromkeys(job_loss.mount for job_loss in job_losses if job_loss.mount)),
                evidence=largest.evidence,
                remedy=largest.remedy,
                period=find_period(seconds, series.seconds),
                path=largest.place.path,
                code=largest.place.code,
            )
        )
    return sorted(findings, key=lambda finding: -finding.lost_seconds)


def with_startup(
    findings: list[Finding], startup: Startup, series: Series | None, early_hang_seconds: float
) -> list[Finding]:
    """Adds start-up's findings. All shares are then of the steps and start-up together."""
    if series is None or not startup.losses:
        return findings
    total = float(series.seconds.sum()) + startup.seconds + early_hang_seconds
    findings = [replace(finding, lost_fraction=finding.lost_seconds / total) for finding in findings]
    return sorted([*findings, *startup.findings(total)], key=lambda finding: -finding.lost_seconds)


def with_hang(
    findings: list[Finding],
    hung: list[Hang],
    early: list[Hang],
    series: Series | None,
    startup: Startup,
    wall_seconds: float,
) -> list[Finding]:
    """Adds a hang that no step accounts for. A hang that has not ended is listed first, however little it has cost."""
    if not hung:
        return findings
    decisive = series is None or not hung[0].came_back
    finding = next((finding for finding in findings if finding.cause == Cause.HUNG.code), None)
    if finding is None and (decisive or early):
        worst = hung[0] if decisive else early[0]
        total = series.seconds.sum() + startup.seconds + worst.seconds if series else wall_seconds
        finding = Finding(
            cause=Cause.HUNG.code,
            lost_seconds=worst.seconds,
            lost_fraction=min(1.0, ratio(worst.seconds, total)),
            ranks=[] if worst.rank is None else [worst.rank],
            hosts=[worst.host],
            mounts=[worst.mount],
            evidence=[hangs.describe(worst.operation, worst.path, worst.seconds, worst.came_back)],
            remedy=hangs.REMEDY,
            path=worst.path,
        )
        findings = [finding, *(other for other in findings if series or worst.mount not in other.mounts)]
    return sorted(findings, key=lambda other: (not (decisive and other is finding), -other.lost_seconds))


def stepless_findings(losses: list[SteplessLoss]) -> list[Finding]:
    """The worst host stands for the job. Storage comes first, since a host that waits for it holds up the others."""
    findings: dict[Cause, Finding] = {}
    for stepless in sorted(losses, key=lambda stepless: (not stepless.job_loss.cause.storage, -stepless.fraction)):
        job_loss = stepless.job_loss
        seconds = float(job_loss.seconds.sum())
        first = Finding(job_loss.cause.code, seconds, stepless.fraction, [], [], [], job_loss.evidence, job_loss.remedy)
        finding = findings.get(job_loss.cause, replace(first, path=job_loss.place.path, code=job_loss.place.code))
        hosts = [*finding.hosts, *job_loss.hosts]
        mounts = filter(None, [*finding.mounts, job_loss.mount])
        findings[job_loss.cause] = replace(
            finding, hosts=list(dict.fromkeys(hosts)), mounts=list(dict.fromkeys(mounts))
        )
    return list(findings.values())


def without_findings(*, sampled: bool, busy_cores: float) -> Verdict:
    """What can be said where there are no steps, and nothing held a thread for long."""
    if not sampled:
        summary = "counters alone do not show whether a job waited"
    elif busy_cores >= _BUSY_CORES:
        summary = (
            f"no mount held the job for long, and it kept {figure(busy_cores)} CPUs busy; without steps, lost time "
            "cannot be measured"
        )
    else:
        summary = "no mount held a thread for long; without enough steps, lost time cannot be measured"
    return Verdict(Cause.UNKNOWN.code, None, summary)
