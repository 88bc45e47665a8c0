"""What earlier releases stored. Add to the fixtures, but never change them to make a test pass."""

import shutil
from pathlib import Path

import pytest

import iostall
from tests.compatibility.product import STORED, run, run_json


def test_the_recording():
    report = run_json("report", STORED / "recording", "--html", "page.html", "--trace", "trace.json")
    verdict = report["verdict"]
    steps = report["steps"]
    job = report["run"]
    assert (verdict["cause"], verdict["storage"], verdict["mount"]) == ("storage.latency", True, "/mnt/shared")
    assert verdict["lost_fraction"] == pytest.approx(0.70, abs=0.05)
    assert (steps["count"], steps["p50_seconds"]) == (32, pytest.approx(0.059, abs=0.001))
    assert (job["command"][-2:], job["finished"], job["exit_code"]) == (["train.py", "/mnt/shared"], True, 0)
    assert [(rank["rank"], rank["host"]) for rank in report["ranks"]] == [(0, "node0"), (1, "node0")]
    assert {link["name"]: link["capacity_bytes_per_second"] for link in report["hosts"][0]["interfaces"]}["eth0"] == 5e7
    assert "/mnt/shared" in Path("page.html").read_text()
    assert "fetch" in Path("trace.json").read_text()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("reader", ["iostall", "dcp"])
def test_the_checkpoint(reader, own_agent):
    import torch
    import torch.distributed.checkpoint as dcp

    folder = shutil.copytree(STORED / "checkpoint", Path("run"))
    (verified,) = run_json("checkpoint", "verify", folder)["checkpoints"]
    assert (verified["step"], verified["problems"]) == (500, [])
    model = torch.nn.Linear(4, 2)
    if reader == "dcp":
        dcp.load({"model": model.state_dict()}, checkpoint_id=verified["path"])
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        state = {"model": model, "optimizer": optimizer, "progress": {"epoch": 0, "name": ""}}
        checkpointer = iostall.Checkpointer(folder, local="local")
        assert checkpointer.load(state) == 500
        checkpointer.close()
        assert state["progress"] == {"epoch": 3, "name": "naïve"}
        assert optimizer.param_groups[0]["lr"] == 0.5
        assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1, 1]
    assert model.weight.tolist() == [[-0.5, 0.5, 1.5, 2.5], [3.5, 4.5, 5.5, 6.5]]


def test_the_matrix_configuration():
    printed = run("matrix", "--config", STORED / "matrix.toml", "--print-config").splitlines()
    for setting in ('trial = "7s"', 'size = "1200GB"', 'interval = "10min"', 'training_degradation = "3%"'):
        assert setting in printed


def test_the_policy(disk_path):
    """The sizes that the configuration leaves open come from the policy's fingerprint."""
    result = run_json("matrix", disk_path, "--policy", STORED / "policy.toml", "--phases", "C", "--dry-run")
    assert result["config"]["checkpoint"]["size_per_node"] == "1GB"
