"""Picks the congestion counters from a NIC's statistics, as `ethtool -S` lists them.

    rx_prio3_pause: 696
    rx_prio3_pause_duration: 608

Names are the driver's own (Linux networking/device_drivers/ethernet/mellanox/mlx5/counters.rst). Durations
are in microseconds. Received pauses are the network telling this host to stop sending.
"""

import re
from collections.abc import Sequence

_PATTERNS = {
    "pause_frames": (
        r"[rt]x_(prio\d|global)_pause|[rt]x_pfc_frames|[rt]x_flow_control_xoff"
        r"|[rt]x_priority_\d_xoff\.nic|link_xoff_[rt]x\.nic"
    ),
    "pause_us": r"[rt]x_(prio\d|global)_pause_duration",
    "discards": r"[rt]x_discards_phy|rx_out_of_buffer|rx_missed_errors",
}


COLUMNS = tuple(_PATTERNS)


def positions(names: Sequence[str], column: str) -> list[int]:
    """Of the statistics that add up to one column. A driver may have none."""
    return [index for index, name in enumerate(names) if re.fullmatch(_PATTERNS[column], name)]
