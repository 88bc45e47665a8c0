"""A probe in the terminal: the knees first, then every point."""

from rich.console import Console
from rich.table import Table

from iostall.bench.probe.result import Gpu, Knee, Probe
from iostall.render.terminal import labelled, maybe, plain_table, show_rows, text
from iostall.units import figure, format_duration, format_rate, format_size, spell_size


def show_probe(console: Console, probe: Probe) -> None:
    facts = [f"{probe.engine} engine", "direct I/O" if probe.direct else "page cache, evicted"]
    if probe.working_set_bytes:
        facts.append(f"working set {format_size(probe.working_set_bytes)}")
    rows = labelled("Stopped", [probe.stopped] if probe.stopped else [])
    rows += labelled("Knee", [describe_knee(knee) for knee in probe.knees])
    rows.append(("Storage", text(f"{probe.path} ({probe.fstype}) from {probe.host}: {', '.join(facts)}")))
    show_rows(console, rows + labelled("GPU", _gpu(probe.gpu)))
    for table in (_points(probe), _network(probe)):
        if table.rows:
            console.print()
            console.print(table)
    if probe.findings:
        console.print()
        show_rows(console, labelled("Notes", probe.findings))


def describe_knee(knee: Knee) -> str:
    where = f"depth {knee.depth}" if knee.depth else "not reached"
    figures = f"{format_rate(knee.bytes_per_second)}, p50 {maybe(knee.p50_seconds, format_duration)}"
    return f"{spell_size(knee.request_bytes)} {knee.operation}s: {where}, at {figures}"


def _gpu(gpu: Gpu | None) -> list[str]:
    if not gpu or not gpu.name:
        return []
    rates = {
        "pageable": gpu.pageable_bytes_per_second,
        "pinned": gpu.pinned_bytes_per_second,
        "read through bounce buffers": gpu.bounce_bytes_per_second,
        "GPUDirect": gpu.direct_bytes_per_second,
    }
    return [f"{gpu.name}: " + ", ".join(f"{name} {format_rate(rate)}" for name, rate in rates.items() if rate)]


def _points(probe: Probe) -> Table:
    table = plain_table("", "depth", "throughput", "IOPS", "p50", "p99", "")
    knees = {(knee.operation, knee.request_bytes, knee.depth) for knee in probe.knees}
    job = ("read", probe.job.request_bytes, probe.job.depth) if probe.job else None
    for point in probe.points:
        key = (point.operation, point.request_bytes, point.depth)
        marks = []
        if key in knees:
            marks.append("knee")
        if key == job:
            marks.append("the job")
        if point.engine_limited:
            marks.append("engine limit")
        table.add_row(
            f"{spell_size(point.request_bytes)} {point.operation}",
            str(point.depth),
            format_rate(point.bytes_per_second),
            figure(point.iops),
            *(maybe(seconds, format_duration) for seconds in (point.p50_seconds, point.p99_seconds)),
            ", ".join(marks),
            style="bold" if key in knees else None,
        )
    return table


def _network(probe: Probe) -> Table:
    table = plain_table("network", "TCP", "round trip", "p99", "path MTU")
    for link in probe.network:
        table.add_row(
            text(f"{link.source} to {link.destination}"),
            maybe(link.bytes_per_second, format_rate),
            maybe(link.round_trip_p50_seconds, format_duration),
            maybe(link.round_trip_p99_seconds, format_duration),
            maybe(link.path_mtu_bytes, str),
        )
    return table
