"""The summary of a handoff, in Markdown that reads as plain text too. Its reader has never seen iostall."""

import re
from collections.abc import Iterable

from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, HostFigures, Matrix, Phase, RampGroup
from iostall.bench.probe.result import Probe
from iostall.diagnose.report import Report
from iostall.render.checks import checks_with, congestion, describe_check, describe_cluster, describe_storage
from iostall.render.probe import describe_knee
from iostall.render.terminal import maybe
from iostall.units import figure, format_duration, format_moment, format_rate, format_share, plural, printable

_QUESTIONS = [
    "Which switch ports, uplinks and queues lie between the source and the destination, and at what speeds?",
    "Do the collectives and the storage traffic share any of those queues or uplinks? Do other tenants?",
    "At the times above, what did those ports count: queue depth, drops, PFC pause duration for each priority, and "
    "ECN marks?",
    "What is the oversubscription between these nodes and the storage, and how were the flows hashed over the uplinks?",
    "Is the promised throughput for each client or for all together, and does it hold beside other traffic?",
    "What did the storage servers see at those times: queue depth, latency, cache hits, throttling or maintenance?",
]
_QUESTIONS_BY_CONSTRAINT = {
    "link.saturated": "Can storage get a link or a rail of its own on these nodes?",
    "uplink.saturated": "Which link or server limits the larger group, and can its capacity be raised?",
    "path.loss": "Where were packets dropped or paused, and is ECN on, with thresholds below those of PFC?",
    "path.tail": "Can the collectives get a traffic class of their own, with a guaranteed share at every hop?",
}
_FILES = {
    "result.json": "every figure",
    "config.toml": "the test; repeat it with `iostall matrix DIR --config config.toml`",
    "logs": "what each rank did, with UTC times",
    "counters": "each host's raw counters, with UTC times; of equal readings in a row, the first and the last",
    "recording": "the raw measurement; `iostall report --all recording` derives the result from it again",
}
_GLOSSARY = (
    "training_degradation is the speed that the median step loses against the same steps with no storage load, "
    "and step_p95_increase the rise of their p95. node_throughput_share is what each node of a group keeps of "
    "one node's throughput alone. Brackets hold 90% intervals."
)
_MOST_PERIODS = 12


def summarize(result: Matrix | Probe | Report, files: list[str], *, redacted: bool) -> str:
    questions = list(_QUESTIONS)
    if isinstance(result, Matrix):
        blocks = _matrix_blocks(result)
        questions += filter(None, (_QUESTIONS_BY_CONSTRAINT.get(constraint.code) for constraint in result.constraints))
    elif isinstance(result, Probe):
        blocks = _probe_blocks(result)
    else:
        blocks = _job_blocks(result)
    blocks += ["## Questions", "\n".join(f"{number}. {line}" for number, line in enumerate(questions, 1))]
    blocks += ["## Files", "\n".join(f"- `{name}`: {what}" for name, what in _FILES.items() if name in files)]
    if redacted:
        blocks.append("Hosts, users and paths are masked. The sender can tell which host is which.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _matrix_blocks(matrix: Matrix) -> list[str]:
    cluster = matrix.cluster
    storage = matrix.storage
    facts = [
        f"Result: {matrix.verdict}; {matrix.summary}",
        *([f"Stopped: {matrix.stopped}"] if matrix.stopped else []),
        _when(cluster.started_unix_seconds, cluster.wall_seconds),
        f"Source: {', '.join(cluster.hosts)} ({describe_cluster(matrix)})",
        f"Destination: {storage.source}, mounted at {storage.mount}; the collectives go between the source nodes",
        f"Load: {describe_storage(matrix)}",
        *(f"Interfaces for {kind}: {', '.join(names)}" for kind, names in matrix.interfaces.items() if names),
    ]
    blocks = ["# Training and storage traffic, measured together", _bullets(facts), "## Breaches", *_breaches(matrix)]
    if evidence := [line for constraint in matrix.constraints for line in constraint.evidence]:
        blocks += ["## What the hosts saw", _bullets(evidence)]
    blocks += ["## All measurements", _ramp(matrix), _phases(matrix)]
    undecided = [f"undecided in {where}: {describe_check(check)}" for where, check in checks_with(INCONCLUSIVE, matrix)]
    if undecided or matrix.caveats:
        blocks += ["## Limits", _bullets([*undecided, *matrix.caveats])]
    return blocks


def _breaches(matrix: Matrix) -> list[str]:
    """A section for each failed ramp group or phase, and a closing paragraph."""
    measured: dict[str, RampGroup | Phase] = {
        f"Ramp: {plural(group.nodes, 'node')} writing": group for group in matrix.ramp
    }
    measured |= {f"Phase {name}: {phase.traffic}": phase for name, phase in matrix.phases.items()}
    blocks = []
    for title, measurement in measured.items():
        if measurement.verdict != FAIL:
            continue
        lines = [f"Breach: {describe_check(check)}" for check in measurement.checks if check.verdict == FAIL]
        if measurement.hosts:
            lines.append(f"Source group: {', '.join(host.host for host in measurement.hosts)}")
        lines += [_when(start, end - start) for start, end in measurement.periods_unix_seconds[:_MOST_PERIODS]]
        blocks += [f"### {title}", _bullets(lines), _hosts(measurement.hosts)]
    if blocks:
        return [*blocks, _GLOSSARY]
    if matrix.verdict == FAIL:
        return [_literal(f"Breach: {matrix.stopped or matrix.summary}")]
    return ["No limit was broken."]


def _ramp(matrix: Matrix) -> str:
    rows = [
        [
            str(group.nodes),
            group.verdict,
            format_rate(group.bytes_per_second),
            format_duration(group.checkpoint_seconds),
        ]
        for group in matrix.ramp
    ]
    return _table(["Nodes writing", "Verdict", "Throughput", "Checkpoint time"], rows)


def _phases(matrix: Matrix) -> str:
    rows = [
        [
            f"{name} {phase.traffic}",
            phase.verdict,
            *(maybe(share, format_share) for share in (phase.training_degradation, phase.step_p95_increase)),
            *(format_rate(load.bytes_per_second) if load else "-" for load in (phase.reads, phase.writes)),
        ]
        for name, phase in matrix.phases.items()
        if phase.periods_unix_seconds
    ]
    return _table(["Phase", "Verdict", "Training slower", "p95 step up", "Reads", "Writes"], rows)


def _hosts(hosts: list[HostFigures]) -> str:
    rows = []
    for host in hosts:
        traffic = "; ".join(
            f"{link.name} {format_rate(link.tx_bytes_per_second)} out, {format_rate(link.rx_bytes_per_second)} in"
            for link in host.links
        )
        rows.append([host.host, traffic, *congestion([host]).values()])
    return _table(["Host", "Traffic", *congestion([])], rows)


def _probe_blocks(probe: Probe) -> list[str]:
    facts = [
        *([f"Stopped: {probe.stopped}"] if probe.stopped else []),
        _when(probe.started_unix_seconds, probe.wall_seconds),
        f"Source: {probe.host}, with the {probe.engine} engine",
        f"Destination: {probe.source}, mounted at {probe.mount} ({probe.fstype})",
        *(f"Knee of {describe_knee(knee)}" for knee in probe.knees),
        *probe.findings,
    ]
    rows = [
        [link.source, link.destination, maybe(link.bytes_per_second, format_rate), maybe(link.path_mtu_bytes, str)]
        for link in probe.network
    ]
    return ["# One storage path, probed", _bullets(facts), _table(["From", "To", "TCP", "Path MTU"], rows)]


def _job_blocks(report: Report) -> list[str]:
    verdict = report.verdict
    run = report.run
    facts = [
        f"Result: {verdict.cause}; {verdict.summary}",
        _when(run.started_unix_seconds, run.wall_seconds),
        f"Source: {', '.join(host.host for host in report.hosts)}",
        *(f"Destination: {mount.source}, mounted at {mount.mount} ({mount.fstype})" for mount in report.mounts[:8]),
        *([f"Lost: {figure(verdict.gpu_hours_lost)} GPU-hours"] if verdict.gpu_hours_lost else []),
        *(f"Hung: {hang.path} on {hang.host} for {format_duration(hang.seconds)}" for hang in report.hung),
    ]
    blocks = ["# A training job, traced", _bullets(dict.fromkeys(facts))]
    for finding in report.findings:
        blocks += [f"## {finding.cause}: {format_share(finding.lost_fraction)} of the time", _bullets(finding.evidence)]
    if report.missing:
        blocks += ["## Not seen", _bullets(report.missing)]
    return blocks


def _when(start_unix_seconds: float, seconds: float) -> str:
    return f"When: {format_moment(start_unix_seconds)} to {format_moment(start_unix_seconds + seconds)}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_literal(line)}" for line in lines)


def _table(headers: list[str], rows: list[list[str]]) -> str:
    cells = [[_literal(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells) if rows else ""


def _literal(text: str) -> str:
    """Escapes Markdown. Names come from users, and must not become a link, a tag or a table column."""
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
