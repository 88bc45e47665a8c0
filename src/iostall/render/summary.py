"""A report on one screen: the verdict, the figures, then the evidence and the remedy."""

import math
import shlex

from rich.console import Console
from rich.text import Text

from iostall.diagnose.attempts import by_loss, describe_other_attempt
from iostall.diagnose.report import Finding, MountSummary, Report, Save
from iostall.render.account import describe_account, describe_interval
from iostall.render.quantiles import describe_quantiles
from iostall.render.serving import describe_latency, describe_tail
from iostall.render.terminal import Rows, labelled, show_rows, text
from iostall.units import figure, format_duration, format_ranges, format_share, format_size, plural

_SCREEN_LINES = 23  # of 24; one is left for whoever prints after this


def show_summary(console: Console, report: Report, *, everything: bool = False) -> None:
    """Unless ``everything`` is asked for, detail is dropped until the rest fits."""
    command = shlex.join(report.next_command or ())
    for detail in range(4 if everything else 3, -2 if report.next_run else -1, -1):
        rows = _rows(report, detail) if detail >= 0 else _fewest_rows(report)
        width = (console.width if console.is_terminal else 100) - max(len(label) for label, _ in rows) - 2
        if everything:
            break
        lines = sum(len(content.wrap(console, width, overflow="fold")) for _, content in rows)
        if lines + math.ceil(len(command) / width) <= _SCREEN_LINES:
            break
    show_rows(console, rows)
    for line in command.split("\n") if command else ():  # the text after `sh -c` may have several
        console.print(text((line, "bold")), soft_wrap=True)  # not wrapped, so that it can be pasted


def _rows(report: Report, detail: int) -> Rows:
    """Detail 4 is everything. 3 explains two findings, 2 only the first, and 1 and 0 cut the lists short."""
    rows = [("Verdict", _headline(report)), *_figures(report, detail)]
    limit = {4: None, 3: 3, 2: 3, 1: 2, 0: 1}[detail]
    explained = report.findings[: {4: None, 3: 2}.get(detail, 1)]
    for number, finding in enumerate(explained, 1):
        rows += [("", Text()), (f"Cause {number}", _finding(finding, report))]
        rows += labelled("Evidence", finding.evidence if limit is None else finding.evidence[: limit + 1])
        if finding.path and detail > 0:
            rows.append(("File", text(finding.path)))
        if finding.code and detail > 0:
            rows.append(("Line", text(f"{finding.code.path}:{finding.code.line}, in {finding.code.function}")))
        rows.append(("Remedy", text(finding.remedy)))
    notes: Rows = []
    if rest := report.findings[len(explained) :]:
        others = (f"{finding.cause} {format_share(finding.lost_fraction)}" for finding in rest)
        notes.append(("Also", text(", ".join(others))))
    if report.verdict.lost_fraction is None or not report.ranks or detail == 4:
        notes += [("Blocked", text(_mount(mount, report))) for mount in report.mounts[:limit]]
    if report.hung and (detail == 4 or all(finding.cause != "storage.hung" for finding in explained)):
        hangs = report.hung if limit is None else report.hung[:1]
        notes += [("Hung", text(f"{hang.path} on {hang.host} for {format_duration(hang.seconds)}")) for hang in hangs]
    if report.checkpoints and detail == 4:
        notes += labelled("Saves", [_save(save) for save in report.checkpoints.saves])
    notes += labelled("Earlier", _other_attempts(report, limit))
    notes += _counter_notes(report, detail, limit)
    notes += labelled("Not seen", report.missing[:limit])
    if rest or (limit and max(len(report.missing), len(report.notes), len(report.other_attempts)) > limit):
        notes.append(("", text(("`iostall report --all` shows the rest", "dim"))))
    if notes:
        rows += [("", Text()), *notes]
    if report.next_run:
        rows += [("", Text()), ("Next", text(report.next_run.summary))]
    return rows


def _fewest_rows(report: Report) -> Rows:
    """The next command takes the room of the figures that matter least."""
    return [row for row in _rows(report, 0) if row[0] not in ("Steps", "Steady", "Waits", "Job", "Not seen")]


def _save(save: Save) -> str:
    after = "" if save.durable_seconds is None else f" after {format_duration(save.durable_seconds)}"
    return f"{', '.join(save.paths)}: step {save.step}, {format_size(save.size_bytes)}, {save.outcome}{after}"


def _other_attempts(report: Report, limit: int | None) -> list[str]:
    return [describe_other_attempt(other) for other in sorted(report.other_attempts, key=by_loss)[:limit]]


def _counter_notes(report: Report, detail: int, limit: int | None) -> Rows:
    """Notes on the host's counters. Unless all is shown, their remedies appear only if there is no finding."""
    rows: Rows = []
    for note in report.notes[:limit]:
        rows.append(("Note", text((note.check, "bold"), f": {note.evidence}")))
        if detail == 4 or (detail == 3 and not report.findings):
            rows.append(("", text((note.remedy, "dim"))))
    return rows


def _headline(report: Report) -> Text:
    verdict = report.verdict
    if verdict.cause == "healthy":
        colour = "green"
    elif verdict.storage is None:
        colour = "yellow"
    else:
        colour = "red"
    where = f" on {verdict.mount}" if verdict.mount else ""
    blame = " (not storage)" if verdict.storage is False and verdict.cause != "healthy" else ""
    return text((verdict.cause, f"bold {colour}"), (where + blame, "bold"), f": {verdict.summary}")


def _figures(report: Report, detail: int) -> Rows:
    verdict = report.verdict
    steps = report.steps
    waits = report.waits
    run = report.run
    rows: Rows = []
    if steps.total_seconds and verdict.lost_seconds is not None and verdict.lost_fraction is not None:
        total = verdict.lost_seconds / verdict.lost_fraction if verdict.lost_fraction else steps.total_seconds
        lost = f": {format_duration(verdict.lost_seconds)} of {format_duration(total)}"
        lost += f", {figure(verdict.gpu_hours_lost or 0)} GPU-hours" + ("" if run.gpus else " at one GPU a rank")
        rows.append(("Lost", text((format_share(verdict.lost_fraction), "bold"), lost)))
    if report.account and (detail > 0 or report.account.restarts):
        goodput = (format_share(report.account.goodput_fraction), "bold")
        rows.append(("Goodput", text(goodput, f" {describe_account(report.account, run.attempts)}")))
        if interval := describe_interval(report.account):
            rows.append(("Interval", text(interval)))
    if report.serving:
        rows.append(("Requests", text(describe_latency(report.serving))))
        rows.append(("Slowest", text(describe_tail(report.serving))))
    if steps.total_seconds:
        line = f"{steps.count:,}"
        if steps.p50_seconds is not None and steps.p95_seconds is not None:
            line += f", p50 {format_duration(steps.p50_seconds)}, p95 {format_duration(steps.p95_seconds)}"
        if steps.startup_seconds is not None:
            line += f"; start-up {format_duration(steps.startup_seconds)}"
        rows.append(("Steps", text(line)))
        steady = {"in collectives": steps.collective_seconds, "receiving batches": steps.handover_seconds}
        shares = {what: seconds / steps.total_seconds for what, seconds in steady.items() if seconds}
        if shown := [f"{format_share(fraction)} {what}" for what, fraction in shares.items() if fraction >= 0.01]:
            rows.append(("Steady", text(", ".join(shown), (" (not counted as lost)", "dim"))))
    if waits:
        rows.append(("Waits", text(f"{describe_quantiles(waits)}; {format_share(waits.over_1s_fraction)} over 1 s")))
    if flushed := sum(rank.flush_bytes for rank in report.ranks):
        count, seconds = max((rank.flushes, rank.flush_seconds) for rank in report.ranks)
        line = f"{plural(count, 'checkpoint')} in the background: {format_size(flushed)} in {format_duration(seconds)}"
        rows.append(("Flushed", text(line)))
    if report.staging:
        rows.append(("Staged", text(report.staging.summary)))
    if report.checkpoints:
        rows.append(("Saved", text(report.checkpoints.summary)))
        if report.checkpoints.direct_summary:
            rows.append(("Direct", text(report.checkpoints.direct_summary)))
    return [*rows, ("Job", text(_describe_job(report)))]


def _describe_job(report: Report) -> str:
    run = report.run
    facts = [_extent(report)]
    if report.steps.slowest_rank is not None:
        facts.append(f"rank {report.steps.slowest_rank} slowest")
    if run.clock_skew_seconds is not None:
        facts.append(f"clock skew {format_duration(run.clock_skew_seconds)}")
    if run.slurm_job_id:
        facts.append(f"Slurm job {run.slurm_job_id}")
    if run.attempts > 1:
        facts.append(f"attempt {run.attempt} of {run.attempts}")
    if run.exit_code:
        facts.append(f"exit code {run.exit_code}" if run.exit_code > 0 else f"ended by signal {-run.exit_code}")
    return ", ".join(facts)


def _extent(report: Report) -> str:
    duration = format_duration(report.run.wall_seconds)
    if report.ranks:
        return f"{plural(len(report.ranks), 'rank')} on {plural(len(report.hosts), 'host')}"
    if report.run.command[:2] == ["iostall", "watch"]:
        where = report.hosts[0].host if len(report.hosts) == 1 else plural(len(report.hosts), "host")
        return f"watched for {duration} on {where}"
    return f"ran for {duration}" if report.hosts else f"not recorded; the imported files span {duration}"


def _finding(finding: Finding, report: Report) -> Text:
    where = [f"{format_duration(finding.lost_seconds)} ({format_share(finding.lost_fraction)})"]
    if len(report.ranks) > 1 and finding.ranks:
        if len(finding.ranks) == len(report.ranks):
            where.append(f"all ranks, worst rank {finding.ranks[0]}")
        else:
            names = format_ranges(finding.ranks)
            where.append(
                f"rank {names}" if len(names) < 30 else f"{len(finding.ranks)} ranks, worst rank {finding.ranks[0]}"
            )
    if (len(report.hosts) > 1 or not report.ranks) and finding.hosts:
        shown = 1 if report.ranks else 3
        more = len(finding.hosts) - shown
        hosts = ", ".join(finding.hosts[:shown])
        where.append(f"on {hosts} and {more} more" if more > 0 else f"on {hosts}")
    if finding.period:
        where.append(f"every {format_duration(finding.period.seconds)} ({plural(finding.period.steps, 'step')})")
    return text((finding.cause, "bold"), ": " + ", ".join(where))


def _mount(mount: MountSummary, report: Report) -> str:
    host = f" of {mount.host}" if len(report.hosts) > 1 else ""
    line = f"{format_duration(mount.blocked_seconds)} on {mount.mount}{host} ({mount.fstype})"
    tail = {
        "mean": mount.read_mean_seconds,
        "p95": mount.read_p95_seconds,
        "p99": mount.read_p99_seconds,
        "longest": mount.read_max_seconds,
    }
    if mount.reads > 1:
        known = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in tail.items() if seconds is not None)
        line += f"; {plural(mount.reads, 'read')}, {known}"
        if not mount.read_p99_seconds:
            line += ", p99 under about 20 ms"
    return line
