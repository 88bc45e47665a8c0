"""A matrix run in the terminal: the verdict, the phases, then each breach with its cause and remedy."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from iostall.bench.matrix.dry_run import DryRun
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, PASS, Matrix, Phase
from iostall.render.checks import checks_with, congestion, describe_check, describe_cluster, describe_storage
from iostall.render.terminal import Rows, labelled, maybe, plain_table, show_rows, text
from iostall.units import figure, format_duration, format_rate, format_share, format_size, plural

_COLOURS = {PASS: "green", FAIL: "red", INCONCLUSIVE: "yellow"}
_LOADS = ("reads", "updates", "writes", "metadata")


def show_matrix(console: Console, matrix: Matrix, *, everything: bool = False) -> None:
    phases = {name: phase for name, phase in matrix.phases.items() if phase.periods_unix_seconds}
    rows = [("Verdict", verdict_text(matrix.verdict) + text(f": {matrix.summary}"))]
    if matrix.stopped:
        rows.append(("Stopped", text(matrix.stopped)))
    if tuning := matrix.tuning:
        rows.append(("Policy", text((tuning.summary, "bold green" if tuning.confirmed else "bold red"))))
        if tuning.confirmed:
            unpaced = ", ".join(f"{name} {verdict}" for name, verdict in tuning.unpaced.items() if name in "EF")
            rows.append(("", text(f"the phases below ran under it; in one round without it: {unpaced}")))
    rows += [("Cluster", text(describe_cluster(matrix))), ("Storage", text(describe_storage(matrix)))]
    show_rows(console, rows)
    tables = [_ramp(matrix), _phases(phases)]
    if everything:
        tables += [_search(matrix), _training(phases), _collectives(phases), _storage(phases), _hosts(phases)]
    for table in tables:
        if table.rows:
            console.print()
            console.print(table)
    if notes := _explanations(matrix):
        console.print()
        show_rows(console, notes)


def show_rehearsal(console: Console, plan: DryRun) -> None:
    free = "its free space is unknown" if plan.free_bytes is None else f"{format_size(plan.free_bytes)} free"
    space = [f"{format_size(plan.needed_bytes)} for the sizes that are set"] if plan.needed_bytes else []
    space += [f"a {name} sized on the spot, at most a tenth of the free space" for name in plan.sized_on_the_spot]
    settings = []
    for name, table in plan.config.items():
        values = ", ".join(f"{key} {_setting(value)}" for key, value in table.items())
        settings.append(f"{name}: {values}")
    show_rows(
        console,
        [
            ("Dry run", text(("nothing was written, and no load was started", "bold"))),
            ("Storage", text(f"{plan.path} ({plan.fstype}), {free}")),
            ("Cluster", text(f"{plural(plan.ranks, 'rank')} on {plural(plan.nodes, 'node')}")),
            *labelled("Phases", [f"{name} {traffic}" for name, traffic in plan.phases.items()]),
            *labelled("Space", space),
            ("Time", text(f"about {format_duration(plan.least_seconds)}, and more for slow checkpoints or noise")),
            *labelled("Settings", settings),
        ],
    )


def verdict_text(verdict: str) -> Text:
    return text((verdict, f"bold {_COLOURS[verdict]}"))


def _setting(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}:{weight:g}" for key, weight in value.items())
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _phases(phases: dict[str, Phase]) -> Table:
    table = plain_table("", "verdict", "steps/s", "slower", "p95 up", "reads", "writes", "saved in")
    for name, phase in phases.items():
        reads = format_rate(phase.reads.bytes_per_second) if phase.reads else ""
        table.add_row(
            f"{name} {phase.traffic.replace(' + ', '+').replace('collectives+', '+')}",
            verdict_text(phase.verdict),
            figure(phase.training.steps_per_second) if phase.training else "",
            maybe(phase.training_degradation, format_share, ""),
            maybe(phase.step_p95_increase, format_share, ""),
            f"{figure(phase.metadata.iops)} op/s" if phase.metadata else reads,
            format_rate(phase.writes.bytes_per_second) if phase.writes else "",
            format_duration(phase.checkpoint.p50_seconds) if phase.checkpoint else "",
        )
    return table


def _ramp(matrix: Matrix) -> Table:
    table = plain_table("ramp", "verdict", "in all", "slowest node", "saved in", *congestion([]))
    for group in matrix.ramp:
        table.add_row(
            plural(group.nodes, "node"),
            verdict_text(group.verdict),
            format_rate(group.bytes_per_second),
            format_rate(min(group.node_bytes_per_second.values(), default=0)),
            format_duration(group.checkpoint_seconds),
            *congestion(group.hosts).values(),
        )
    return table


def _search(matrix: Matrix) -> Table:
    table = plain_table("tried", "rate", "slower", "p95 up", "")
    for attempt in matrix.tuning.attempts if matrix.tuning else []:
        table.add_row(
            plural(attempt.writers, "writer"),
            maybe(attempt.bytes_per_second, format_rate),
            maybe(attempt.training_degradation, format_share),
            maybe(attempt.step_p95_increase, format_share),
            "accepted" if attempt.accepted else "refused",
        )
    return table


def _training(phases: dict[str, Phase]) -> Table:
    table = plain_table("training", "steps", "p50", "p95", "samples/s", "tokens/s", "waiting", "slowest rank")
    for name, phase in phases.items():
        if training := phase.training:
            table.add_row(
                name,
                figure(training.steps),
                format_duration(training.step_p50_seconds),
                format_duration(training.step_p95_seconds),
                maybe(training.samples_per_second, figure),
                maybe(training.tokens_per_second, figure),
                format_share(training.gpu_idle_fraction),
                str(training.slowest_rank),
            )
    return table


def _collectives(phases: dict[str, Phase]) -> Table:
    table = plain_table("collectives", "size", "p50", "p95", "algorithm", "bus")
    for name, phase in phases.items():
        for call in phase.training.collectives if phase.training else []:
            table.add_row(
                text(f"{name} {call.name}"),
                maybe(call.size_bytes, format_size),
                *map(format_duration, (call.p50_seconds, call.p95_seconds)),
                *(maybe(rate, format_rate) for rate in (call.algorithm_bytes_per_second, call.bus_bytes_per_second)),
            )
    return table


def _storage(phases: dict[str, Phase]) -> Table:
    table = plain_table("storage", "throughput", "IOPS", "p50", "p95", "p99", "longest", "slowest rank")
    for name, phase in phases.items():
        for kind in _LOADS:
            if load := getattr(phase, kind):
                latencies = map(
                    format_duration, (load.p50_seconds, load.p95_seconds, load.p99_seconds, load.max_seconds)
                )
                rank = maybe(load.slowest_rank, str)
                table.add_row(f"{name} {kind}", format_rate(load.bytes_per_second), figure(load.iops), *latencies, rank)
    return table


def _hosts(phases: dict[str, Phase]) -> Table:
    table = plain_table("hosts", "CPU", "received", "sent", *congestion([]))
    for name, phase in phases.items():
        busiest = max((host.cpu_busy_fraction or 0 for host in phase.hosts), default=None)
        links = [link for host in phase.hosts for link in host.links]
        table.add_row(
            name,
            maybe(busiest, format_share),
            format_rate(sum(link.rx_bytes_per_second for link in links)),
            format_rate(sum(link.tx_bytes_per_second for link in links)),
            *congestion(phase.hosts).values(),
        )
    return table


def _explanations(matrix: Matrix) -> Rows:
    rows = labelled("Breach", [f"{where}: {describe_check(check)}" for where, check in checks_with(FAIL, matrix)])
    rows += labelled("Undecided", list(_undecided(matrix)))
    for constraint in matrix.constraints:
        heading = text((constraint.code, "bold"))
        if constraint.links:
            heading += text(f": {', '.join(constraint.links[:4])}")
        if len(constraint.links) > 4:
            heading += text(f" and {len(constraint.links) - 4} more")
        rows += [("", Text()), ("Cause", heading)]
        rows += [*labelled("Evidence", constraint.evidence), ("Remedy", text(constraint.remedy))]
    carriers = "; ".join(f"{kind} on {', '.join(names)}" for kind, names in matrix.interfaces.items() if names)
    notes = labelled("Traffic", [carriers] if carriers else []) + labelled("Notes", matrix.caveats)
    if rows and notes:
        rows.append(("", Text()))
    return rows + notes


def _undecided(matrix: Matrix) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for name, phase in matrix.phases.items():
        if phase.verdict == INCONCLUSIVE and phase.reason and phase.reason != "not asked for":
            by_reason.setdefault(phase.reason, []).append(name)
    yield from (f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
    for where, check in checks_with(INCONCLUSIVE, matrix):
        if where not in matrix.phases or not matrix.phases[where].reason:
            yield f"{where}: {describe_check(check)}"
