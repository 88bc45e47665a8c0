"""What each node's counters did during some trials."""

from collections import defaultdict
from dataclasses import dataclass

from iostall.analysis.arrays import Intervals, ratio
from iostall.bench.matrix.result import HostFigures, LinkFigures
from iostall.formats import proc_stat
from iostall.formats.diskstats import SECTOR_BYTES
from iostall.recording.reader import Record
from iostall.signals.counters import HostCounters

_QUIET_BYTES_PER_SECOND = 1000


@dataclass(frozen=True)
class HostTotals:
    node: int
    host: str
    seconds: float
    amounts: dict[tuple[str, ...], float]  # a counter that the host lacks has no entry
    capacities: dict[str, float | None]  # by link


def count_host(member: Record, counters: HostCounters, periods: Intervals) -> HostTotals:
    amounts: dict[tuple[str, ...], float] = defaultdict(float)
    capacities: dict[str, float | None] = {}

    def add(key: tuple[str, ...], table: str, *columns: str) -> None:
        for entity in counters.entities(table):
            amounts[key] += sum(entity.total(column, periods) for column in columns)

    add(("ticks",), "cpu", *(f"{state}_ticks" for state in proc_stat.COLUMNS))
    add(("idle",), "cpu", "idle_ticks", "iowait_ticks")
    add(("stolen",), "cpu", "steal_ticks")
    add(("segments",), "tcp", "out_segments")
    add(("tcp_retransmits",), "tcp", "retransmits")
    add(("retransmits",), "tcp", "retransmits")
    add(("retransmits",), "rdma", "retries")
    add(("drops",), "rdma", "discards")
    add(("drops",), "interfaces", "rx_drops", "tx_drops")
    for operation in counters.entities("nfs"):
        amounts["retransmits",] += max(
            0, operation.total("transmissions", periods) - operation.total("operations", periods)
        )
    for nic in counters.entities("nics"):
        amounts[nic.about["counter"].replace("discards", "drops"),] += nic.total("value", periods)
    for disk in counters.entities("disks"):
        amounts["disk", disk.name] += SECTOR_BYTES * (
            disk.total("read_sectors", periods) + disk.total("write_sectors", periods)
        )
    for link in (*counters.entities("interfaces"), *counters.entities("rdma")):
        if link.about.get("counts_ecn"):
            amounts["ecn_marks",] += link.total("ecn_marks", periods)
        if not link.about.get("member"):
            name = link.about.get("interface") or link.name  # RoCE and TCP on one port are one link
            capacities[name] = link.about.get("bytes_per_second") or capacities.get(name)
            for way in ("rx", "tx"):
                amounts[way, name] += link.total(f"{way}_bytes", periods)
    return HostTotals(member["node"], member["host"], float(periods.seconds.sum()), dict(amounts), capacities)


def host_figures(totals: list[HostTotals]) -> list[HostFigures]:
    """One for each node, in their order."""
    by_node: dict[int, list[HostTotals]] = defaultdict(list)
    for one in totals:
        by_node[one.node].append(one)
    return [_figures(by_node[node]) for node in sorted(by_node)]


def _figures(totals: list[HostTotals]) -> HostFigures:
    seconds, amounts = sum(one.seconds for one in totals), defaultdict[tuple[str, ...], float](float)
    for one in totals:
        for key, amount in one.amounts.items():
            amounts[key] += amount

    def whole(name: str) -> int | None:
        return round(amounts[name,]) if (name,) in amounts else None

    links = [
        LinkFigures(name, ratio(amounts["rx", name], seconds), ratio(amounts["tx", name], seconds), capacity)
        for name, capacity in {name: capacity for one in totals for name, capacity in one.capacities.items()}.items()
    ]
    disks = {key[1]: ratio(amount, seconds) for key, amount in amounts.items() if key[0] == "disk"}
    ticks, segments, pause_us = whole("ticks"), whole("segments"), whole("pause_us")
    return HostFigures(
        host=totals[0].host,
        cpu_busy_fraction=max(0.0, 1 - amounts["idle",] / ticks) if ticks else None,
        cpu_stolen_fraction=amounts["stolen",] / ticks if ticks else None,
        retransmits=whole("retransmits"),
        retransmit_fraction=amounts["tcp_retransmits",] / segments if segments else None,
        drops=whole("drops"),
        pause_frames=whole("pause_frames"),
        pause_seconds=None if pause_us is None else pause_us / 1e6,
        ecn_marks=whole("ecn_marks"),
        disk_bytes_per_second={name: rate for name, rate in disks.items() if rate > _QUIET_BYTES_PER_SECOND},
        links=[link for link in links if link.rx_bytes_per_second + link.tx_bytes_per_second > _QUIET_BYTES_PER_SECOND],
    )
