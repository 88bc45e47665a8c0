"""Diagnoses a recording, and reduces it to its digest."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from iostall.analysis.arrays import Curve, Intervals, ratio
from iostall.analysis.samples import WRITING, Samples
from iostall.diagnose.account.settling import group_jobs, settle_account
from iostall.diagnose.causes import CAUSES_BY_CODE, Cause
from iostall.diagnose.diagnosis import Diagnosis, diagnose_attempt
from iostall.diagnose.report import Account
from iostall.errors import RecordingError
from iostall.fleet.digest import Digest, JobDigest, Loss, Stalls, Storage
from iostall.fleet.result import Job
from iostall.formats.file_kinds import FileKind
from iostall.recording.attempts import Attempt, group_attempts
from iostall.recording.reader import Part, open_parts
from iostall.recording.schema import Kind

_MOST_POINTS = 2048  # of a curve
_SAVING_FRACTION = 0.2  # of a window, summed over threads
_PAUSE_IN_SAVE_SECONDS = 1.0
_OWN_WRITES = (Cause.CHECKPOINT_WRITE, Cause.FABRIC_CONTENTION)


def digest_recording(recording: Path) -> Digest:
    """Never raises for what a recording holds. Benchmarks and imported files are no jobs."""
    try:
        return _digest(recording)
    except RecordingError as error:
        return Digest([], [str(error)])
    except Exception as error:  # damage that the reader's checks let through
        return Digest([], [f"it could not be diagnosed: {error!r}"])


@dataclass
class _AttemptDigest:
    cause: str
    mount: str | None
    ranks: int
    lost_seconds: float
    measured_seconds: float
    losses: list[Loss] = field(default_factory=list)
    stalls: list[Stalls] = field(default_factory=list)
    saving: dict[str, Curve] = field(default_factory=dict)


def _digest(recording: Path) -> Digest:
    parts, problems = open_parts([recording])
    attempts = group_attempts(parts)
    imported = [part for part in parts if part.imported]
    digests = {}
    launches = {}
    for number, attempt in enumerate(attempts, 1):
        if "bench" in attempt.parts[0].manifest:
            continue
        try:
            diagnosis = diagnose_attempt(attempts, number, [], imported=imported)
        except RecordingError as error:
            problems.append(str(error))
            continue
        digests[number] = _digest_attempt(diagnosis, attempt)
        launches[number] = diagnosis.launches
    problems += sorted(
        f"{part.path.name}: {damage}" for part in parts for damage in part.damage if "torn" not in damage
    )
    accounts = {
        tuple(sorted({launch.attempt for launch in job})): settle_account(job) for job in group_jobs(attempts, launches)
    }
    accounts |= {(number,): None for number in digests if not launches[number]}  # a watch
    jobs = []
    for numbers, account in sorted(accounts.items()):
        name = str(recording) if len(accounts) == 1 else f"{recording}@{numbers[-1]}"
        own = [(number, attempts[number - 1], digests[number]) for number in numbers]
        jobs.append(_digest_job(name, recording, own, account))
    return Digest(jobs, problems)


def _digest_job(
    name: str, recording: Path, attempts: list[tuple[int, Attempt, _AttemptDigest]], account: Account | None
) -> JobDigest:
    digests = [digest for _, _, digest in attempts]
    first = attempts[0][1].parts[0]
    last = attempts[-1][1]
    worst = max(digests, key=lambda digest: digest.lost_seconds)
    ranks = max(digest.ranks for digest in digests)
    measured = sum(digest.measured_seconds for digest in digests)
    losses = [loss for digest in digests for loss in digest.losses]
    gpu_seconds = 0.0
    for _, attempt, digest in attempts:
        start, end = attempt.extent
        gpu_seconds += (end - start) * (digest.ranks or ranks)  # one that took no steps held the job's GPUs too
    job = Job(
        name=name,
        recording=str(recording),
        attempts=[number for number, _, _ in attempts],
        program=", ".join(sorted(last.programs)),
        slurm_job_id=last.parts[0].manifest["job"].get("slurm_job_id"),
        started_unix_seconds=first.extent[0],
        ended_unix_seconds=last.extent[1],
        ranks=ranks,
        gpu_hours=gpu_seconds / 3600,
        gpu_hours_lost=sum((loss.gpu_hours for loss in losses), 0.0),
        gpu_hours_redone=account.seconds.redone * ranks / 3600 if account else 0.0,
        lost_fraction=sum(digest.lost_seconds for digest in digests) / measured if measured else None,
        goodput_fraction=account.goodput_fraction if account else None,
        cause=worst.cause,
        mount=worst.mount,
    )
    servers = {server for digest in digests for server in digest.saving}
    saves = {
        server: _periods(Curve.sum_of(digest.saving[server] for digest in digests if server in digest.saving))
        for server in servers
    }
    identity = f"{first.manifest['node']}/{first.manifest['monotonic_ns']}/{first.manifest['wall_ns']}"
    return JobDigest(job, identity, losses, [stalls for digest in digests for stalls in digest.stalls], saves)


def _digest_attempt(diagnosis: Diagnosis, attempt: Attempt) -> _AttemptDigest:
    report = diagnosis.report
    verdict = report.verdict
    lost_seconds = verdict.lost_seconds or 0.0
    measured = ratio(lost_seconds, verdict.lost_fraction or 0) or report.steps.total_seconds or 0.0
    # The other ranks of a job may be in another recording. A job without steps has no known number of GPUs.
    digest = _AttemptDigest(verdict.cause, verdict.mount, len(report.ranks), lost_seconds, measured)
    mounts = _Mounts(attempt.parts)
    lost_on: dict[tuple[str, str], list[Curve]] = defaultdict(list)
    for cause, point, hosts, curve in _losses(diagnosis):
        storage = mounts.find(point, max(hosts, key=hosts.__getitem__, default="")) if point else None
        if digest.ranks:
            digest.losses.append(Loss(cause.code, float(curve.totals[-1]) * digest.ranks / 3600, point, storage, hosts))
        if point and storage and cause.storage and cause not in _OWN_WRITES:
            lost_on[storage.server, point].append(curve)
    start = diagnosis.origin
    end = start + report.run.wall_seconds
    if diagnosis.series:  # another job's saves cannot be compared with a start-up, which happens once
        end = start + float(diagnosis.series.steps.end[-1])
        start += float(diagnosis.series.steps.start[0])
    for (server, point), curves in lost_on.items():
        points = _thinned(Curve.sum_of(curves), diagnosis.origin)
        digest.stalls.append(Stalls(server, point, digest.ranks, start, end, points))
    digest.saving = _saving(attempt.parts, mounts)
    return digest


def _losses(diagnosis: Diagnosis) -> Iterator[tuple[Cause, str | None, dict[str, float], Curve]]:
    """Each loss with its mount, its hosts' shares, and its times. The report lists only the larger ones."""
    report = diagnosis.report
    host_of = {rank.rank: rank.host for rank in report.ranks}
    found = []
    if series := diagnosis.series:
        for job_loss in series.job_losses:
            blame: dict[str, float] = defaultdict(float, {} if job_loss.by_rank else dict.fromkeys(job_loss.hosts, 1.0))
            for rank, seconds in job_loss.by_rank.items():
                blame[host_of[rank]] += seconds
            found.append((job_loss.cause, job_loss.mount, blame, Curve.spread(series.steps, job_loss.seconds)))
    hosts_of = {finding.cause: dict.fromkeys(finding.hosts, 1.0) for finding in report.findings}
    for loss in diagnosis.startup.losses:
        found.append((loss.cause, loss.mount, hosts_of.get(loss.cause.code, {}), loss.lost))
    codes = {cause.code for cause, *_ in found}
    for finding in (finding for finding in report.findings if finding.cause not in codes):
        curve = diagnosis.lost[finding.cause]
        if finding.cause == Cause.HUNG.code:
            start = np.array([report.hung[0].start_seconds])
            curve = Curve.covering(start, start + finding.lost_seconds)
        found.append((CAUSES_BY_CODE[finding.cause], next(iter(finding.mounts), None), hosts_of[finding.cause], curve))
    for cause, point, blame, curve in found:
        if len(curve.totals) and curve.totals[-1] > 0:
            yield cause, point, {host: ratio(amount, sum(blame.values())) for host, amount in blame.items()}, curve


class _Mounts:
    def __init__(self, parts: list[Part]) -> None:
        self._records = {(mount["point"], part.host): mount for part in parts for mount in part.records("mount")}
        self._some_host = dict(self._records.keys())

    def find(self, point: str, host: str) -> Storage | None:
        if (point, host) not in self._records:
            host = self._some_host.get(point, "")
        mount = self._records.get((point, host))
        if mount is None:
            return None
        source = mount["source"]
        if not {":", "/"} & set(source):  # such as s3fs or tmpfs, which names the program and not the storage
            source = f"{source} at {point}"
        return Storage(mount["fstype"], source, "" if mount["remote"] else host)


def _saving(parts: list[Part], mounts: _Mounts) -> dict[str, Curve]:
    """By server, the thread-seconds in which the job waited for its checkpoints to be written, on Unix time."""
    curves = defaultdict(list)
    for part in parts:
        for owner in (*part.by_id("process"), 0):
            samples = Samples(part, owner, 0.0)
            files = samples.files
            is_other_output = files.of_kind(FileKind.LOG) | files.of_kind(FileKind.CACHE)
            saving = (samples.activity == Kind.CHECKPOINT) | files.of_kind(FileKind.CHECKPOINT)
            saving = samples.on_storage & (saving | (samples.in_state(*WRITING) & ~is_other_output))
            for point in samples.mounts() if saving.any() else ():
                if storage := mounts.find(point, part.host):
                    curves[storage.server].append(samples.curve(saving & samples.on_mount(point)))
    return {server: Curve.sum_of(own) for server, own in curves.items()}


def _periods(busy: Curve) -> bytes:
    """The stretches in which some thread was busy. The files of one checkpoint make one."""
    pieces = Intervals(busy.times[:-1], busy.times[1:])
    pieces = pieces.where(np.diff(busy.totals) > _SAVING_FRACTION * pieces.seconds)
    if not len(pieces):
        return b""
    breaks = pieces.start[1:] - pieces.end[:-1] > _PAUSE_IN_SAVE_SECONDS
    return np.column_stack([pieces.start[np.append(True, breaks)], pieces.end[np.append(breaks, True)]]).tobytes()


def _thinned(curve: Curve, origin: float) -> bytes:
    """Keeps the points around equal steps of the total, so that a short stall in a long job keeps its place."""
    kept = np.arange(len(curve.times))
    if len(kept) > _MOST_POINTS:
        after = np.searchsorted(curve.totals, np.linspace(0, curve.totals[-1], _MOST_POINTS // 2)[1:])
        kept = np.unique(np.clip(np.concatenate([[0], after - 1, after]), 0, len(kept) - 1))
    return np.column_stack([origin + curve.times[kept], curve.totals[kept]]).tobytes()
