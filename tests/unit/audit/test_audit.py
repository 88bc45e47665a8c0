"""The checks, on the example's case and on changes to it."""

import copy
import json
import re
from pathlib import Path

import pytest

from iostall.audit.roles import roles
from iostall.audit.run import CHECKS
from iostall.errors import IostallError
from tests.support.auditing import STORM, invoke, switch

DIALECTS = ("nxos", "eos", "sonic", "cumulus")
NODE = json.loads((STORM / "node01-audit.json").read_text())
ROCE = {"mounts.0.options.proto": "rdma"} | {
    f"interfaces.{n}.rdma": {"name": f"mlx5_{n - 1}", "is_roce": True, "dscp": 26, "ecn_priorities": [3]}
    for n in (1, 2)
}
LUSTRE = {"mounts.0.fstype": "lustre"} | {
    "mounts.0.lustre": {"targets": 8, "stripe_count": -1, "stripe_bytes": 1 << 22, "rpcs_in_flight": 32}
    | {"rpc_bytes": 1 << 22, "dirty_bytes": 1 << 30, "readahead_bytes": 1 << 30}
}
DISK = {"disks": [{"name": "nvme0n1", "scheduler": "none", "readahead_bytes": 1 << 17, "nr_requests": 1023}]}
GDS = ROCE | {"gds": {"module_loaded": True, "iommu_translates": False, "drivers": {"NFS": True}}}


def host(changes=None, name="node01"):
    """Saves the example's host, with changes such as ``{"mounts.0.options.soft": ""}``."""
    document = copy.deepcopy(NODE)
    for path, value in {"name": name, **(changes or {})}.items():
        *steps, last = path.split(".")
        node = document["hosts"][0]
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step]
        node[last] = copy.deepcopy(value)
    Path(f"{name}.json").write_text(json.dumps(document))
    return [f"{name}.json"]


def audit(*arguments):
    """Whatever any test finds must also be safe to follow."""
    outcome = invoke("--json", *arguments)
    result = json.loads(outcome.stdout)
    assert outcome.exit_code == {"pass": 0, "fail": 1, "inconclusive": 3}[result["verdict"]]
    for finding in result["findings"]:
        assert all(finding[key] for key in ("where", "evidence", "remedy", "who"))
        assert not harm_in(finding["remedy"])
    open_checks = {entry["check"] for entry in result["findings"] + result["missing"]} & set(CHECKS)
    assert not open_checks & set(result["passed"])
    return result


def harm_in(remedy):
    if re.search(
        r"(disable|remove|without|turn off|no) (the )?(PFC|priority-flow)|PFC\W+(\w+ )?(off|disabled?)\b", remedy, re.I
    ):
        return "PFC off"
    if "PFC" in remedy and "ECN" not in remedy:
        return "PFC without ECN"
    return re.search(r"MTU|jumbo|9000|9216", remedy, re.I) and "every hop" not in remedy


def found(result):
    return [finding["check"] for finding in result["findings"]]


def unchecked(result):
    return {entry["check"] for entry in result["missing"]}


def test_the_test_of_remedies_can_fail():
    assert all(map(harm_in, ["Turn PFC off; ECN is enough.", "Disable PFC.", "Set MTU 9000 on the hosts."]))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("with_host", [False, True])
def test_the_case(dialect, with_host):
    hosts = host() * with_host
    result = audit(*hosts, *switch(f"{dialect}-faulty"))
    findings = {finding["check"]: finding for finding in result["findings"]}
    assert sorted(found(result)) == ["mtu", "pfc_ecn", "shared_vlan"]
    assert "MTU 1500" in findings["mtu"]["evidence"][0]
    assert re.search("MTU 9216 .* above 9000", findings["mtu"]["remedy"])
    assert "priority 3" in findings["pfc_ecn"]["evidence"][0]
    assert findings["shared_vlan"]["title"].endswith("PXE and backup")
    assert re.search("not possible.* no-drop class .* backup and PXE .* cap", findings["shared_vlan"]["remedy"])
    assert len(result["hosts"]) == with_host  # the machine that runs it is left out
    repaired = audit(*hosts, *switch(f"{dialect}-repaired"))
    assert (repaired["verdict"], repaired["findings"]) == ("pass", [])
    assert {"pfc_ecn", "shared_vlan"} <= set(repaired["passed"])
    assert "mtu" in unchecked(repaired)  # the server's side


@pytest.mark.parametrize(
    ("sound", "fault", "check", "evidence"),
    [
        ({}, {"interfaces.1.mtu_bytes": 1500}, "mtu", "ens1np0 below it has 1500"),
        ({}, {"mounts.0.route.mtu_bytes": 1500}, "mtu", "has learned, 1500"),
        ({"mounts.0.route.probed_mtu_bytes": 9000}, {"mounts.0.route.probed_mtu_bytes": 4000}, "mtu", "is 4000 bytes"),
        ({}, {"interfaces.0.mtu_bytes": 1500}, "mtu", "send up to 1500"),
        ({}, {"tcp_ecn": 2}, "pfc_ecn", "tcp_ecn is 2"),
        (ROCE, {"interfaces.1.rdma.ecn_priorities": [0]}, "pfc_ecn", "ignores ECN"),
        (ROCE, {"interfaces.1.rdma.dscp": 0}, "priority_map", "DSCP 0, which is priority 0"),
        (ROCE, {"interfaces.1.rdma.dscp": 24}, "priority_map", "DSCP 24, which does not lead"),
        ({}, {"interfaces.1.pfc_priorities": [4]}, "priority_map", "priority 4, and the switch priority 3"),
        ({}, {"interfaces.1.dscps": {}}, "priority_map", "PCP 3"),
        ({}, {"interfaces.1.booted_from": True}, "shared_nic", "booted over ens1np0"),
        ({}, {"collective_devices": ["bond0"]}, "shared_nic", "would use bond0"),
        (ROCE, {"collective_devices": ["mlx5_0"], "collective_dscp": 24}, "shared_nic", "priority 3, with storage"),
        ({}, {"interfaces.1.is_up": False}, "link_speed", "ens1np0 is down"),
        ({}, {"interfaces.1.bytes_per_second": 25e9 / 8}, "link_speed", "25 Gbit/s, and ens2np0"),
        ({}, {"interfaces.1.max_bytes_per_second": 50e9}, "link_speed", "supports 400 Gbit/s"),
        ({}, {"interfaces.1.pci.lanes": 4}, "pcie", "carries 63 Gbit/s"),
        ({"gpus.0.gigatransfers": 2.5}, {"gpus.0.lanes": 8}, "pcie", "has x8"),
        ({}, {"interfaces.2.pci.numa_node": 0, "interfaces.2.irq_cpus": ["0", "1"]}, "numa", "GPUs of node 1"),
        ({"gpu_nodes": [0]}, {"process_cpus": "48-55"}, "numa", "CPUs 48-55, of node 1"),
        ({}, {"interfaces.1.offloads.tso": False}, "offloads", "tso off"),
        ({}, {"interfaces.1.irq_cpus": ["0"] * 8}, "irq", "go to CPU 0"),
        ({}, {"interfaces.1.irq_cpus": ["50", "51"]}, "irq", "CPUs 50-51"),
        (DISK, {"disks.0.scheduler": "bfq"}, "block_queue", "uses bfq"),
        (DISK, {"disks.0.readahead_bytes": 4096}, "block_queue", "4KiB ahead"),
        (DISK, {"disks.0.nr_requests": 8}, "block_queue", "nr_requests 8"),
        ({}, {"mounts.0.answers": False}, "mount", "/shared"),
        ({}, {"mounts.0.options.soft": ""}, "nfs", "is soft"),
        ({}, {"mounts.0.options.proto": "udp"}, "nfs", "udp"),
        ({}, {"mounts.0.options.timeo": "10"}, "nfs", "timeo=10"),
        ({}, {"mounts.0.options.wsize": "32768"}, "nfs", "wsize=32768"),
        ({}, {"mounts.0.options.sync": ""}, "nfs", "has sync"),
        ({}, {"mounts.0.options.noac": ""}, "nfs", "every open"),
        ({}, {"mounts.0.options.nconnect": "1"}, "nfs", "200 Gbit/s"),
        ({}, {"mounts.0.readahead_bytes": 1 << 17}, "nfs", "128KiB ahead"),
        (LUSTRE, {"mounts.0.lustre.stripe_count": 1}, "lustre", "one of 8 targets"),
        (LUSTRE, {"mounts.0.lustre.stripe_bytes": 65536}, "lustre", "64KiB"),
        (LUSTRE, {"mounts.0.lustre.rpcs_in_flight": 4}, "lustre", "allows 4"),
        (LUSTRE, {"mounts.0.lustre.rpc_bytes": 1 << 18}, "lustre", "256KiB"),
        (LUSTRE, {"mounts.0.lustre.dirty_bytes": 1 << 25}, "lustre", "32MiB of writes"),
        (LUSTRE, {"mounts.0.lustre.readahead_bytes": 0}, "lustre", "0B ahead"),
        ({}, {"shm_bytes": 64 << 20}, "shm", "67.1 MB"),
        (GDS, {"gds.module_loaded": False, "gds.drivers": None}, "gds", "not loaded"),
        (GDS, {"gds.iommu_translates": True}, "gds", "IOMMU"),
        (GDS, {"gds.drivers": {"NFS": False}}, "gds", "no support for /shared"),
        (GDS, {"interfaces.1.rdma.nearest_gpu": "SYS"}, "gds", "(SYS)"),
    ],
)
def test_faults_of_a_host(sound, fault, check, evidence):
    leaf = switch("nxos-repaired")
    assert found(audit(*host(sound), *leaf)) == []
    result = audit(*host(sound | fault), *leaf)
    assert found(result) == [check]
    assert evidence in "\n".join(result["findings"][0]["evidence"])


def test_roce_on_a_host_with_neither_pfc_nor_ecn():
    result = audit(*host(ROCE | {"interfaces.1.pfc_priorities": [], "interfaces.1.rdma.ecn_priorities": []}))
    assert [finding["evidence"] for finding in result["findings"]] == [
        ["/shared uses RoCE over ens1np0, which has neither PFC nor ECN"]
    ]


ROUTED = "interface Vlan100\n   ip address 10.20.0.1/24\n!\nend"
MARKS = "random-detect ecn minimum-threshold 150 kbytes maximum-threshold 1500 kbytes"


@pytest.mark.parametrize(
    ("dialect", "replacements", "check", "evidence"),
    [
        ("nxos", ("pfc-cos 3\n    mtu 9216", "pfc-cos 3"), "mtu", "no-drop class has MTU 1500"),
        ("nxos", ("200,300\n  mtu 9216", "200,300"), "mtu", "on Ethernet1/35-36"),
        ("nxos", ("  service-policy type queuing output EGRESS\n", ""), "pfc_ecn", "EGRESS has ECN but is attached to"),
        ("nxos", ("weight 0 ecn", "weight 0"), "pfc_ecn", "priority 3 is paused"),
        (
            "nxos",
            ("system qos\n", "system qos\n!", "  service-policy type queuing output EGRESS\n", ""),
            "pfc_ecn",
            "no priority is no-drop",
        ),
        ("nxos", ("  service-policy type qos input CLASSIFY\n", ""), "priority_map", "no DSCP or PCP"),
        ("nxos", ("qos-group 3\n", "qos-group 3\n  class BACKUP\n    set qos-group 3\n"), "shared_class", "BACKUP"),
        ("nxos", ("name storage", "name storage_and_pxe"), "shared_vlan", "storage_and_pxe"),
        ("nxos", ("0 ecn\n", "0 ecn\n    queue-limit 100 kbytes\n"), "ecn_threshold", "hold 102 kB"),
        ("nxos", ("pause pfc", "pause buffer-size 20000 pause-threshold 19000 pfc"), "headroom", "1 kB of headroom"),
        ("eos", ("\nend", f"\n{ROUTED}"), "mtu", "Vlan100, which matters if storage is routed"),
        ("eos", ("150 kbytes", "2 mbytes"), "ecn_threshold", "from 2.1 MB to 1.54 MB"),
        ("eos", (MARKS, MARKS.replace("kbytes", "mbytes")), "ecn_threshold", "whole buffer"),
        (
            "eos",
            ("mode active\n", "mode active\n   no priority-flow-control on\n"),
            "priority_map",
            "nothing on Ethernet35/1",
        ),
        ("eos", ("access vlan 300\n", "access vlan 300\n   qos cos 3\n"), "shared_class", "Ethernet34/1"),
        ("sonic", ('"12000000"', '"3500000"'), "headroom", "32 ports converge on Ethernet136"),
        ("sonic", ('"pfc_enable": "3"', '"pfc_enable": "3,4"'), "pfc_ecn", "priority 4"),
        (
            "cumulus",
            ("\nnv set qos roce", "\nnv set interface swp36 link speed 40G\nnv set qos roce"),
            "link_speed",
            "40 Gbit/s",
        ),
        ("cumulus", ("access 300", "vlan 100"), "shared_vlan", "swp34"),
        ("eos", ("   service-profile STORAGE\n", ""), "shared_class", 'VLAN 300 ("backup")'),
    ],
)
def test_faults_of_a_switch(dialect, replacements, check, evidence):
    result = audit(*switch(f"{dialect}-repaired", *replacements))
    assert evidence in "\n".join(
        line for one in result["findings"] if one["check"] == check for line in one["evidence"]
    )
    assert set(found(result)) <= {check, "shared_class"}


def test_the_host_says_whether_routed_hops_and_roce_matter():
    leaf = switch("eos-repaired", "\nend", f"\n{ROUTED}")
    assert found(audit(*host(), *leaf)) == []
    routed = audit(*host({"mounts.0.route.server": "10.30.0.9", "mounts.0.route.gateway": "10.20.0.1"}), *leaf)
    assert [(one["check"], one["severity"]) for one in routed["findings"]] == [("mtu", "error")]
    lossy = switch("cumulus-repaired", "nv set qos roce mode lossless", "")
    assert "pfc_ecn" in unchecked(audit(*lossy))
    assert "pfc_ecn" in found(audit(*host(ROCE), *lossy))


def test_room_above_the_hosts():
    (finding,) = audit(*host(), *switch("cumulus-repaired", "9216", "9000"))["findings"]
    assert (finding["severity"], "9216" in finding["remedy"]) == ("note", True)


@pytest.mark.parametrize("words", ["storage, no backup or PXE", "storage (backup uplink)"])
def test_words_that_only_look_like_rivals(words):
    assert found(audit(*switch("eos-repaired", "storage NICs of the GPU nodes", words))) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("V310_WekaData", {"storage"}),
        ("NightlyBackup", {"backup"}),
        ("VeeamProxy02", {"backup"}),
        ("lustre nobackup", {"storage"}),
        ("STORAGE-MGMT", set()),
        ("weka01 IPMI", set()),
        ("storage + mgmt", {"storage"}),
        ("STORAGE_MGMT_PXE", {"storage", "PXE"}),
        ("confsrv", set()),
    ],
)
def test_names_as_people_write_them(name, expected):
    assert roles(name) == expected


def test_the_storage_of_a_backup_server_is_not_ours():
    assert found(audit(*host(), *switch("eos-repaired", "backup server", "Veeam NFS repository"))) == []


def test_a_trunk_that_names_pxe_is_on_the_path_if_it_lists_the_storage_vlan():
    port = "interface Ethernet40/1\n   description gpu40 PXE\n   mtu 1500\n   service-profile STORAGE\n"
    port += "   switchport mode trunk\n   switchport trunk allowed vlan 100,200\n"
    (finding,) = audit(*host(), *switch("eos-repaired", "\nend", f"\n{port}"))["findings"]
    assert finding["evidence"][0] == "MTU 1500 on Ethernet40/1"


def test_a_routed_port_is_known_by_the_subnet_of_the_hosts_gateway():
    Path("leaf").write_text("hostname leaf9\nfeature bgp\ninterface Ethernet1/1\n  ip address 10.9.0.0/31\n")
    findings = audit(*host({"mounts.0.route.gateway": "10.9.0.0"}), "--switch", "leaf")["findings"]
    assert (findings[0]["check"], findings[0]["severity"]) == ("mtu", "error")


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_sound_switch_does_not_hide_a_faulty_one_in_the_same_file(dialect, order):
    files = switch(f"{dialect}-faulty")[1], switch(f"{dialect}-repaired", "leaf1", "leaf2")[1]
    Path("both").write_text("".join(Path(file).read_text() for file in files[::order]))
    result = audit("--switch", "both")
    assert (result["verdict"], result["passed"]) == ("inconclusive", [])
    assert "a file of its own" in result["missing"][0]["reason"]


def test_no_verdict_of_pass_where_no_check_passed():
    Path("interfaces").write_text("auto swp1\niface swp1\n    mtu 9216\n")
    result = audit("--switch", "interfaces")
    assert (result["verdict"], result["passed"]) == ("inconclusive", [])
    reasons = {entry["check"]: entry["reason"] for entry in result["missing"]}
    assert reasons["ecn_threshold"] == reasons["headroom"] == "the QoS of swp1 cannot be told from the files"


def test_storage_without_a_class_does_not_pass_as_having_its_own():
    assert "shared_class" in unchecked(audit(*switch("cumulus-faulty", "nv set qos pfc", "# ")))
    assert "shared_class" in unchecked(audit(*switch("sonic-repaired", "dscp_to_tc_map", "unread")))


def test_flags_say_what_the_files_do_not():
    nameless = switch("cumulus-faulty", "storage NICs", "NICs", "to the file system", "", "nv set qos pfc", "# ")
    assert {"shared_vlan", "switch_file"} <= unchecked(audit(*nameless))
    assert sorted(found(audit(*nameless, "--vlan", "100"))) == ["mtu", "shared_vlan"]
    leaf = switch("eos-repaired")
    assert "shared_vlan" in unchecked(audit(*leaf, "--vlan", "999"))
    assert {"ecn_threshold", "headroom"} <= unchecked(audit(*leaf))
    assert {"ecn_threshold", "headroom"} <= set(audit(*leaf, "--switch-buffer", "32MB")["passed"])
    assert found(audit(*leaf, "--switch-buffer", "1MB")) == ["ecn_threshold", "headroom"]


def test_what_cannot_be_seen_is_never_passed():
    Path("junos").write_text("set interfaces et-0/0/0 mtu 1500")
    result = audit("--switch", "junos", *switch("eos-repaired"))
    assert (result["verdict"], result["passed"], result["missing"][0]["where"]) == ("inconclusive", [], ["junos"])
    assert audit(*host({"reasons": {"probed_mtu_bytes": "it answers no ping"}}))["verdict"] == "inconclusive"
    blind = {"interfaces": [{"name": "bond0"}], "mounts.0.options": {}, "mounts.0.answers": None, "node_cpus": {}}
    result = audit(*host(blind | {"shm_bytes": None, "collective_devices": None}))
    assert (result["passed"], unchecked(result)) == ([], set(CHECKS))


def test_nodes_that_differ():
    files = [file for number in (1, 2, 4) for file in host({"process_cpus": f"0-9{number}"}, f"node0{number}")]
    assert "peers" in audit(*files, files[0])["passed"]
    files += host({"client_version": "Linux 5.15", "interfaces.0.mtu_bytes": 1500, "tcp_ecn": None} | DISK, "node03")
    mtu, peers = audit(*files)["findings"]
    assert (mtu["where"], peers["where"], len(peers["evidence"])) == (["node03"], ["node03"], 3)
    assert "client_version is Linux 5.15, but Linux 6.8.0 on node01-02, node04" in peers["evidence"]


def test_baseline():
    def compared(*arguments):
        result = audit(*arguments, "--baseline", "before.json")["baseline"]
        return {(c["setting"], c["before"], c["after"]) for c in result["changes"]}, result["rerun_matrix"]

    leaf = switch("cumulus-repaired")
    Path("before.json").write_text(invoke("--json", *host(), *leaf).stdout, "utf-16")
    assert compared(*host(name="node07"), *leaf) == (set(), False)
    assert compared(*host({"shm_bytes": 10**11}), *leaf) == ({("shm_bytes", "1.1 TB", "100 GB")}, False)
    assert compared(*host({"mounts.0.options.soft": ""}), *leaf) == ({("/shared option soft", "absent", "set")}, True)
    assert compared(*host({"links": ["bond0 12.5 GB/s mtu 9000"]}), *leaf)[1] is True
    assert compared(*host({"interfaces.1.offloads": None}), *leaf) == (set(), None)
    assert compared(*host()) == (set(), None)
    assert compared(*host(), *switch("cumulus-repaired", "access 300", "access 301")) == (
        {("swp34 vlans", "300", "301")},
        False,
    )
    shown = invoke(*host(), *switch("cumulus-repaired", "9216", "9100"), "--baseline", "before.json").stdout
    assert "leaf1: swp1-36 mtu_bytes was 9216 and is 9100" in shown
    assert "Run the matrix again" in shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(NODE | {"version": 2}), "version 2"),
        (json.dumps(NODE)[:-40], "cut short"),
        (json.dumps(NODE | {"hosts": [{}]}), r"missing required field `name`.*hosts\[0\]"),
        (json.dumps(NODE).replace("9000,", '"big",'), r"got `str`.*interfaces\[0\].mtu_bytes"),
        (json.dumps(NODE).replace("9000,", "true,"), r"got `bool`.*interfaces\[0\].mtu_bytes"),
        (json.dumps(NODE).replace("9000,", f"{2**63},"), r"OutOfRange.*interfaces\[0\].mtu_bytes"),
        (json.dumps(NODE | {"version": "1"}), r"got `str`.*version"),
        *(
            (json.dumps(NODE).replace('"bytes_per_second":', f'"bytes_per_second": {number}, "x":'), "OutOfRange")
            for number in ("NaN", "-Infinity", "1e999")
        ),
        (json.dumps(NODE | {"hosts": []}), "holds no host"),
        ("hostname leaf1", "needs a --switch of its own"),
    ],
)
def test_bad_saved_audits(text, message):
    Path("saved").write_text(text)
    with pytest.raises(IostallError, match=message):
        invoke("saved")


def test_later_keys_and_several_audits_in_one_file():
    first, second = (Path(host({"added_later": 2**64}, name)[0]).read_text() for name in ("a", "b"))
    Path("all").write_text(f"$ srun iostall audit --json\n{first}\n{second}\n")
    assert [one["name"] for one in audit("all")["hosts"]] == ["a", "b"]
