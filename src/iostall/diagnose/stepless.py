"""What can be said of a job without steps, such as an inference server: how long it was blocked, and where."""

import numpy as np

from iostall.analysis.arrays import Intervals, ratio
from iostall.diagnose.causes import Cause
from iostall.diagnose.node import Node
from iostall.diagnose.report import Finding, MountSummary
from iostall.diagnose.rules.paths import path_state
from iostall.diagnose.rules.storage import LARGE_BYTES
from iostall.units import format_duration, format_share, format_size

_BLOCKED_SHARE, _BLOCKED_SECONDS = 0.2, 1.0
_SLICE_SECONDS = 0.25


def blocked_finding(node: Node, mount: MountSummary, period: Intervals) -> Finding | None:
    """Without steps nothing says what a wait cost, so a mount is named only if it held a thread for long."""
    edges = np.linspace(period.start[0], period.end[-1], 2 + min(100_000, int(period.seconds.sum() / _SLICE_SECONDS)))
    slices = Intervals(edges[:-1], edges[1:])
    blocked = np.minimum(node.blocked_on(mount.mount).within(slices), slices.seconds)
    fraction = ratio(blocked.sum(), slices.seconds.sum())
    if fraction < _BLOCKED_SHARE or blocked.sum() < _BLOCKED_SECONDS:
        return None
    by_operation = mount.blocked_seconds_by_operation
    operation = max(by_operation, key=by_operation.__getitem__)
    writing = operation in ("write", "sync")
    path = path_state(node, mount.mount, slices.where(blocked >= blocked.mean()), writing=writing)
    evidence = (
        f"a thread was blocked on {mount.mount} ({mount.fstype}) for {format_share(fraction)} of the time, "
        f"mostly in {operation}"
    )
    if operation == "read" and mount.request_bytes:
        evidence += f" calls of {format_size(mount.request_bytes)}"
    if mount.read_max_seconds:
        evidence += f"; the slowest read took {format_duration(mount.read_max_seconds)}"
    remedy = "Keep these files on a node-local disk or in memory, which costs that space on every node."
    if path.full or (operation == "read" and (mount.request_bytes or 0) >= LARGE_BYTES):
        cause = Cause.BANDWIDTH
    else:
        cause = Cause.METADATA if operation == "metadata" else Cause.LATENCY
    return Finding(
        cause.code, float(blocked.sum()), fraction, [], [node.host], [mount.mount], [evidence, *path.evidence], remedy
    )
