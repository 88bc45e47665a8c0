"""A plan in the terminal: the verdict, its arithmetic, and what to do."""

from rich.console import Console

from iostall.plan.findings import Finding
from iostall.plan.options import Option
from iostall.plan.quantities import rate, span
from iostall.plan.result import JobSummary, Plan
from iostall.plan.risks import Failure, Hashing
from iostall.plan.schedule import Schedule
from iostall.plan.tiers import TITLES
from iostall.render.terminal import labelled, plain_table, show_rows, text
from iostall.units import figure, format_share, format_size, plural

_MOST_JOBS = 6
_MOST_WAVES = 4
_MOST_OFFSETS = 12
_LOST = {"uplink": "a storage uplink", "leaf_uplink": "a leaf's uplink", "leaf": "a leaf"}


def show_plan(console: Console, plan: Plan) -> None:
    verdict, *findings = plan.findings
    console.print(text((verdict.evidence, "bold green" if plan.feasible else "bold red")))
    if verdict.remedy:
        console.print(text(verdict.remedy))
    for finding in findings:
        show_rows(console, [("-", text(_sentences(finding)))])
    console.print()
    show_rows(console, [(step.name, text(step.working)) for step in plan.arithmetic])
    if len(plan.jobs) > 1:
        _show_jobs(console, plan.jobs)
    console.print()
    _show_options(console, plan.options)
    console.print()
    is_staggered = any(option.code == "stagger" for option in plan.options)
    show_rows(
        console,
        labelled("Schedule", _schedule(plan.schedule, len(plan.jobs) > 1) if plan.schedule and is_staggered else [])
        + labelled("Without", [_failure(failure) for failure in plan.failures])
        + labelled("Hashing", _hashing(plan.hashing))
        + labelled("Assumed", plan.assumptions),
    )


def _sentences(finding: Finding) -> str:
    return " ".join(filter(None, (finding.evidence, finding.remedy)))


def _show_jobs(console: Console, jobs: list[JobSummary]) -> None:
    table = plain_table("Job", "Nodes", "Checkpoint", "Interval", "Mean pause", "Longest", "GPU-hours lost")
    for job in sorted(jobs, key=lambda job: -job.lost_gpu_hours_per_day)[:_MOST_JOBS]:
        times = map(span, (job.interval_seconds, job.mean_pause_seconds, job.longest_pause_seconds))
        size = format_size(job.checkpoint_bytes)
        lost = figure(job.lost_gpu_hours_per_day)
        table.add_row(text(job.name), f"{job.nodes:,}", size, *times, lost)
    console.print()
    console.print(table)
    if len(jobs) > _MOST_JOBS:
        console.print(text((f"and {len(jobs) - _MOST_JOBS} more, which --json lists", "dim")))


def _show_options(console: Console, options: list[Option]) -> None:
    rows = [(f"{'Saves':>9}  {'Pause':>8}", text(("Options, each taken alone, by GPU-hours saved a day", "bold")))]
    for option in options:
        saved = figure(option.saved_gpu_hours_per_day)
        pause = span(option.pause_seconds)
        warning = "" if option.keeps_up else " Not enough alone."
        rows += [
            (f"{saved:>9}  {pause:>8}", text(option.action, (warning, "red"))),
            ("", text("  ", (option.assumption, "dim"))),
        ]
    show_rows(console, rows)


def _schedule(schedule: Schedule, has_several_jobs: bool) -> list[str]:
    turns = [f"{turn.who} at {span(turn.start_seconds)}" for turn in schedule.turns]
    if has_several_jobs and len(turns) > _MOST_OFFSETS + 1:  # unlike waves, jobs' offsets follow no pattern
        turns = [*turns[:_MOST_OFFSETS], f"and {len(turns) - _MOST_OFFSETS} more, which --json lists"]
    elif not has_several_jobs and len(turns) > _MOST_WAVES:
        turns = [*turns[:2], "...", turns[-1]]
    target = schedule.target_bytes_per_second
    node = schedule.node_bytes_per_second
    writers = f"{plural(schedule.max_writers, 'writer')} at {rate(schedule.bytes_per_second)} together"
    if has_several_jobs:
        return [", ".join(turns), f"For a policy: {writers}, with a target of {rate(target)}"]
    limit = f"{rate(target)} (the path, less reads and headroom) / {rate(node)} per node = {figure(target / node)}"
    waves = f"{plural(len(schedule.turns), 'wave')} of {writers} take {span(schedule.drain_seconds)}"
    return [f"{limit} writers", f"{waves}: nodes {', '.join(turns)}"]


def _failure(failure: Failure) -> str:
    if failure.drain_seconds is None:
        return f"{_LOST[failure.lost]}: {plural(failure.cut_off_nodes, 'node')} cut off"
    verdict = "keeps up" if failure.feasible else "does not keep up"
    return f"{_LOST[failure.lost]}: the best drain is {span(failure.drain_seconds)}, which {verdict}"


def _hashing(hashing: list[Hashing]) -> list[str]:
    lines = []
    for link in dict.fromkeys(case.link for case in hashing):
        cases = [case for case in hashing if case.link == link]
        if any(case.slower_probability for case in cases):
            each = [
                f"{case.flows} flows {_chance(case.all_on_one_probability)} ({span(case.mean_drain_seconds)})"
                for case in cases[:3]
            ]
            lines.append(f"The chance that all flows take one of {TITLES[link]}, and the mean drain: {', '.join(each)}")
    return lines


def _chance(probability: float) -> str:
    return format_share(probability) if probability >= 0.001 else "under 0.1%"
