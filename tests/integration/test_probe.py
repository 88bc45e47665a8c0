"""`iostall probe`, and its reading of fio."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from iostall.bench.probe import gpu
from iostall.formats import fio
from iostall.recording.schema import State
from tests.support.probing import SMALL
from tests.support.running import JOBS, iostall, report
from tests.support.synthetic import FakePart

needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")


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


def test_memory_is_not_storage():
    run = iostall("probe", "/dev/shm", *SMALL)
    assert (run.returncode, json.loads(run.stdout)["measurable"]) == (3, False)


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
