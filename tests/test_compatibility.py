"""What earlier releases stored or offered. Add to the fixtures, but never change them to make a test pass."""

import datetime
import json
import shutil
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

import iostall
from iostall.audit.saved import read_saved
from iostall.bench.config import build_config
from iostall.cli.app import app
from iostall.formats.settings import read_file
from iostall.pacing.policy import read_policy
from tests.importing import recorded
from tests.running import ROOT

FIXTURES = ROOT / "tests/fixtures"
STORED = FIXTURES / "format-1"


def answer(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def options(command, name):
    yield name
    for parameter in command.params:
        yield from (f"{name} {option}" for option in parameter.opts + parameter.secondary_opts)
    for word, below in getattr(command, "commands", {}).items():
        yield from options(below, f"{name} {word}")


def keys(value, name):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{name}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from keys(item, f"{name}.{key}")


def test_every_released_command_option_key_and_name_is_still_there():
    offered = {
        *options(typer.main.get_command(app), "iostall"),
        *keys(answer("report", STORED / "recording"), "report"),
        *(f"iostall.{name}" for name in iostall.__all__),
    }
    assert set((FIXTURES / "surface.txt").read_text().splitlines()) - offered == set()


def test_the_recording():
    report = answer("report", STORED / "recording", "--html", "page.html", "--trace", "trace.json")
    verdict, steps, run = report["verdict"], report["steps"], report["run"]
    assert (verdict["cause"], verdict["storage"], verdict["mount"]) == ("storage.latency", True, "/mnt/shared")
    assert verdict["lost_fraction"] == pytest.approx(0.70, abs=0.05)
    assert (steps["count"], steps["p50_seconds"]) == (32, pytest.approx(0.059, abs=0.001))
    assert (run["command"][-2:], run["finished"], run["exit_code"]) == (["train.py", "/mnt/shared"], True, 0)
    assert [(rank["rank"], rank["host"]) for rank in report["ranks"]] == [(0, "node0"), (1, "node0")]
    assert {link["name"]: link["capacity_bytes_per_second"] for link in report["hosts"][0]["interfaces"]}["eth0"] == 5e7
    assert "/mnt/shared" in Path("page.html").read_text()
    assert "fetch" in Path("trace.json").read_text()


def test_the_import():
    assert recorded("disk_reads_per_second", STORED / "imported") == [{(0, 2): 100, (2, 4): 200}]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("reader", ["iostall", "dcp"])
def test_the_checkpoint(reader, own_agent):
    import torch
    import torch.distributed.checkpoint as dcp

    run = shutil.copytree(STORED / "checkpoint", Path("run"))
    (verified,) = answer("checkpoint", "verify", run)["checkpoints"]
    assert (verified["step"], verified["problems"]) == (500, [])
    model = torch.nn.Linear(4, 2)
    if reader == "dcp":
        dcp.load({"model": model.state_dict()}, checkpoint_id=verified["path"])
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        state = {"model": model, "optimizer": optimizer, "progress": {"epoch": 0, "name": ""}}
        checkpointer = iostall.Checkpointer(run, local="local")
        assert checkpointer.load(state) == 500
        checkpointer.close()
        assert state["progress"] == {"epoch": 3, "name": "naïve"}
        assert optimizer.param_groups[0]["lr"] == 0.5
        assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1, 1]
    assert model.weight.tolist() == [[-0.5, 0.5, 1.5, 2.5], [3.5, 4.5, 5.5, 6.5]]


def test_the_policy():
    policy = read_policy(STORED / "policy.toml")
    writes, governor, fingerprint = policy.writes, policy.governor, policy.fingerprint
    assert (policy.expires, policy.unmeasured) == (datetime.date(2027, 3, 25), None)
    assert (policy.overlaps.reads, policy.overlaps.writes) == (False, True)
    assert (writes.max_writers, writes.continuous_bytes_per_second, writes.free_bytes_per_second) == (4, 73.8e6, 4e8)
    assert (writes.recovery_objective_seconds, governor.step_p95_seconds) == (900, pytest.approx(0.100106))
    assert (fingerprint.links, fingerprint.checkpoint_bytes_per_node) == (("eth0 1 GB/s",), 1e9)


def test_the_matrix_configuration():
    config = build_config([("stored", read_file(STORED / "matrix.toml"))])
    assert (config.run.trial_seconds, config.gate.training_degradation) == (7, 0.03)
    assert (config.checkpoint.total_bytes, config.checkpoint.interval_seconds) == (1.2e12, 600)
    assert dict(config.dataset.file_sizes) == {64 << 10: 9, 4 << 20: 1}


def test_the_audit():
    (host,) = read_saved(STORED / "audit.json").hosts
    assert (host.name, host.mounts[0].fstype, host.mounts[0].options["nconnect"]) == ("node01", "nfs4", "16")
    assert (host.interfaces[0].name, host.interfaces[0].mtu_bytes) == ("bond0", 9000)
