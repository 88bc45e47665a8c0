"""The Checkpointer's own connections between ranks, in jobs that have not configured gloo."""

import json
import os
import subprocess

import pytest

from tests.support.running import PIPES, job


@pytest.mark.parametrize("mesh", ["full", "lazy"])
def test_many_ranks_connect_under_a_low_limit_on_open_files(mesh):
    run = subprocess.run(
        job("connecting", 8, mesh), env={**os.environ, "MASTER_ADDR": "127.0.0.1"}, **PIPES, timeout=120
    )
    assert run.returncode == 0, run.stderr
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert [report["ranks"] for report in reports] == [list(range(8))] * 8
    sockets = min(report["sockets"] for report in reports)
    assert (sockets < 7) == (mesh == "lazy")
