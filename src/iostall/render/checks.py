"""Describes a matrix run's checks, cluster and storage in words, for the terminal, the page and a handoff."""

from collections.abc import Callable, Iterator

from iostall.bench.matrix.result import Check, HostFigures, Matrix
from iostall.units import figure, format_duration, format_rate, format_size, plural

_FORMATTERS: dict[str, Callable[[float], str]] = {
    "fraction": lambda value: f"{value:.1%}".replace(".0%", "%"),
    "factor": lambda value: f"{value:.2f}",
    "seconds": format_duration,
    "bytes_per_second": format_rate,
    "per_second": lambda value: f"{figure(value)}/s",
    "count": figure,
}


def describe_check(check: Check) -> str:
    """The check's value and limit, under the name that the JSON and the configuration use."""
    formatter = _FORMATTERS[check.unit]
    line = check.name if check.value is None else f"{check.name} {formatter(check.value)}"
    if check.low is not None and check.high is not None and check.low < check.high:
        line += f" ({formatter(check.low)} to {formatter(check.high)})"
    line += f", {'floor' if check.is_floor else 'limit'} {formatter(check.limit)}"
    return f"{line}; {check.note}" if check.note else line


def checks_with(verdict: str, matrix: Matrix) -> Iterator[tuple[str, Check]]:
    """The checks with this verdict, each with the name of its phase or ramp group.

    A phase contributes only if it has that verdict itself.
    """
    for group in matrix.ramp:
        yield from (
            (f"ramp, {plural(group.nodes, 'node')}", check) for check in group.checks if check.verdict == verdict
        )
    for name, phase in matrix.phases.items():
        if phase.verdict == verdict:
            yield from ((name, check) for check in phase.checks if check.verdict == verdict)


def congestion(hosts: list[HostFigures]) -> dict[str, str]:
    """The congestion counters, summed over the hosts. A dash marks a counter that no host has."""

    def total(field: str, formatter: Callable[[float], str]) -> str:
        readings = (getattr(host, field) for host in hosts)
        values = [reading for reading in readings if reading is not None]
        return formatter(sum(values)) if values else "-"

    return {
        "retransmits": total("retransmits", figure),
        "drops": total("drops", figure),
        "pause frames": total("pause_frames", figure),
        "pause time": total("pause_seconds", format_duration),
        "ECN marks and CNPs": total("ecn_marks", figure),
    }


def describe_cluster(matrix: Matrix) -> str:
    cluster = matrix.cluster
    line = f"{plural(cluster.ranks, 'rank')} on {plural(len(cluster.hosts), 'node')}"
    if cluster.command:
        line += f", training with {' '.join(cluster.command)}"
    elif cluster.backend:
        line += f", {cluster.backend}"
    return f"{line}; {format_duration(cluster.wall_seconds)}"


def describe_storage(matrix: Matrix) -> str:
    storage = matrix.storage
    paths = {"direct": "direct I/O", "cold": "page cache, evicted", "warm": "page cache, warm"}
    facts = [paths.get(storage.data_path, storage.data_path)]
    if storage.working_set_bytes:
        facts.append(f"working set {format_size(storage.working_set_bytes)} in {plural(storage.files or 0, 'file')}")
    if storage.checkpoint_bytes:
        facts.append(f"checkpoint {format_size(storage.checkpoint_bytes)}")
    return f"{storage.path} ({storage.fstype}): {', '.join(facts)}"
