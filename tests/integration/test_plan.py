"""The matrix and the agent accept the files that `iostall plan` writes."""

import json
from pathlib import Path

import pytest

from iostall.pacing.policy import read_policy
from tests.support.planning import SMALL
from tests.support.running import iostall, wait_for


@pytest.mark.usefixtures("own_agent")
def test_the_matrix_and_the_agent_accept_what_it_writes(run_plan, disk_path):
    Path("plan.toml").write_text(SMALL.replace("1TB", "10MB") + 'dataset.read_rate = "80MB/s"')
    assert run_plan("plan.toml", "--interval", "1s", "-o", "out").code == 0
    policy = read_policy(Path("out/policy.toml"))
    assert (policy.unmeasured, policy.measured, policy.writes.max_writers) == (True, None, 5)

    options = ["--config", "out/matrix.toml", "--policy", "out/policy.toml", "--dry-run", "--json"]
    rehearsal = iostall("matrix", disk_path, *options)
    assert rehearsal.returncode == 0, rehearsal.stderr
    config = json.loads(rehearsal.stdout)["config"]
    assert (config["checkpoint"]["size_per_node"], config["dataset"]["rate_per_rank"]) == ("1MB", "1MB/s")
    assert config["gate"]["min_write_throughput"] == "9GB/s"

    (local := disk_path / "step-1").mkdir()
    (local / "weights").write_bytes(b"w" * 1000)
    pushed = iostall("checkpoint", "push", local, disk_path / "shared", "--policy", "out/policy.toml")
    assert pushed.returncode == 0, pushed.stderr
    wait_for(lambda: list((disk_path / "shared").rglob("weights")))
    (status,) = json.loads(iostall("checkpoint", "status", "--json").stdout)["destinations"]
    assert status["governor"] == "requalify"
    assert "on paper" in status["governor_reason"]
