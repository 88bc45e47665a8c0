"""`iostall probe`, and its reading of fio."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from iostall.bench.probe import gpu
from iostall.bench.probe.evaluation import find_knee
from iostall.bench.probe.result import Point
from iostall.bench.requests import is_engine_limited
from iostall.errors import FormatError
from iostall.formats import fio
from iostall.recording.schema import State
from tests.running import JOBS, iostall, on_every_node, report
from tests.synthetic import FakePart

SMALL = ["--sizes", "64KiB", "--depths", "1,4", "--time", "0.2s", "--size", "8MiB", "--json", "-o", "rec"]
needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")


@pytest.mark.parametrize(
    ("rates", "depth"),
    [
        ([1, 2, 4, 8, 15, 28, 30, 30], 32),
        ([9, 10, 10, 11, 9, 10, 10, 10], 2),
        ([1, 2, 4, 8, 10, 9, 5, 3], 16),
        ([1, 2, 4, 8, 16, 32, 64, 128], None),
    ],
)
def test_the_knee(rates, depth):
    points = [Point("read", 4096, 1 << step, rate, 1, 1, 1, 0, False) for step, rate in enumerate(rates)]
    assert find_knee(points).depth == depth


@pytest.mark.parametrize("engine", ["built-in", pytest.param("fio", marks=needs_fio)])
def test_a_sweep_of_reads_and_writes(disk_path, engine):
    run = iostall("probe", disk_path, *SMALL, "--write", "--engine", engine)
    result = json.loads(run.stdout)
    assert (run.returncode, result["engine"], os.listdir(disk_path)) == (0, engine, [])
    assert [(p["operation"], p["depth"]) for p in result["points"]] == [
        (o, d) for o in ("read", "write") for d in (1, 4)
    ]
    assert all(p["bytes_per_second"] == pytest.approx(65536 * p["iops"], rel=0.02) for p in result["points"])
    assert report()["probe"]["points"] == result["points"]
    assert "64KiB writes" in iostall("report", "rec").stdout
    assert "probe.fio exists" in iostall("probe", disk_path, *SMALL).stderr


@needs_fio
def test_fio_runs_the_written_job_and_leaves_nothing(disk_path):
    iostall("probe", disk_path, *SMALL, check=True)
    jobs = fio.parse(subprocess.check_output(["fio", "--output-format=json", "rec/probe.fio"], text=True))
    assert [job.job for job in jobs][:2] == ["read-64k-depth1", "read-64k-depth4"]
    assert os.listdir(disk_path) == []


def test_like_adds_the_jobs_own_point(disk_path):
    part = FakePart(Path("job"))
    part.rank(wait=[0.001] * 50, blocked=0.05, on=(State.READ, part.mount()), request_bytes=16384, workers=3)
    part.finish()
    result = json.loads(iostall("probe", disk_path, *SMALL, "--like", "job").stdout)
    assert (16384, 3) in [(point["request_bytes"], point["depth"]) for point in result["points"]]
    assert any("keeps 3 reads of 16KiB in flight" in line for line in result["findings"])


def test_busy_clients_are_called_the_limit():
    busy, idle = ({"seconds": 1.0, "cpu_seconds": [share, share]} for share in (0.65, 0.2))
    assert (is_engine_limited([busy], 64), is_engine_limited([idle], 2), is_engine_limited([idle] * 4, 2)) == (
        True,
        False,
        True,
    )


def test_memory_is_not_storage():
    run = iostall("probe", "/dev/shm", *SMALL)
    assert (run.returncode, json.loads(run.stdout)["measurable"]) == (3, False)


def test_the_network_test_finds_a_switch_with_a_smaller_mtu(make_lab):
    lab = make_lab(3, rate="50mbit")
    for node in lab.nodes[1:]:
        node.run("ip", "link", "set", "eth0", "mtu", 9000)
    result = json.loads(on_every_node(lab, "probe", lab.shared, *SMALL)[0].stdout)
    links = {(link["source"], link["destination"]): link for link in result["network"]}
    assert set(links) == {("node0", "node1"), ("node1", "node2"), ("node2", "node0")}
    assert all(0 < link["bytes_per_second"] < 7e6 and link["round_trip_p50_seconds"] for link in links.values())
    jumbo = links["node1", "node2"]
    assert (jumbo["host_mtu_bytes"], jumbo["path_mtu_bytes"]) == (9000, pytest.approx(1500, abs=4))  # a VLAN tag's room
    assert sum("MTU mismatch" in line for line in result["findings"]) == 2


@pytest.mark.parametrize("driver", ["loaded", ""])
def test_gpu_reads_are_called_direct_only_with_the_driver(monkeypatch, driver):
    Path("file").write_bytes(bytes(4096))
    monkeypatch.setenv("PYTHONPATH", str(JOBS / "simulated_gds"))
    monkeypatch.setenv("SIMULATED_DRIVER", driver)
    monkeypatch.setattr(sys, "path", [str(JOBS / "simulated_gds"), *sys.path])
    found = gpu.measure(["file"])
    assert found["pinned_bytes_per_second"] > found["pageable_bytes_per_second"]
    assert found["bounce_bytes_per_second"] > 0
    assert ("direct_bytes_per_second" in found, "nvidia-fs" in found.get("problem", "")) == (bool(driver), not driver)


def test_fio_errors_and_torn_output():
    side = {"io_bytes": 8, "bw": 2, "iops": 1, "clat_ns": {"percentile": {"50.000000": 3000}}}
    text = json.dumps({"jobs": [{"jobname": "a", "error": 0, "read": side, "write": {"io_bytes": 0}}]})
    assert fio.parse(f"note: queue depth is capped\r\n{text}") == [fio.Direction("a", "read", 2048, 1, 3e-6, None)]
    for wrong, message in (
        (text.replace('"error": 0', '"error": 28'), "No space"),
        (text[:50], "cut off"),
        ("", "empty"),
    ):
        with pytest.raises(FormatError, match=message):
            fio.parse(wrong)


def test_real_fio_output(samples):
    old = fio.parse((samples / "fio/fio2.1.4.json").read_text())[0]
    assert (old.operation, old.bytes_per_second, old.p99_seconds) == ("write", 68118 * 1024, pytest.approx(0.823296))
    new = fio.parse((samples / "fio/fio3.16_randrw_nvme.json").read_text())[0]
    assert (new.bytes_per_second, new.p50_seconds) == (348743777, pytest.approx(0.001417216))
    with pytest.raises(FormatError, match="err=84"):
        fio.parse((samples / "fio/errors_only.txt").read_text())
