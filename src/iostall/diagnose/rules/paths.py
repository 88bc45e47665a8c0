"""What the path to a mount was doing while a rank waited for it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from iostall.analysis.arrays import Floats, Intervals, ratio
from iostall.diagnose.node import Node
from iostall.formats.diskstats import SECTOR_BYTES
from iostall.signals.counters import Entity
from iostall.signals.thresholds import FULL_LINK_FRACTION, LOSSY_FRACTION
from iostall.units import figure, format_duration, format_rate, format_share

_DEEP_QUEUE = 1.5
_DISORDERED = 0.1  # of the segments received; one loss puts a whole window out of order
_FEWEST_LOSSES = 20


@dataclass(frozen=True)
class PathState:
    evidence: list[str]
    bytes_per_second: float | None = None
    full: bool | None = None  # None where its capacity is not known
    loss: str | None = None  # evidence of packet loss


def stalled_steps(steps: Intervals, lost: Floats) -> Intervals:
    """The time of the steps that lost most, with neighbours merged."""
    chosen = lost >= min(0.1 * float(steps.seconds[lost.argmax()]), lost.max() / 2, lost.mean())
    edges = np.diff(chosen.astype(np.int8), prepend=0, append=0)
    return Intervals(steps.start[edges[:-1] == 1], steps.end[edges[1:] == -1])


def path_state(node: Node, mount: str, intervals: Intervals, *, writing: bool) -> PathState:
    seconds = float(intervals.seconds.sum())
    if disk := node.disk(mount):
        operation = "write" if writing else "read"
        count = f"{operation}s"
        requests = disk.total(count, intervals)
        rate = ratio(disk.total(f"{operation}_sectors", intervals) * SECTOR_BYTES, seconds)
        queue = ratio(disk.total("queue_ms", intervals) / 1000, seconds)
        latency = format_duration(ratio(disk.total(f"{operation}_ms", intervals) / 1000, requests))
        text = (
            f"disk {disk.name}: {format_rate(rate)}, {figure(ratio(requests, seconds))} {count}/s, "
            f"{operation[0]}_await {latency}, queue size {figure(queue)}"
        )
        # Flash serves many requests at once, so it has room while its queue is short. %util cannot tell.
        return PathState([text], rate, None if queue >= _DEEP_QUEUE else False)
    if not node.mounts[mount]["remote"]:
        return PathState([])
    nfs, nfs_loss = _nfs(node, mount, intervals, "WRITE" if writing else "READ")
    link = node.storage_link(intervals, "tx" if writing else "rx")
    if link is None:
        return PathState(nfs, loss=nfs_loss)
    # A loop without workers reads only part of the time, and can fill the link whenever it does.
    waiting = node.blocked_on(mount).total(intervals)
    rate = link.bytes_per_second / min(1.0, max(ratio(waiting, seconds), 0.1))
    rate = min(rate, max(link.capacity or rate, link.bytes_per_second))
    text = f"meanwhile {link.interface.name} {'sent' if writing else 'received'} {format_rate(rate)}"
    if link.capacity:
        text += f", {format_share(rate / link.capacity)} of its {format_rate(link.capacity)}"
    loss = _packet_loss(node, link.interface, "tx" if writing else "rx", intervals) or nfs_loss
    return PathState(
        [text, *nfs], link.bytes_per_second, rate >= FULL_LINK_FRACTION * link.capacity if link.capacity else None, loss
    )


def _packet_loss(node: Node, interface: Entity, direction: str, stalled: Intervals) -> str | None:
    """Brief stalls hold too few losses to tell from chance, unless the path loses as much between them."""

    def counts(intervals: Intervals) -> list[tuple[float, float]]:
        tcp = partial(node.counters.total, "tcp", intervals=intervals)
        dropped = sum(interface.total(f"{direction}_{name}", intervals) for name in ("drops", "errors"))
        return [
            (tcp("retransmits"), tcp("out_segments")),
            (tcp("out_of_order"), tcp("in_segments")),
            (dropped, interface.total(f"{direction}_packets", intervals)),
        ]

    kinds = [
        (LOSSY_FRACTION, "of the TCP segments sent were retransmitted"),
        (_DISORDERED, "of the TCP segments received came out of order"),
        (LOSSY_FRACTION, f"of {interface.name}'s packets were dropped"),
    ]
    throughout = counts(Intervals(stalled.start[:1], stalled.end[-1:]))
    for (limit, what), (bad, total), (all_bad, all_total) in zip(kinds, counts(stalled), throughout, strict=True):
        is_certain = bad >= _FEWEST_LOSSES or all_bad >= max(_FEWEST_LOSSES, limit * all_total)
        if is_certain and bad and bad >= limit * total:
            return f"{format_share(ratio(bad, total))} {what}"
    return None


def _nfs(node: Node, mount: str, intervals: Intervals, operation: str) -> tuple[list[str], str | None]:
    for entity in node.counters.entities("nfs"):
        if entity.name != mount or entity.about.get("operation") != operation:
            continue
        calls = entity.total("operations", intervals)
        if not calls:
            continue
        round_trip = format_duration(entity.total("rtt_ms", intervals) / 1000 / calls)
        queue = format_duration(entity.total("queue_ms", intervals) / 1000 / calls)
        evidence = [f"NFS {operation}: {round_trip} round trip, {queue} queued on the client"]
        retransmits = entity.total("transmissions", intervals) - calls
        if retransmits >= max(_FEWEST_LOSSES, LOSSY_FRACTION * calls):
            return evidence, f"{format_share(retransmits / calls)} of the NFS calls were sent again"
        return evidence, None
    return [], None


CONGESTION_REMEDY = (
    "Ask the network's operator to look for drops, pauses and an MTU mismatch between this host and the "
    "storage. More workers or a faster file system will not help; data that does not change avoids the path if it "
    "is staged with --stage-immutable, at the price of local space."
)
