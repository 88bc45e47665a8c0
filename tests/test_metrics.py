"""What `watch --listen` serves, and what deploy/ does with it."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from iostall.collect.host.reader import Reading
from iostall.collect.host.sampler import host_sources
from iostall.collect.host.source import measures
from iostall.errors import IostallError
from iostall.formats import nic_counters
from iostall.recording import schema
from iostall.watch.metrics import agents, hosts, poller, server, stalls
from iostall.watch.metrics.catalogue import GROUPS
from iostall.watch.metrics.samples import as_metrics
from iostall.watch.metrics.spools import TracedJobs
from tests.hosts import PROC, SYS, install, write
from tests.running import IOSTALL, ROOT, RUN, iostall, python, wait_for
from tests.test_device_formats import DRIVER, NFS

FAMILIES = {f"iostall_{one.name}": one for one in (*hosts.FAMILIES, *stalls.FAMILIES, *agents.FAMILIES, server.BUILD)}
DEPLOY = ROOT / "deploy"


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        (pytest.fail if os.environ.get("IOSTALL_REQUIRE_LAB") else pytest.skip)("promtool is not installed")
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def scrape(url):
    with contextlib.closing(http.client.HTTPConnection(url.split("/")[2], timeout=30)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def values(text, name, /, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return [one.value for one in samples if one.name == f"iostall_{name}" and one.labels.items() >= labels.items()]


def exposed(samples):
    class Fixed:
        def collect(self):
            return as_metrics(samples)

    return generate_latest(Fixed()).decode()


@pytest.fixture
def serve(own_agent):
    with contextlib.ExitStack() as stack:

        def start(address="0"):
            one = stack.enter_context(contextlib.closing(server.MetricsServer(address, PROC, SYS)))
            one.start()
            return one.url

        yield start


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


def test_a_source_that_hangs_holds_up_neither_the_scrape_nor_the_others(serve):
    write(PROC, {"net/dev": f"eth0: 7{' 0' * 15}"})
    os.mkfifo(PROC / "diskstats")  # opening it waits for a writer
    try:
        url = serve()
        text = wait_for(lambda: values(text := scrape(url), "interface_rx_bytes_total") == [7] and text)
        assert values(text, "source_status", source="disks", status="collected") in ([], [0])
    finally:
        os.close(os.open(PROC / "diskstats", os.O_WRONLY))


def test_a_stuck_poller_fails_on_one_thread_and_recovers(monkeypatch):
    monkeypatch.setattr(poller, "_PATIENCE_SECONDS", 0.01)
    release, calls = threading.Event(), []
    stuck = poller.Poller("jobs", lambda: [] * release.wait(calls.append(1)), rest_seconds=60, good_for_seconds=0)

    def has(status):
        stuck.wake()
        return values(exposed(stuck.samples()), "source_status", status=status) == [1]

    assert all(has("failed") for _ in range(3))
    release.set()
    wait_for(lambda: has("collected"))
    assert calls == [1]


def test_addresses(serve):
    found = [server.parse_address(text) for text in ("9747", ":9747", "0.0.0.0:1", "[::1]:2", "node7:3")]
    assert found == [("127.0.0.1", 9747), ("127.0.0.1", 9747), ("0.0.0.0", 1), ("::1", 2), ("node7", 3)]
    taken = serve().split("/")[2]
    with pytest.raises(IostallError, match=f"cannot listen on {taken}: Address already in use"):
        serve(taken)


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


def test_a_spool_is_read_in_whole_rows_and_only_from_plain_files():
    def row(seconds):
        return struct.pack(schema.struct_format(schema.THREADS), 0, 1, seconds, 0, 0, 0, 0, 1, 0, 0, schema.State.READ)

    part = Path("iostall-a/part").absolute()
    records = [{"type": "mount", "id": 1, "point": "/data"}, {"type": "hung", "tid": 4, "target": 1, "ended": False}]
    journal = "".join(json.dumps(record) + "\n" for record in records) + '{"type": "hu'
    write(part, {"manifest.json": '{"job": {}, "wall_ns": 0, "monotonic_ns": 0}', "journal.jsonl": journal})
    write(PROC, {"7/comm": "iostall-record", "7/fd/0": ""})
    (PROC / "7/fd/5").symlink_to(part)
    jobs, rows = TracedJobs(PROC), row(2) + row(3)
    for size, seconds in ((len(rows) - 5, 2), (len(rows), 5), (len(rows), 5)):
        (part / "threads-0.bin").write_bytes(rows[:size])
        text = exposed(jobs.read())
        assert values(text, "job_storage_blocked_seconds_total", run="pid7", mount="/data") == [seconds]
    assert values(text, "job_hung_requests") == [1]
    Path("elsewhere").write_bytes(row(100))
    (part / "threads-1.bin").symlink_to(Path("elsewhere").absolute())
    assert values(exposed(jobs.read()), "job_storage_blocked_seconds_total") == [5]


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/iostall.json").read_text())["panels"]
    return [target for panel in panels for target in panel.get("targets", ())]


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


def test_queries_use_metrics_and_labels_that_exist():
    labels = {
        "iostall_" + one.name: {group.name_label, *group.labels}
        for group in GROUPS.values()
        for one in group.families.values()
    }
    texts = [(DEPLOY / f"prometheus/{name}.yml").read_text() for name in ("alerts", "alerts_test")]
    text = "\n".join([*texts, *(target["expr"] for target in dashboard_queries())])
    selectors = re.findall(r"(rate\(|increase\()?\b(iostall_\w+)(\{[^}]*\})?", text)
    assert len(selectors) > 100
    for function, name, matchers in selectors:
        family = FAMILIES.get(name) or FAMILIES[re.sub("_(sum|bucket)$", "", name)]
        assert not function or name.endswith("_total") or family.is_histogram, name
        if name in labels:
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels[name] | {"instance"}, name


def test_the_docs_list_every_metric():
    documented = set()
    for line in (ROOT / "docs/watch.md").read_text().splitlines():
        words = re.findall(r"`(\w+)`", line)
        prefix = next((word for word in words if word.endswith("_")), "")
        documented |= {f"iostall_{prefix}{word}" for word in words}
    assert set(FAMILIES) - documented == set()
