"""Which signals the metrics of node_exporter, dcgm-exporter and `iostall watch` stand for.

node_exporter has already converted to seconds and bytes. dcgm-exporter calls its PCIe rates counters.
"""

import ipaddress
import math
import re

from iostall.formats.saved import gpu_fields, meanings
from iostall.formats.saved.readings import Kind, Labels, Readings, Term
from iostall.formats.saved.sysstat import disk_labels

_WAYS = {"rx": ("receive", "received"), "tx": ("transmit", "transmitted")}
_NFS = "node_mountstats_nfs_operations"
_COUNTERS = {
    "node_pressure_io_waiting_seconds_total": "io pressure",
    "node_netstat_Tcp_OutSegs": "tcp OutSegs",
    "node_netstat_Tcp_RetransSegs": "tcp RetransSegs",
    "node_disk_reads_completed_total": "disk reads",
    "node_disk_writes_completed_total": "disk writes",
    "node_disk_read_bytes_total": "disk read bytes",
    "node_disk_written_bytes_total": "disk write bytes",
    "node_disk_read_time_seconds_total": "disk read time",
    "node_disk_write_time_seconds_total": "disk write time",
    "node_disk_io_time_seconds_total": "disk busy time",
    "node_disk_io_time_weighted_seconds_total": "disk queue time",
    **{
        f"node_network_{verbs[0]}_{theirs}_total": f"link {way} {ours}"
        for way, verbs in _WAYS.items()
        for theirs, ours in (("bytes", "bytes"), ("drop", "drops"), ("errs", "errors"))
    },
    **{f"node_infiniband_port_data_{verbs[1]}_bytes_total": f"rdma {way} bytes" for way, verbs in _WAYS.items()},
    f"{_NFS}_requests_total": "nfs operations",
    f"{_NFS}_transmissions_total": "nfs transmissions",
    f"{_NFS}_sent_bytes_total": "nfs bytes",
    f"{_NFS}_received_bytes_total": "nfs bytes",
    f"{_NFS}_response_time_seconds_total": "nfs rtt time",
    f"{_NFS}_queue_time_seconds_total": "nfs queue time",
}
_GAUGES = {
    "node_memory_Dirty_bytes": "memory_dirty_bytes",
    "node_network_mtu_bytes": "link_mtu_bytes",
    "node_network_speed_bytes": "link_capacity_bytes_per_second",
    "node_infiniband_rate_bytes_per_second": "link_capacity_bytes_per_second",
}
_CPU = "node_cpu_seconds_total"
_ETHTOOL = "node_ethtool_"
_HOST_LABELS = ("Hostname", "hostname", "host", "nodename", "instance")

KNOWN_METRICS = "|".join(
    [*_COUNTERS, *_GAUGES, _CPU, f"{_ETHTOOL}.*(pause|prio|discard|rdma).*", *gpu_fields.DCGM_METRICS, "iostall_.+"]
)


class Metric:
    """One series. It keeps its own name, beside any signal that it gives."""

    def __init__(self, name: str, labels: Labels, declared_type: str, host: str) -> None:
        self._name, self._labels, self._host = name, labels, _host(labels) or host
        self._signal_labels = _signal_labels(name, labels)
        self._terms = _terms(name, labels, self._signal_labels)
        is_counter = declared_type == "counter" or (
            declared_type != "gauge" and name.endswith(("_total", "_count", "_sum", "_bucket"))
        )
        is_counter = bool(self._terms) or (is_counter and name not in gpu_fields.DCGM_METRICS)
        self._kind: Kind = "counter" if is_counter else "level"

    def add(self, out: Readings, value: float | None) -> None:
        out.host = self._host
        if value and self._name.startswith("DCGM_") and gpu_fields.is_blank(value):
            value = None
        out.add(self._kind, self._name, value, self._labels, *self._terms)
        if value is None or not math.isfinite(value):
            return
        if self._name in _GAUGES and value >= 0:  # an unknown speed is negative
            out.add("level", _GAUGES[self._name], value, self._signal_labels)
        elif self._name in gpu_fields.DCGM_METRICS:
            gpu_fields.add_dcgm_metric(out, self._name, value, self._signal_labels)


def _host(labels: Labels) -> str:
    """An address on loopback names no host."""
    name = next((labels[label] for label in _HOST_LABELS if labels.get(label)), "")
    if "instance" in labels and not re.fullmatch(r"\d*|local|remote", labels.get("node", "")):  # or it is NUMA's
        name = labels["node"]
    host = re.sub(r"^\[(.*)\](?::\d+)?$|^([^:]*):\d+$", r"\1\2", name)
    try:
        return "" if ipaddress.ip_address(host).is_loopback else host
    except ValueError:
        return "" if host == "localhost" else host


def _signal_labels(name: str, labels: Labels) -> Labels:
    """Where the host is not known, the instance keeps two exporters' series apart."""
    device = labels.get("device", "")
    found = {"instance": labels["instance"]} if "instance" in labels and not _host(labels) else {}
    if name.startswith("node_disk_"):
        return found | disk_labels(device)
    if name.startswith(("node_network_", _ETHTOOL)):
        return found | {"interface": device}
    if name.startswith("node_infiniband_"):
        return found | {"interface": f"{device}/{labels.get('port', 1)}"}
    if name.startswith(_NFS):
        mount, operation = labels.get("mountpoint", labels.get("export", "")), labels.get("operation", "").lower()
        return found | {"mount": mount, "operation": operation, "transport": labels.get("protocol", "")}
    if name.startswith("DCGM_"):
        return found | {"gpu": "/".join(labels[label] for label in ("gpu", "GPU_I_ID") if label in labels)}
    return found


def _terms(name: str, labels: Labels, signal_labels: Labels) -> list[Term]:
    if name == _CPU:
        mode = labels.get("mode")
        return meanings.terms(f"cpu {mode if mode in ('idle', 'iowait') else 'busy'}", signal_labels)
    if name.startswith(_ETHTOOL):
        statistic = name.removeprefix(_ETHTOOL).replace("received", "rx").replace("transmitted", "tx")
        # Alone, a statistic cannot tell that it repeats others, as those of all priorities together do.
        repeats = re.fullmatch(r"[rt]x_(bytes|pfc_frames|pause_ctrl_phy|prio\d_(buf|cong)_discard)", statistic)
        return [] if repeats else meanings.nic_terms([statistic], signal_labels).get(statistic, [])
    return meanings.terms(_COUNTERS.get(name, ""), signal_labels)
