"""What each node's CPUs, disks and links did during some trials."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from iostall.analysis.arrays import Intervals, ratio
from iostall.bench.matrix.result import HostFigures, LinkFigures
from iostall.formats import proc_stat
from iostall.recording.reader import Part, Record
from iostall.signals.counters import HostCounters
from iostall.signals.live import live_signals
from iostall.signals.signal import Signals

_QUIET_BYTES_PER_SECOND = 1000
_SIGNALS_BY_AMOUNT = {
    "segments": ("tcp_sent_segments_per_second",),
    "tcp_retransmits": ("tcp_retransmits_per_second",),
    "retransmits": ("tcp_retransmits_per_second", "rdma_retries_per_second", "nfs_retransmits_per_second"),
    "pause_frames": ("link_pauses_per_second",),
    "pause_seconds": ("link_paused_fraction",),
}
_Amounts = dict[tuple[str, ...], float]


@dataclass(frozen=True)
class HostTotals:
    node: int
    host: str
    seconds: float
    amounts: _Amounts  # a counter that the host lacks has no entry
    capacities: dict[str, float | None]  # by link


class HostReadings:
    """One node's signals, and its raw counters for the few figures that no signal holds."""

    def __init__(self, part: Part, origin: float) -> None:
        self._part = part
        self._origin = origin
        self.counters = HostCounters(part, origin)

    @cached_property
    def signals(self) -> Signals:
        return Signals(live_signals(self._part, self._origin, shortest_seconds=0))


def count_host(member: Record, readings: HostReadings, periods: Intervals) -> HostTotals:
    capacities = _link_capacities(readings.counters)
    amounts = _signal_amounts(readings.signals, periods) | _counter_amounts(readings.counters, periods)
    return HostTotals(member["node"], member["host"], float(periods.seconds.sum()), amounts, capacities)


def host_figures(totals: list[HostTotals]) -> list[HostFigures]:
    """Add up the trials of each node. The result is in the order of the nodes."""
    by_node: dict[int, list[HostTotals]] = defaultdict(list)
    for trial in totals:
        by_node[trial.node].append(trial)
    return [_figures(by_node[node]) for node in sorted(by_node)]


def _signal_amounts(signals: Signals, periods: Intervals) -> _Amounts:
    amounts: _Amounts = defaultdict(float)
    for amount, names in _SIGNALS_BY_AMOUNT.items():
        for signal in signals.named(*names):
            amounts[amount,] += signal.total(periods)
    # A priority's drops and bytes are also counted for the whole port.
    for signal in signals.named("link_drops_per_second", priority=None):
        amounts["drops",] += signal.total(periods)
    for signal in signals.named("link_bytes_per_second", "rdma_bytes_per_second", priority=None):
        amounts[signal.labels.get("direction", ""), signal.labels["interface"]] += signal.total(periods)
    for signal in signals.named("disk_read_bytes_per_second", "disk_write_bytes_per_second"):
        amounts["disk", signal.labels["device"]] += signal.total(periods)
    return dict(amounts)


def _counter_amounts(counters: HostCounters, periods: Intervals) -> _Amounts:
    """No signal holds stolen CPU time, or the documented sum of ECN marks and handled CNPs."""
    amounts: _Amounts = defaultdict(float)
    for cpu in counters.entities("cpu"):
        ticks = {state: cpu.total(f"{state}_ticks", periods) for state in proc_stat.COLUMNS}
        amounts["ticks",] += sum(ticks.values())
        amounts["idle",] += ticks["idle"] + ticks["iowait"]
        amounts["stolen",] += ticks["steal"]
    for port in counters.entities("rdma"):
        if port.about.get("counts_ecn"):
            amounts["ecn_marks",] += port.total("ecn_marks", periods)
    return dict(amounts)


def _link_capacities(counters: HostCounters) -> dict[str, float | None]:
    """The speed of each link that is not a member of another. RoCE and TCP on one port are one link."""
    capacities: dict[str, float | None] = {}
    for link in (*counters.entities("interfaces"), *counters.entities("rdma")):
        if not link.about.get("member"):
            name = link.about.get("interface") or link.name
            capacities[name] = link.about.get("bytes_per_second") or capacities.get(name)
    return capacities


def _figures(totals: list[HostTotals]) -> HostFigures:
    seconds = sum(trial.seconds for trial in totals)
    amounts: _Amounts = defaultdict(float)
    capacities: dict[str, float | None] = {}
    for trial in totals:
        capacities |= trial.capacities
        for key, amount in trial.amounts.items():
            amounts[key] += amount

    def count(name: str) -> int | None:
        return round(amounts[name,]) if (name,) in amounts else None

    links = [
        LinkFigures(name, ratio(amounts["rx", name], seconds), ratio(amounts["tx", name], seconds), capacity)
        for name, capacity in capacities.items()
    ]
    disks = {key[1]: ratio(amount, seconds) for key, amount in amounts.items() if key[0] == "disk"}
    ticks = count("ticks")
    segments = count("segments")
    return HostFigures(
        host=totals[0].host,
        cpu_busy_fraction=max(0.0, 1 - amounts["idle",] / ticks) if ticks else None,
        cpu_stolen_fraction=amounts["stolen",] / ticks if ticks else None,
        retransmits=count("retransmits"),
        retransmit_fraction=amounts["tcp_retransmits",] / segments if segments else None,
        drops=count("drops"),
        pause_frames=count("pause_frames"),
        pause_seconds=amounts.get(("pause_seconds",)),
        ecn_marks=count("ecn_marks"),
        disk_bytes_per_second={name: rate for name, rate in disks.items() if rate > _QUIET_BYTES_PER_SECOND},
        links=[link for link in links if link.rx_bytes_per_second + link.tx_bytes_per_second > _QUIET_BYTES_PER_SECOND],
    )
