"""`iostall matrix` with real ranks and real storage. No test here depends on how fast the machine is."""

import json
import os

import pytest

from tests.support.matrices import ENDLESS, options, until
from tests.support.running import descendants, iostall, on_every_node, outcome, start_on_every_node, wait_for


def test_a_dead_rank_ends_the_run_and_keeps_the_finished_phases(lab):
    first, second = start_on_every_node(lab, "matrix", lab.shared, *options("--phases", "D", config=ENDLESS))
    until(first, "round 2 of 1000: D")
    second.kill()
    run, _ = outcome(first, 60), outcome(second)
    result = json.loads(run.stdout)
    assert (run.returncode, result["stopped"]) == (3, "rank 1 on node1 has died")
    assert result["phases"]["D"]["training"]["steps"] > 0
    wait_for(lambda: not os.listdir(lab.export))


@pytest.mark.parametrize(
    ("safety", "code", "reason"),
    [('timeout = "5s"', 3, "5 s"), ('timeout = "5s", abort_latency = "3s"', 1, "safety.abort_latency")],
)
def test_a_hung_mount_ends_the_run(lab, safety, code, reason):
    config = ENDLESS.replace('"0.6s"', '"3s"') + f"safety = {{{safety}}}"
    ranks = start_on_every_node(lab, "matrix", lab.shared, *options("--phases", "B", config=config))
    until(ranks[0], "round 2")
    wait_for(lambda: "iostall-read" in descendants(ranks[0].pid))
    with lab.hung_storage():
        runs = [outcome(process, 60) for process in ranks]
    result = json.loads(runs[0].stdout)
    assert [run.returncode for run in runs] == [code, code]
    assert reason in result["stopped"]
    assert result["phases"]["B"]["reads"]["bytes_per_second"] > 0
    wait_for(lambda: not os.listdir(lab.export))


def test_a_shared_link_fails_and_is_named(make_lab):
    lab = make_lab(rate="50mbit")
    config = """
    run = {trial = "2s", rounds = 1}
    training = {compute = "10ms", collectives = ["all_reduce"], collective_size = "512KiB"}
    checkpoint = {size_per_node = "8MiB"}
    gate = {step_p95_increase = "1000000%"}
    """
    runs = on_every_node(lab, "matrix", lab.shared, *options("--phases", "E", config=config))
    result = json.loads(runs[0].stdout)
    assert ([run.returncode for run in runs], runs[1].stdout, result["phases"]["E"]["verdict"]) == ([1, 1], "", "fail")
    assert result["constraints"][0]["code"] == "link.saturated"
    assert sorted(result["constraints"][0]["links"]) == ["node0:eth0", "node1:eth0"]
    assert result["interfaces"] == {"collectives": ["eth0"], "writes": ["eth0"]}


def test_the_ramp_stops_where_the_uplink_is_full(make_lab):
    lab = make_lab(4, rate="20mbit", uplink_rate="20mbit")
    config = 'checkpoint = {size_per_node = "3MiB"}\nrun = {trial = "1s"}'
    result = json.loads(on_every_node(lab, "matrix", lab.shared, *options("--ramp", "3,4", config=config))[0].stdout)
    assert [(group["nodes"], group["verdict"]) for group in result["ramp"]] == [(1, "pass"), (3, "fail")]
    summary = iostall("handoff", "rec", "-o", "handoff.tar.gz").stdout
    assert "Breach: node_throughput_share" in summary
    assert "Source group: node0, node1, node2\n" in summary
