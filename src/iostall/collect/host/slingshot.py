"""HPE Slingshot NICs, from /sys/class/cxi/cxiN/device/telemetry (shs-cxi-driver, cass_telem.c).

    1234@1700000000.123456789

Each file holds a count and the time at which it was taken. Pauses are in cycles of a 1 GHz clock.
"""

from pathlib import Path

from iostall.collect.host.source import AbsentError, Source, UnavailableError, Values, known_sum
from iostall.system.procfs import KernelFile, listed

_Key = tuple[str, str, int | None]  # device, direction, traffic class
_FILES: dict[tuple[str, int | None], dict[str, str]] = {
    ("rx", None): {"bytes": "hni_sts_rx_ok_octets", "pause_ns": "hni_rx_paused_std"},
    ("tx", None): {"bytes": "hni_sts_tx_ok_octets", "retries": "pct_spt_timeouts pct_sct_timeouts"},
    **{
        ("rx", n): {
            "packets": f"hni_pkts_recv_by_tc_{n}",
            "pause_frames": f"hni_pause_recv_{n}",
            "pause_ns": f"hni_rx_paused_{n}",
            "discards": f"hni_discard_cntr_{n}",
        }
        for n in range(8)
    },
    **{
        ("tx", n): {
            "packets": f"hni_pkts_sent_by_tc_{n}",
            "pause_frames": f"hni_pause_xoff_sent_{n}",
            "pause_ns": f"hni_tx_paused_{n}",
        }
        for n in range(8)
    },
}


class Slingshot(Source):
    table = "slingshot"
    columns = ("bytes", "packets", "pause_frames", "pause_ns", "discards", "retries")
    period_seconds = 2.0

    def __init__(self, sys: Path) -> None:
        self._folder = sys / "class/cxi"

    def read(self) -> dict[_Key, Values]:
        devices = listed(self._folder)
        if not devices:
            raise AbsentError("no Slingshot NIC")
        readings: dict[_Key, Values] = {}
        for device in devices:
            folder = f"{self._folder}/{device}/device/telemetry"
            for (direction, priority), files in _FILES.items():
                names = (files.get(column, "").split() for column in self.columns)
                values = tuple(known_sum(_count(f"{folder}/{name}") for name in summed) for summed in names)
                if any(value is not None for value in values):
                    readings[device, direction, priority] = values
        if not readings:
            raise UnavailableError("the cxi driver shows no telemetry")
        return readings

    def describe(self, key: _Key) -> dict[str, object]:
        device, direction, priority = key
        interface = next(iter(listed(self._folder / device / "device/net")), None)
        return {"name": device, "interface": interface, "direction": direction, "priority": priority}


def _count(path: str) -> int | None:
    try:
        count = KernelFile(path).head().partition("@")[0].strip()
    except FileNotFoundError:
        return None
    return int(count) if count.isdecimal() else None
