"""InfiniBand and RoCE ports, from /sys/class/infiniband (Linux ABI sysfs-class-infiniband).

RDMA traffic bypasses /proc/net/dev. The data counters count words of four bytes.
"""

import os
from pathlib import Path

from iostall.collect.procfs import read_optional

_FILES = {
    "rx_bytes": ("counters/port_rcv_data",),
    "tx_bytes": ("counters/port_xmit_data",),
    "discards": ("counters/port_xmit_discards", "hw_counters/out_of_buffer"),
    "retries": ("hw_counters/local_ack_timeout_err", "hw_counters/packet_seq_err", "hw_counters/roce_adp_retrans"),
    "ecn_marks": ("hw_counters/np_ecn_marked_roce_packets", "hw_counters/rp_cnp_handled"),
}


class Rdma:
    table = "rdma"
    columns = tuple(_FILES)

    def __init__(self, sys: Path) -> None:
        self._folder = sys / "class/infiniband"

    def read(self) -> dict[Path, tuple[int, ...]]:
        ports = [port for device in os.listdir(self._folder) for port in (self._folder / device).glob("ports/*")]
        return {port: tuple(_total(port, column) for column in _FILES) for port in ports}

    def describe(self, key: Path) -> dict[str, object]:
        gigabits = read_optional(key / "rate").partition(" ")[0]  # 400 Gb/sec (4X NDR)
        return {
            "name": f"{key.parents[1].name}/{key.name}",
            "bytes_per_second": float(gigabits) * 125e6 if gigabits.replace(".", "", 1).isdecimal() else None,
            "interface": read_optional(key / "gid_attrs/ndevs/0") or None,  # with RoCE, the same wire
            "counts_ecn": (key / _FILES["ecn_marks"][0]).exists(),
        }


def _total(port: Path, column: str) -> int:
    texts = (read_optional(port / name) for name in _FILES[column])
    return sum(int(text) for text in texts if text.isdecimal()) * (4 if column.endswith("_bytes") else 1)
