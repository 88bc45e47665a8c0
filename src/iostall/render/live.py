"""The live view of `watch`: redrawn in place on a terminal, and one line for each host and second elsewhere."""

from collections.abc import Callable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from iostall.render.terminal import maybe, text
from iostall.units import figure, format_duration, format_moment, format_rate, format_share, format_size, plural
from iostall.watch.frames import Blocked, Frame, Resource

_Column = tuple[str, str, Callable[[float], str]]  # the header, the signal's name, and its formatter
_MOST_HOSTS = 16
_RED_FROM_BLOCKED_THREADS = 0.2


def _hertz(value: float) -> str:
    return f"{value / 1e6:,.0f} MHz"


_HOST: list[_Column] = [
    ("CPU", "cpu_busy_fraction", format_share),
    ("iowait", "cpu_iowait_fraction", format_share),
    ("I/O stall", "io_pressure_fraction", format_share),
    ("dirty", "memory_dirty_bytes", format_size),
    ("retransmits/s", "tcp_retransmits_per_second", figure),
]
_TABLES: dict[str, tuple[str, list[_Column]]] = {
    "gpu": (
        "GPU",
        [
            ("busy", "gpu_busy_fraction", format_share),
            ("copying", "gpu_copy_fraction", format_share),
            ("memory", "gpu_memory_bytes", format_size),
            ("PCIe in", "gpu_pcie_rx_bytes_per_second", format_rate),
            ("clock", "gpu_clock_hertz", _hertz),
            ("throttled", "gpu_throttled_fraction", format_share),
        ],
    ),
    "link": (
        "Link",
        [
            ("in", "link_bytes_per_second:rx", format_rate),
            ("out", "link_bytes_per_second:tx", format_rate),
            ("RDMA in", "rdma_bytes_per_second:rx", format_rate),
            ("RDMA out", "rdma_bytes_per_second:tx", format_rate),
            ("speed", "link_capacity_bytes_per_second", format_rate),
            ("drops/s", "link_drops_per_second", figure),
            ("paused", "link_paused_fraction", format_share),
            ("ECN/s", "link_ecn_marks_per_second", figure),
        ],
    ),
    "nfs": (
        "NFS",
        [
            ("calls/s", "nfs_operations_per_second", figure),
            ("rate", "nfs_bytes_per_second", format_rate),
            ("round trip", "nfs_round_trip_seconds", format_duration),
            ("queued", "nfs_queue_seconds", format_duration),
            ("retransmits/s", "nfs_retransmits_per_second", figure),
        ],
    ),
    "lustre": (
        "Lustre",
        [
            ("RPCs/s", "lustre_requests_per_second", figure),
            ("rate", "lustre_bytes_per_second", format_rate),
            ("wait", "lustre_wait_seconds", format_duration),
        ],
    ),
    "disk": (
        "Disk",
        [
            ("read", "disk_read_bytes_per_second", format_rate),
            ("written", "disk_write_bytes_per_second", format_rate),
            ("r_await", "disk_read_await_seconds", format_duration),
            ("w_await", "disk_write_await_seconds", format_duration),
            ("queue", "disk_queue_requests", figure),
            ("busy", "disk_busy_fraction", format_share),
        ],
    ),
    "nvme": (
        "NVMe",
        [
            ("in flight", "nvme_in_flight_commands", figure),
            ("room for", "nvme_capacity_commands", figure),
            ("backlog", "nvme_submission_backlog_commands", figure),
            ("paths down", "nvme_paths_down", figure),
            ("SMART warning", "nvme_critical_warning", figure),
        ],
    ),
    "gds": (
        "GDS",
        [
            ("direct", "gds_direct_bytes_per_second", format_rate),
            ("fallbacks/s", "gds_fallback_operations_per_second", figure),
        ],
    ),
}
# The figures of a host's one-line summary. Each is taken from the resource of its kind with the highest value.
_BRIEF: list[tuple[str, _Column]] = [
    ("gpu", ("GPU busy", "gpu_busy_fraction", format_share)),
    ("link", ("link", "link_bytes_per_second", format_rate)),
    ("link", ("RDMA", "rdma_bytes_per_second", format_rate)),
    ("link", ("paused", "link_paused_fraction", format_share)),
    ("nfs", ("NFS round trip", "nfs_round_trip_seconds", format_duration)),
    ("lustre", ("Lustre wait", "lustre_wait_seconds", format_duration)),
    ("disk", ("disk busy", "disk_busy_fraction", format_share)),
]


class LiveView:
    """Shows frames without starting a thread, and leaves the last frame on the screen."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._reported_gaps: set[str] = set()

    def close(self) -> None:
        self._live.stop()

    def show(self, title: str, frames: list[Frame]) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live.start()
            self._live.update(screen(title, frames), refresh=True)
            return
        for frame in frames:
            self._console.print(line(frame), soft_wrap=True)
            for gap in frame.unseen:
                if gap not in self._reported_gaps:
                    self._reported_gaps.add(gap)
                    self._console.print(text(f"{_moment(frame)} {frame.host}: not seen: {gap}"), soft_wrap=True)


def line(frame: Frame) -> Text:
    pieces = [_waiting(frame).plain, *filter(None, [_processes(frame)]), *_host_figures(frame, _HOST[:1])]
    for kind, (header, signal, formatter) in _BRIEF:
        top = _highest(frame, kind, signal)
        if top and top.values[signal]:
            pieces.append(f"{header} {formatter(top.values[signal])} ({top.name})")
    return text(f"{_moment(frame)} {frame.host}: {'; '.join(pieces)}")


def screen(title: str, frames: list[Frame]) -> RenderableType:
    heading = text((title, "bold"), (f"  {_moment(frames[0])}  Ctrl-C ends", "dim"))
    parts = _one_host(frames[0]) if len(frames) == 1 else _hosts(frames)
    if gaps := dict.fromkeys(gap for frame in frames for gap in frame.unseen):
        parts += [Text(), *(text((f"Not seen: {gap}", "dim")) for gap in gaps)]
    # The empty last line takes the echo of Ctrl-C, which would otherwise push the view down.
    return Group(heading, *parts, Text())


def _one_host(frame: Frame) -> list[RenderableType]:
    parts: list[RenderableType] = [text(f"{frame.host}: {', '.join(_host_figures(frame, _HOST))}"), Text()]
    if processes := _processes(frame):
        parts.append(text(processes))
    parts += [_blocked(blocked) for blocked in frame.blocked] or [_waiting(frame)]
    for kind, (title, columns) in _TABLES.items():
        if resources := [resource for resource in frame.resources if resource.kind == kind]:
            known = [column for column in columns if any(column[1] in resource.values for resource in resources)]
            table = _table(title, [header for header, _, _ in known])
            for resource in resources:
                table.add_row(
                    text(resource.name),
                    *(maybe(resource.values.get(signal), formatter) for _, signal, formatter in known),
                )
            parts += [Text(), table]
    return parts


def _hosts(frames: list[Frame]) -> list[RenderableType]:
    """A table of the hosts that wait most, in the order of their names."""
    worst = sorted(frames, key=_severity)
    brief = [(kind, column) for kind, column in _BRIEF if any(_highest(frame, kind, column[1]) for frame in frames)]
    table = _table("Host", ["job's cores", *(header for _, (header, _, _) in brief)])
    table.add_column("storage", overflow="fold")
    for frame in sorted(worst[-_MOST_HOSTS:], key=lambda frame: frame.host):
        tops = [(_highest(frame, kind, signal), signal, formatter) for kind, (_, signal, formatter) in brief]
        cells = [formatter(top.values[signal]) if top else "-" for top, signal, formatter in tops]
        table.add_row(text(frame.host), maybe(frame.cores, "{:.2f}".format), *cells, _waiting(frame))
    parts: list[RenderableType] = [Text(), table]
    if len(frames) > _MOST_HOSTS:
        parts.append(text((f"and {plural(len(frames) - _MOST_HOSTS, 'host')} that wait less", "dim")))
    return parts


def _severity(frame: Frame) -> tuple[float, ...]:
    """Orders hosts by their worst mount. A host with no blocked thread sorts first."""
    if not frame.blocked:
        return ()
    return frame.blocked[0].hung_seconds, frame.blocked[0].threads


def _table(title: str, headers: list[str]) -> Table:
    """Columns are wide enough for most values, so that they do not jump about."""
    table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 1, 0, 0))
    table.add_column(title, min_width=8, overflow="fold")
    for header in headers:
        table.add_column(header.rjust(9), justify="right", no_wrap=True)
    return table


def _waiting(frame: Frame) -> Text:
    if frame.blocked:
        return _blocked(frame.blocked[0])
    return text("no thread seen waiting for storage") if frame.processes else text(("no process in view", "yellow"))


def _blocked(blocked: Blocked) -> Text:
    where = f"{blocked.operation} on {blocked.mount}"
    if blocked.hung_seconds:
        return text((f"{where} has hung for {format_duration(blocked.hung_seconds)}", "bold red"))
    style = "red" if blocked.threads >= _RED_FROM_BLOCKED_THREADS else ""
    return text((f"{blocked.threads:.2f} threads blocked in {where}", style))


def _processes(frame: Frame) -> str:
    if not frame.processes:
        return ""
    count = f"{frame.processes} {'process' if frame.processes == 1 else 'processes'}"
    return count if frame.cores is None else f"{count} on {frame.cores:.2f} cores"


def _host_figures(frame: Frame, columns: list[_Column]) -> list[str]:
    values = next((resource.values for resource in frame.resources if resource.kind == "host"), {})
    return [f"{header} {formatter(values[signal])}" for header, signal, formatter in columns if signal in values]


def _highest(frame: Frame, kind: str, signal: str) -> Resource | None:
    resources = [resource for resource in frame.resources if resource.kind == kind and signal in resource.values]
    return max(resources, key=lambda resource: resource.values[signal], default=None)


def _moment(frame: Frame) -> str:
    return format_moment(int(frame.unix_seconds)).replace(".000", "")
