"""The Checkpointer's own connections between ranks, in jobs that have not configured gloo."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.running import job, outcome

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_nodes_whose_names_are_loopback_addresses_connect(lab):
    """As on Debian and Ubuntu, each host knows its own name as 127.0.1.1."""
    processes = []
    for node, environment in zip(lab.nodes, lab.rank_environments(), strict=True):
        hosts = Path(f"hosts-{node.name}").absolute()
        others = [line for line in node.run("cat", "/etc/hosts").splitlines() if node.name not in line.split()]
        hosts.write_text("\n".join([*others, f"127.0.1.1 {node.name}", ""]))
        node.run("mount", "--bind", hosts, "/etc/hosts")
        del environment["GLOO_SOCKET_IFNAME"]
        environment["MASTER_ADDR"] = "node0"
        processes.append(node.start(*job("connecting"), env=environment, **PIPES))
    runs = [outcome(process, 120) for process in processes]
    assert [run.returncode for run in runs] == [0, 0], runs
    for run in runs:
        seen = json.loads(run.stdout)
        assert seen["ranks"] == [0, 1]
        assert not seen["address"].startswith("127.")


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
