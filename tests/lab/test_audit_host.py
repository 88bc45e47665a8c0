"""`iostall audit` on the nodes of the lab."""

import json
from subprocess import PIPE

from tests.support.running import IOSTALL, on_every_node, outcome


def test_a_real_mtu_mismatch(lab):
    """Everything passes jumbo frames, but for the switch's port to node1."""
    for host in (*lab.nodes, lab.storage):
        host.run("ip", "link", "set", "eth0", "mtu", 9000)
    for port in ("node0-0", "storage-0"):
        lab.switch.run("ip", "link", "set", port, "mtu", 9216)
    runs = on_every_node(lab, "audit", "--path", lab.shared, "--ping", "--json")
    sound, narrow = (json.loads(run.stdout) for run in runs)
    assert "mtu" in sound["passed"]
    (finding,) = [one for one in narrow["findings"] if one["check"] == "mtu"]
    assert (runs[1].returncode, finding["severity"], finding["evidence"][0]) == (1, "error", "eth0 has MTU 9000")
    assert 1500 <= narrow["hosts"][0]["mounts"][0]["route"]["probed_mtu_bytes"] <= 1504  # veth allows for a tag
    unasked = json.loads(
        lab.nodes[1].run("sh", "-c", '"$@" || true', "sh", *IOSTALL, "audit", "--path", lab.shared, "--json")
    )
    assert [entry["reason"][-18:] for entry in unasked["missing"] if entry["check"] == "mtu"] == ["--ping measures it"]


def test_a_hung_mount_is_a_finding(lab):
    impatient = "import iostall.audit.gather.machine as m, iostall.cli.main as c; m._PATIENCE_SECONDS = 1; c.main()"
    with lab.hung_storage():
        command = [IOSTALL[0], "-c", impatient, "audit", "--path", lab.shared / "data", "--json"]
        result = json.loads(outcome(lab.nodes[0].start(*command, stdout=PIPE, stderr=PIPE), timeout=60).stdout)
    assert (result["findings"][0]["check"], result["hosts"][0]["mounts"][0]["fstype"]) == ("mount", "fuse.sshfs")
