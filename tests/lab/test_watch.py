"""`iostall watch` on a process, a node and a Slurm job, and its live view."""

import json
import os
import subprocess

import pytest

import lab as lab_package
from tests.support.running import IOSTALL, PIPES, job, outcome, python, report


@pytest.fixture(scope="module")
def slow():
    if reason := lab_package.unavailable():
        (pytest.fail if os.environ.get("IOSTALL_REQUIRE_LAB") else pytest.skip)(reason)
    with lab_package.Lab(1, latency_seconds=0.004) as lab:
        (lab.export / "data").write_bytes(os.urandom(4 << 20))
        yield lab


def watch_untraced(lab, how, *options, program=IOSTALL):
    untraced = lab.nodes[0].start(*job("untraced", how, lab.shared / "data"), stdout=subprocess.PIPE)
    try:
        untraced.stdout.readline()
        result = outcome(
            lab.nodes[0].start(*program, "watch", "--pid", untraced.pid, "--duration", 2, *options, **PIPES)
        )
    finally:
        untraced.kill()
    assert result.returncode == 0, result.stderr
    return result


def test_the_slow_mount_of_an_untraced_job_is_named(slow):
    lines = watch_untraced(slow, "read", "-o", "rec").stdout.splitlines()
    assert f"threads blocked in read on {slow.shared}" in lines[0]
    assert any(one.startswith(f"Verdict   storage.latency on {slow.shared}") for one in lines)
    assert any(one.startswith("Cause 1") and "node0" in one for one in lines)
    assert (report()["verdict"]["storage"], report()["findings"][0]["hosts"]) == (True, ["node0"])


def test_storage_is_not_blamed_for_decoding(slow):
    result = json.loads(watch_untraced(slow, "decode", "--json").stdout)
    assert not result["verdict"]["storage"]
    assert not [finding for finding in result["findings"] if finding["mounts"]]


def test_without_system_calls_it_falls_back_and_says_so(slow):
    blind = python("from iostall.collect.threads.syscalls import TABLES; TABLES.clear(); import iostall.__main__")
    done = watch_untraced(slow, "read", "--json", program=blind)
    result = json.loads(done.stdout)
    assert (result["verdict"]["storage"], result["verdict"]["mount"]) == (True, str(slow.shared))
    assert "wchan" in done.stderr
    assert any("wchan" in gap for gap in result["missing"])
