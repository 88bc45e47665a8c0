"""`report --json` on a benchmark: the usual keys and its own result. A matrix's verdict stands in for a job's."""

from dataclasses import dataclass

from iostall.bench.matrix.result import PASS, Constraint, Matrix
from iostall.bench.probe.result import Probe
from iostall.diagnose.causes import Cause
from iostall.diagnose.report import Finding, Report, Verdict

_CAUSES = {"host.cpu": Cause.CPU_STARVED, "path.loss": Cause.FABRIC_CONGESTION, "training.itself": Cause.UNKNOWN}


@dataclass(frozen=True)
class MatrixReport(Report):
    matrix: Matrix


@dataclass(frozen=True)
class ProbeReport(Report):
    probe: Probe


def probe_as_report(report: Report, probe: Probe) -> ProbeReport:
    return ProbeReport(**vars(report), probe=probe)


def matrix_as_report(report: Report, matrix: Matrix) -> MatrixReport:
    pairs = sorted(
        (_finding(constraint, matrix) for constraint in matrix.constraints), key=lambda pair: -pair[1].lost_fraction
    )
    findings = [finding for _, finding in pairs]
    if pairs:
        cause = pairs[0][0]
    elif matrix.verdict == PASS:
        cause = Cause.HEALTHY
    else:
        cause = Cause.UNKNOWN
    lost = max(((phase.training_degradation or 0) for phase in matrix.phases.values()), default=0)
    verdict = Verdict(
        cause.code, cause.storage, matrix.summary, matrix.storage.mount if cause.storage else None, None, max(0.0, lost)
    )
    return MatrixReport(
        **{**vars(report), "verdict": verdict, "findings": findings, "missing": matrix.caveats}, matrix=matrix
    )


def _finding(constraint: Constraint, matrix: Matrix) -> tuple[Cause, Finding]:
    """The time lost is that of the worst phase."""
    phases = [matrix.phases[name] for name in constraint.phases if name in matrix.phases]
    losses = []
    for phase in phases:
        phase_seconds = sum(end - start for start, end in phase.periods_unix_seconds)
        losses.append((max(0.0, phase.training_degradation or 0), phase_seconds))
    fraction, seconds = max(losses, default=(0.0, 0.0))
    cause = _CAUSES.get(constraint.code, Cause.FABRIC_CONTENTION if fraction else Cause.BANDWIDTH)
    hosts = list(dict.fromkeys(link.rpartition(":")[0] for link in constraint.links))
    mounts = [matrix.storage.mount] if cause.storage else []
    return cause, Finding(
        cause.code, fraction * seconds, fraction, [], hosts, mounts, constraint.evidence, constraint.remedy
    )
