"""What `watch --listen` serves, and what deploy/ does with it."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from iostall.collect.host.reader import Reading
from iostall.collect.host.sampler import host_sources
from iostall.collect.host.source import measures
from iostall.formats import nic_counters
from iostall.watch.metrics import hosts
from iostall.watch.metrics.catalogue import GROUPS
from tests.support.device_outputs import DRIVER, NFS
from tests.support.hosts import PROC, SYS, install, write
from tests.support.running import IOSTALL, ROOT, RUN, iostall, python, wait_for
from tests.support.scraping import DEPLOY, dashboard_queries, exposed, scrape, values


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        (pytest.fail if os.environ.get("IOSTALL_REQUIRE_LAB") else pytest.skip)("promtool is not installed")
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_node_with_every_kind_of_hardware(serve, monkeypatch):
    mounts = NFS.encode().replace(b"mounted on /", b'mounted on /"\xff\\012')
    write(PROC, {"self/mountstats": "", "driver/nvidia-fs/stats": DRIVER.format(1), "net/dev": f"eth0: 7{' 0' * 15}"})
    (PROC / "self/mountstats").write_bytes(mounts)
    write(PROC, {"diskstats": "259 0 nvme0n1 10 0 8 1500 0 0 0 0 2 0 0\n259 1 nvme0n1p1 10 0 8 1500 0 0 0 0 2 0 0\n"})
    stats = "snapshot_time 1.0\nost_read 4 samples [usecs] 1 9 2000 0\n"
    write(PROC / "fs/lustre/osc/fs-OST000a-osc-ffff88105db50000", {"stats": stats})
    write(SYS / "dev/block", {"259:0/queue/rotational": 0, "259:1/partition": 1})
    write(SYS / "class/infiniband/mlx5_0/ports/1", {"counters/port_rcv_data": 100, "rate": "400 Gb/sec"})
    write(SYS / "class/nvme/nvme0", {"state": "connecting", "transport": "tcp", "nvme0n1/inflight": "3 1"})
    write(SYS, {"module/amdgpu/version": "", "class/net/eth0/mtu": 9000})
    install(monkeypatch, "amd-smi", json.dumps([{"gpu": 0, "usage": {"gfx_activity": {"value": 97, "unit": "%"}}}]))
    url = serve()
    assert url.startswith("http://127.0.0.1:")
    slow = ("gpu_busy_ratio", "rdma_rx_bytes_total", "lustre_requests_total", "nvme_paths", "gds_operations_total")
    text = wait_for(lambda: (text := scrape(url)) and all(values(text, name) for name in slow) and text)
    promtool("check", "metrics", text=text)
    assert values(text, "disk_read_bytes_total") == values(text, "disk_read_bytes_total", medium="flash") == [4096]
    assert values(text, "disk_read_seconds_total", device="nvme0n1") == [1.5]
    assert values(text, "nfs_round_trip_seconds_total", operation="read") == [0.007]
    assert values(text, "lustre_wait_seconds_total", target="OST000a", operation="read") == [0.002]
    assert (values(text, "rdma_rx_bytes_total"), values(text, "rdma_capacity_bytes_per_second")) == ([400], [50e9])
    assert values(text, "rdma_retries_total") == []
    assert (values(text, "gpu_busy_ratio", gpu="0"), values(text, "nvme_paths_down")) == ([0.97], [1])
    assert values(text, "interface_mtu_bytes", interface="eth0") == [9000]
    for source, status in (("gpus", "absent"), ("tcp", "unavailable"), ("nvme_queues", "needs_root")):
        assert values(text, "source_status", source=source, status=status) == [1]


def test_every_column_has_a_well_formed_metric():
    samples = []
    for source in host_sources(PROC, SYS):
        row = (1,) * len(source.columns)
        about = {"name": "x", **dict.fromkeys(GROUPS[source.table].labels, "y"), "cpus": 1, "mtu": 1}
        kinds = [{"counter": name} for name in nic_counters.SIGNALS] if source.table == "nics" else [{}]
        things = {number: {**about, **kind, "bytes_per_second": 1} for number, kind in enumerate(kinds)}
        for measure in (measure for thing in things.values() for measure in measures(source, thing, row)):
            assert GROUPS[source.table].families[measure.name].name.endswith("_total") != measure.is_gauge, measure
        samples += hosts.host_samples(Reading(source, "collected", "", 0, dict.fromkeys(things, row), things))
    assert {one.name for one in hosts.FAMILIES} - {one.family.name for one in samples} == {"source_left_out_things"}
    promtool("check", "metrics", text=exposed(samples))


def test_the_stalls_of_a_traced_job_and_the_agent_are_served(own_agent):
    loop = """
import sys, time, iostall
for _ in iostall.iterate(time.sleep(0.012) for _ in range(10)):
    iostall.step()
with iostall.span("checkpoint"):
    time.sleep(0.05)
sys.stdin.read()
"""
    run = {"run": f"{os.getpid()}.3"}
    environment = {**os.environ, "SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "3", "RANK": "5", "WORLD_SIZE": "8"}
    write(".", {"step-7/weights": "x"})
    with subprocess.Popen([*RUN, *python(loop)], stdin=subprocess.PIPE, env=environment) as traced:
        assert iostall("checkpoint", "push", "step-7", "shared").returncode == 0
        with subprocess.Popen([*IOSTALL, "watch", "--listen", "0"], stdout=-1, stderr=-1, text=True) as watcher:
            try:
                url = watcher.stderr.readline().split()[-1]
                wanted = (("job_checkpoint_seconds_total", run), ("checkpoint_status_readable", {}))
                text = wait_for(lambda: (t := scrape(url)) and all(any(values(t, n, **of)) for n, of in wanted) and t)
                traced.communicate()
                wait_for(lambda: not values(scrape(url), "job_steps_total", **run))
            finally:
                watcher.send_signal(signal.SIGTERM)
            assert (watcher.communicate(), watcher.returncode) == (("", ""), 0)
    promtool("check", "metrics", text=text)
    assert values(text, "job_steps_total", **run, rank="5") == [10]
    assert values(text, "job_loader_wait_seconds_sum", **run)[0] >= 0.12
    buckets = values(text, "job_loader_wait_seconds_bucket", **run)
    assert buckets[-1] - buckets[1] >= 10  # each took over 10 ms
    assert values(text, "job_last_step_timestamp_seconds", **run) == [pytest.approx(time.time(), abs=120)]
    assert values(text, "checkpoint_durable_timestamp_seconds") == [pytest.approx(time.time(), abs=120)]
    assert values(text, "checkpoint_queued_checkpoints") == [0]


def test_the_alert_rules_pass_their_tests_and_each_has_one():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yml")
    alerts = re.findall(r"- alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', (DEPLOY / "prometheus/alerts_test.yml").read_text()))
    assert set(alerts) == set(re.findall(r"`(Iostall\w+)`", (ROOT / "docs/deployment.md").read_text()))


def test_the_dashboards_queries_parse():
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in dashboard_queries()]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    Path("rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", "rules.yml")
