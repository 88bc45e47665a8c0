"""Telemetry as dashboards, switches and storage servers export it."""

import json

import pytest

from iostall.errors import IostallError
from iostall.importers.mapping import parse_mapping
from tests.support.importing import NOON, imported, mean, named, noted, series
from tests.support.synthetic import WALL
from tests.support.synthetic_counters import STORM, job, result, said


def table(header, *rows):
    """Each row is a second after noon, and the other cells."""
    return "\n".join([f"time,{header}", *(f"{NOON + second},{cells}" for second, cells in rows)]) + "\n"


def mapped(content, *mappings, **options):
    return imported(content, mappings=dict(map(parse_mapping, mappings)), **options)


def notes():
    return {note.check: note.evidence for note in result().notes}


def matrix(labels, **rates):
    results = [
        {"metric": {"__name__": name, **labels}, "values": [[NOON + s, str(rate * s)] for s in (0, 15, 30)]}
        for name, rate in rates.items()
    ]
    return json.dumps({"data": {"resultType": "matrix", "result": results}})


def test_a_number_is_a_label_only_if_it_tells_rows_apart():
    assert mean(imported(table("queue", (0, 3), (1, 9))), "queue") == 6
    assert mean(imported(table("queue,iops", (0, "3,1"), (1, "9,1"))), "queue") == 6
    file = imported(table("ost,latency", (0, "0,3"), (0, "1,100"), (1, "0,3"), (1, "1,120")))
    assert (mean(file, "latency", ost="0"), mean(file, "latency", ost="1")) == (3, 110)
    assert mean(imported(table("latency,ost", (0, "3,0"), (0, "95,1"))), "latency", ost="1") == 95


def test_values_that_share_a_time_are_not_dropped_silently():
    assert noted(imported(table("latency", (0, 3), (0, 100), (1, 3))), "different values at one time")
    assert not imported(table("latency", (0, 3), (0, 3), (1, 4))).notes


def test_a_count_of_bytes_is_not_taken_for_the_time():
    file = imported("bytes,t\n1500000000,2026-03-14T12:00:00Z\n1600000000,2026-03-14T12:00:01Z\n")
    assert (file.end_unix_seconds, mean(file, "bytes")) == (NOON + 1, 1.55e9)


def test_a_column_of_metrics_names_the_values():
    file = imported(table("metric,value", (0, "depth,3"), (0, "p99,1"), (1, "depth,9"), (1, "p99,4")))
    assert (mean(file, "depth"), mean(file, "p99")) == (6, 2.5)


def test_cells_in_changing_units():
    content = table("read,p99", (0, "900 MB/s,800 µs"), (1, "1.1 GB/s,1.2 ms"))
    file = mapped(content, "read=target_bytes_per_second", "p99=target_tail_latency_seconds")
    assert mean(file, "target_bytes_per_second") == 1e9
    assert mean(file, "target_tail_latency_seconds") == pytest.approx(0.001)
    with pytest.raises(IostallError, match="mixes the units"):
        imported(table("read", (0, "9 MB/s"), (1, "1 ms")))


@pytest.mark.parametrize(
    ("mapping", "scale"),
    [
        ("lat_usec=target_latency_seconds", 1e-6),
        ("lat_ns=target_latency_seconds", 1e-9),
        ("read_MBps=target_bytes_per_second", 1e6),
        ("read_MiB_s=target_bytes_per_second", 1 << 20),
        ("rx_Gbps=link_bytes_per_second", 125e6),
        ("util_pct=gpu_busy_fraction", 0.01),
        ("paused_us_total=link_paused_fraction", 1e-6),
    ],
)
def test_a_unit_at_the_end_of_a_name(mapping, scale):
    assert parse_mapping(mapping)[1].scale == pytest.approx(scale)


def test_what_may_be_bits_or_percent_is_asked_about():
    with pytest.raises(IostallError, match="ambiguous"):
        parse_mapping("read_mbps=target_bytes_per_second")
    with pytest.raises(IostallError, match="percentages"):
        mapped(table("util", (0, 98), (1, 3)), "util=gpu_busy_fraction")


def test_a_running_total_is_not_taken_for_a_rate():
    rows = [(second, f"Eth1,{5000 + second},{second * 2000 if second != 4 else ''}") for second in range(9)]
    content = table("port,pauses,paused_us", *rows)
    with pytest.raises(IostallError, match="only ever rises"):
        mapped(content, "pauses=link_pauses_per_second")
    file = mapped(content, "pauses=link_pauses_per_second:total", "paused_us=link_paused_fraction:total")
    assert mean(file, "link_pauses_per_second", interface="Eth1") == 1
    assert mean(file, "link_paused_fraction", interface="Eth1") == pytest.approx(0.002)
    assert mean(mapped(content, "pauses=link_pauses_per_second:1"), "link_pauses_per_second") == 5004


@pytest.mark.parametrize("label", ["volume", "export"])
def test_each_queue_is_held_against_its_own_latency(label):
    rows = [(s, cells) for s in range(30) for cells in ("a,3,1.1", "b,90,45.5" if 10 < s < 20 else "b,3,1.5")]
    mappings = ("depth=target_queue_requests", "p99_ms=target_tail_latency_seconds")
    mapped(table(f"{label},depth,p99_ms", *rows), *mappings, into="rec")
    assert "target b rose from 3 to 90, and its tail latency from 1.5 ms to 45.5 ms" in notes()["target.queue"]


def test_a_switchs_table_is_not_the_hosts():
    job()
    rows = [f"{WALL + second},Eth1/1,{0.4 * paused}" for second, paused in enumerate(STORM, 1)]
    content = "\n".join(["time,port,paused", *rows, ""])
    assert not mapped(content, "paused=link_paused_fraction", into="rec", labels={"role": "switch"}).notes
    assert "switch port Eth1/1 was paused for 40%" in said(result())


def test_one_slow_ost_is_not_blamed_on_a_neighbour():
    job("lustre")
    rows = [
        f"{WALL + second},scratch,OST000{ost},100,{0.05 if slow and ost == 2 else 0.001}"
        for second, slow in enumerate(STORM, 1)
        for ost in range(4)
    ]
    imported("\n".join(["time,filesystem,target,lustre_requests_per_second,lustre_wait_seconds", *rows]), into="rec")
    top = result().findings[0]
    assert (top.cause, "lfs getstripe" in top.remedy) == ("storage.latency", True)
    assert "scratch-OST0002" in top.evidence[0]


def test_a_switch_by_snmp_and_roce_by_node_exporter():
    file = imported(matrix({"instance": "leaf1", "ifName": "Eth1/1"}, ifHCInOctets=1000, ifOutDiscards=200))
    assert mean(file, "link_bytes_per_second", interface="Eth1/1", role="switch", direction="rx") == 1000
    assert mean(file, "link_drops_per_second", direction="tx") == 200
    rates = {"np_ecn_marked_roce_packets_received": 7, "local_ack_timeout_errors": 2, "packet_sequence_errors": 3}
    file = imported(matrix({"device": "mlx5_0"}, **{f"node_infiniband_{n}_total": r for n, r in rates.items()}))
    assert (mean(file, "link_ecn_marks_per_second"), mean(file, "rdma_retries_per_second")) == (7, 5)


def test_an_rdma_port_joins_its_interface():
    pauses = "".join(f"{NOON + s}\nNIC statistics:\n rx_prio3_pause_duration: {s * 300_000}\n" for s in range(9))
    port = "".join(f"{NOON + s}\nlink mlx5_0/1 np_ecn_marked_roce_packets 0 packet_seq_err 0\n" for s in range(9))
    imported(pauses, port, into="rec", labels={"interface": "eth0"})
    assert list(notes()) == ["link.pauses_without_ecn"]


def test_sar_tells_a_links_speed():
    file = imported(
        "Linux 5.15 (n1) \t2026-03-14 \t_x86_64_\t(8 CPU)\n\n12:00:00 IFACE rxpck/s rxkB/s txkB/s %ifutil\n"
        "12:00:01 ens1 9.00 50000.00 1.00 1.64\n12:00:01 ens2 9.00 400.00 1.00 0.01\n"
    )
    assert [(one.labels, one.mean) for one in named(file, "link_capacity_bytes_per_second")] == [
        ({"interface": "ens1"}, 25e9 / 8)
    ]


def test_eos_queues_are_kept_apart():
    file = imported("Port TxQ Counter/pkts Drop/pkts\n------- ---- ------------ ---\nEt1 UC0 5 0\nEt1 UC3 1000 19\n")
    assert (mean(file, "tx_discards", queue="UC0"), mean(file, "tx_discards", queue="UC3")) == (0, 19)


def test_nxos_pauses_by_priority():
    file = imported(
        "Ethernet1/1\n    Total Rx PFC Frames: 12\n    -----\n        |  Priority0  |  Priority1  |\n    -----\n"
        "    Rx  |0            |12\n    -----\n    Tx  |3            |0\n"
    )
    assert (mean(file, "rx_pfc", priority="1"), mean(file, "tx_pfc", priority="0")) == (12, 3)


def test_nvidia_smi_as_it_prints_by_default():
    file = imported(
        "Sat Mar 14 12:00:00 2026\n| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4 |\n"
        "|   1  NVIDIA H100 80GB HBM3   On  |   00000000:18:00.0 Off |                    0 |\n"
        "| N/A   61C    P0     612W /  700W |   71234MiB /  81559MiB |     97%      Default |\n"
    )
    assert (file.end_unix_seconds, series(file, "gpu_busy_fraction", gpu="1").mean) == (NOON, 0.97)
    assert (mean(file, "gpu_memory_bytes"), mean(file, "gpu_power_watts")) == (71234 << 20, 612)


def test_throttle_reasons_alone():
    file = imported("timestamp, index, clocks_throttle_reasons.active\n2026/03/14 12:00:00.123, 0, 0x00000020\n")
    assert mean(file, "gpu_throttled_fraction", reason="thermal") == 1
