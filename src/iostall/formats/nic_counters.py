"""What a NIC's statistics mean, by the names that `ethtool -S` lists.

    rx_prio3_pause: 696
    rx_prio3_pause_duration: 608

Names are the driver's own (Linux networking/device_drivers/ethernet/mellanox/mlx5/counters.rst). Durations
are in microseconds. Received pauses are the network telling this host to stop sending.
"""

from collections.abc import Sequence
from dataclasses import dataclass

# The signal that each counter's rise per second gives, and the factor to that signal's unit.
SIGNALS = {
    "pause_frames": ("link_pauses_per_second", 1.0),
    "pause_us": ("link_paused_fraction", 1e-6),
    "discards": ("link_drops_per_second", 1.0),
    "priority_discards": ("link_drops_per_second", 1.0),  # the same packets again
    "marked_packets": ("link_ecn_marks_per_second", 1.0),
    "errors": ("link_errors_per_second", 1.0),
    "oversize_packets": ("link_oversize_packets_per_second", 1.0),
    "priority_bytes": ("link_bytes_per_second", 1.0),
    "rdma_bytes": ("rdma_bytes_per_second", 1.0),
}

# W is the direction and P the priority.
_NAMES = {
    "pause_frames": (
        "W_prioP_pause W_global_pause W_pause_prio_P"  # mlx5, mlx4
        " W_pfc_ena_frames_priP W_pause_frames"  # bnxt
        " W_priority_P_xoff.nic link_xoff_W.nic port.link_xoff_W W_flow_control_xoff"  # Intel
    ),
    "pause_us": "W_prioP_pause_duration W_global_pause_duration pfc_priP_W_duration_us",
    "discards": "W_discards_phy W_out_of_buffer W_missed_errors W_total_discard_pkts",
    "priority_discards": "W_prioP_discards",
    "marked_packets": "W_prioP_marked",
    "errors": "W_crc_errors W_crc_errors_phy W_crc_errors.nic W_symbol_err_phy",
    "oversize_packets": "W_oversize_pkts_phy W_long_length_errors",
    "priority_bytes": "W_prioP_bytes",
    "rdma_bytes": "W_vport_rdma_unicast_bytes W_vport_rdma_multicast_bytes",
}
# These count the same events again, so they serve only where a driver has none of the above.
_SUBSTITUTES = {
    "pause_frames": "W_pfc_frames W_pause_ctrl_phy",
    "priority_discards": "W_prioP_buf_discard W_prioP_cong_discard",
}


@dataclass(frozen=True)
class Meaning:
    counter: str  # a key of SIGNALS
    direction: str  # rx or tx
    priority: int | None  # None for the whole port


def select(names: Sequence[str]) -> dict[Meaning, list[int]]:
    """The positions of the statistics that add up to each counter. A driver may have none."""
    found = _match(names, _NAMES)
    covered = {(meaning.counter, meaning.direction) for meaning in found}
    for meaning, positions in _match(names, _SUBSTITUTES).items():
        if (meaning.counter, meaning.direction) not in covered:
            found[meaning] = positions
    return found


def _expand(templates: dict[str, str]) -> dict[str, Meaning]:
    """The meaning of every statistic name that the templates can spell."""
    meanings = {}
    for counter, words in templates.items():
        for template in words.split():
            priorities = range(8) if "P" in template else [None]
            for direction in ("rx", "tx"):
                for priority in priorities:
                    name = template.replace("W", direction).replace("P", str(priority))
                    meanings[name] = Meaning(counter, direction, priority)
    return meanings


def _match(names: Sequence[str], templates: dict[str, str]) -> dict[Meaning, list[int]]:
    meanings = _expand(templates)
    found: dict[Meaning, list[int]] = {}
    for position, name in enumerate(names):
        if name in meanings:
            found.setdefault(meanings[name], []).append(position)
    return found
