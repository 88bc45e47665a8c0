"""What a report says about the attempts that it is not about, so that their losses are not overlooked."""

from collections.abc import Sequence
from dataclasses import replace

from iostall.diagnose.causes import Cause
from iostall.diagnose.report import OtherAttempt, Report, Verdict
from iostall.recording.jobs import OTHER_JOB, RERUN, RESTART
from iostall.units import format_share

_RELATIONS = {RESTART: "the same Slurm job", RERUN: "a separate run", OTHER_JOB: "a different job"}


def with_other_attempts(report: Report, others: Sequence[OtherAttempt]) -> Report:
    return replace(report, verdict=qualified(report.verdict, others), other_attempts=list(others))


def qualified(verdict: Verdict, others: Sequence[OtherAttempt]) -> Verdict:
    """Make a verdict without a loss mention the worst attempt that had one, but none of its hosts or paths."""
    troubled = [other for other in others if _has_loss(other.verdict)]
    if _has_loss(verdict) or not troubled:
        return verdict
    worst = min(troubled, key=by_loss)
    summary = "this attempt is not held up" if verdict.cause == Cause.HEALTHY.code else verdict.summary
    return replace(verdict, summary=f"{summary}, but attempt {worst.attempt} {_outcome(worst.verdict)}")


def by_loss(other: OtherAttempt) -> tuple[bool, float]:
    """A key that sorts the worst first."""
    return not _has_loss(other.verdict), -(other.verdict.lost_fraction or 0)


def describe_other_attempt(other: OtherAttempt) -> str:
    what = f"{other.program}, {_RELATIONS[other.relation]}"
    return f"attempt {other.attempt} ({what}) {_outcome(other.verdict)}: `{other.report_command}`"


def _outcome(verdict: Verdict) -> str:
    if not _has_loss(verdict):
        return f"is {verdict.cause}"
    if verdict.lost_fraction is None:
        return f"was held up by {verdict.cause}"
    return f"lost {format_share(verdict.lost_fraction)} to {verdict.cause}"


def _has_loss(verdict: Verdict) -> bool:
    if verdict.cause == Cause.UNKNOWN.code:
        return bool(verdict.lost_fraction)
    return verdict.cause != Cause.HEALTHY.code
