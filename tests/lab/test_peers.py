"""The Checkpointer's own connections between ranks, in jobs that have not configured gloo."""

import json
from pathlib import Path

from tests.support.running import PIPES, job, outcome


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
