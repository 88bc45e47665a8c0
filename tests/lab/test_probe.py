"""`iostall probe`, and its reading of fio."""

import json

import pytest

from tests.support.probing import SMALL
from tests.support.running import on_every_node


def test_the_network_test_finds_a_switch_with_a_smaller_mtu(make_lab):
    lab = make_lab(3, rate="50mbit")
    for node in lab.nodes[1:]:
        node.run("ip", "link", "set", "eth0", "mtu", 9000)
    result = json.loads(on_every_node(lab, "probe", lab.shared, *SMALL)[0].stdout)
    links = {(link["source"], link["destination"]): link for link in result["network"]}
    assert set(links) == {("node0", "node1"), ("node1", "node2"), ("node2", "node0")}
    assert all(0 < link["bytes_per_second"] < 7e6 and link["round_trip_p50_seconds"] for link in links.values())
    jumbo = links["node1", "node2"]
    assert (jumbo["host_mtu_bytes"], jumbo["path_mtu_bytes"]) == (9000, pytest.approx(1500, abs=4))  # a VLAN tag's room
    assert sum("MTU mismatch" in line for line in result["findings"]) == 2
