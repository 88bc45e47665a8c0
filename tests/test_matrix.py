"""`iostall matrix` with real ranks and real storage. No test here depends on how fast the machine is."""

import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iostall.bench.load.client import Client, ClientLimits
from iostall.bench.load.layout import divide
from iostall.bench.load.writing import Writer
from iostall.bench.ranks.placement import find_placement
from iostall.formats import settings
from iostall.pacing.policy import Fingerprint, Policy, Writes
from iostall.recording.schema import State
from tests.running import (
    IOSTALL,
    descendants,
    iostall,
    on_every_node,
    outcome,
    python,
    report,
    start_on_every_node,
    wait_for,
)
from tests.synthetic import FakePart

# The gate is wide, so that a noisy machine asks for no further rounds.
SMALL = """
run = {trial = "0.6s", rounds = 1}
training = {compute = "6ms", collective_size = "64KiB"}
dataset = {size_per_node = "8MiB", file_size = "1MiB", request_size = "128KiB", clients = 1, queue_depth = 2}
checkpoint = {size_per_node = "4MiB"}
gate = {training_degradation = "100%", step_p95_increase = "1000000%"}
"""
ENDLESS = SMALL.replace("rounds = 1", "rounds = 1000")


def options(*more, config=SMALL):
    Path("matrix.toml").write_text(config)
    return ["--config", "matrix.toml", "--json", "-o", "rec", *more]


@pytest.fixture
def storage(disk_path):
    (disk_path / "users-file").write_text("precious")
    yield disk_path
    wait_for(lambda: os.listdir(disk_path) == ["users-file"])


def until(process, progress):
    assert any(progress in line for line in process.stderr)


def test_every_phase_runs_alone_and_replays(storage):
    run = iostall("matrix", storage, *options())
    result = json.loads(run.stdout)
    assert run.returncode == {"pass": 0, "inconclusive": 3}[result["verdict"]]
    assert (result["schema"], result["stopped"], result["qualifies_cluster"]) == (1, None, False)
    phases = result["phases"]
    having = {
        kind: "".join(n for n in phases if phases[n][kind]) for kind in ("training", "reads", "writes", "metadata")
    }
    assert having == {"training": "ADEFH", "reads": "BDF", "writes": "CEF", "metadata": "GH"}
    for key in ("training_degradation", "step_p95_increase", "storage_degradation", "storage_p99_increase"):
        assert all(isinstance(phases[name][key], float) for name in "DEF")
    calls = phases["A"]["training"]["collectives"]
    assert [(one["name"], one["size_bytes"]) for one in calls] == [
        (name, 65536) for name in ("all_reduce", "all_gather", "reduce_scatter")
    ]
    assert (result["storage"]["working_set_bytes"], phases["C"]["checkpoint"]["size_bytes"]) == (8 << 20, 4 << 20)
    assert report()["matrix"]["phases"] == phases
    assert os.listdir(storage) == ["users-file"]


def test_under_torchrun(storage):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "iostall"]
    run = subprocess.run([*launcher, "matrix", storage, *options("--phases", "A")], capture_output=True, timeout=240)
    result = json.loads(run.stdout)
    assert (run.returncode, result["cluster"]["ranks"], result["cluster"]["backend"]) == (0, 2, "gloo")


def test_the_users_own_command_is_the_training(storage):
    loop = "import iostall, time\nprint('hello')\nwhile True: time.sleep(0.01), iostall.step()"
    result = json.loads(iostall("matrix", storage, *options("--phases", "D"), "--", *python(loop)).stdout)
    assert result["phases"]["D"]["training"]["step_p50_seconds"] >= 0.01
    assert result["cluster"]["command"] == python("<redacted>")
    failing = iostall("matrix", storage, *options("--phases", "D"), "--", *python("exit('no GPU')"))
    assert failing.returncode == 3
    assert json.loads(failing.stdout)["stopped"].endswith("exit code 1; its last line: no GPU")


def test_a_warm_cache_is_seen_and_does_not_count(storage):
    warm = SMALL.replace("clients = 1", 'clients = 1, cache = "warm"')
    run = iostall("matrix", storage, *options("--phases", "B", config=warm))
    result = json.loads(run.stdout)
    assert (run.returncode, result["phases"]["B"]["verdict"]) == (3, "inconclusive")
    assert result["phases"]["B"]["reads"]["cached_fraction"] > 0.9
    cold = json.loads(iostall("matrix", storage, *options("--phases", "B", config=warm.replace("warm", "cold"))).stdout)
    assert cold["verdict"] == "pass"


def test_ceilings_and_a_policy_hold_the_load_down(storage):
    writes = Writes(max_writers=1, continuous_bytes_per_second=8e6)
    Path("policy.toml").write_text(settings.as_text(Policy(writes=writes, fingerprint=Fingerprint(nodes=64))))
    config = SMALL + 'safety = {max_read_rate = "5MB/s"}'
    environment = {**os.environ, "IOSTALL_POLICY": "policy.toml"}
    result = json.loads(iostall("matrix", storage, *options("--phases", "B,C", config=config), env=environment).stdout)
    assert 0 < result["phases"]["B"]["reads"]["bytes_per_second"] < 6e6
    assert 0 < result["phases"]["C"]["writes"]["bytes_per_second"] < 8.2e6
    assert "the policy must be measured again: nodes was 64 and is 1" in result["caveats"]


@pytest.mark.parametrize(
    ("more", "config", "message"),
    [
        ([], "[dataset]\nqueue_dept = 4", "unknown key dataset.queue_dept"),
        ([], "[checkpoint]\nsize = '900PB'", "free, and the run needs"),
        (["--dry-run"], "[checkpoint]\nsize = '900PB'", "free, and the run needs"),
        (["--ramp", "2,4"], "", "asks for 4 nodes"),
        (["--preset", "huge"], "", "no preset 'huge'"),
        (["--like", "."], "", "not an iostall recording"),
        (["--", "no-such-program"], "", "command not found"),
    ],
)
def test_refusals_come_before_any_load(storage, more, config, message):
    run = iostall("matrix", storage, *options(*more, config=config))
    assert (run.returncode, run.stdout, os.path.exists("rec")) == (2, "", False)
    assert message in run.stderr


def test_like_takes_the_workload_from_a_job_and_a_dry_run_writes_nothing(storage):
    part = FakePart(Path("job"))
    reading = {"blocked": 0.05, "on": (State.READ, part.mount()), "request_bytes": 1 << 18}
    part.rank(0, 2, wait=[0.001] * 50, compute=0.2, collective=0.05, workers=6, **reading)
    part.finish()
    before = storage.stat().st_mtime_ns
    config = json.loads(iostall("matrix", storage, "--like", "job", "--dry-run", "--json").stdout)["config"]
    assert (config["training"]["compute"], config["training"]["collective_time"]) == ("200ms", "50ms")
    assert (config["dataset"]["clients"], config["dataset"]["request_size"]) == (6, "256KiB")
    assert (os.listdir(), storage.stat().st_mtime_ns) == (["job"], before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_cleans_up_however_it_ends(storage, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen([*IOSTALL, "matrix", storage, *options("--phases", "B,C", config=ENDLESS)], **pipes)
    until(process, "round 2")
    started = descendants(process.pid)
    assert len(os.listdir(storage)) == 2
    os.killpg(process.pid, number)
    run = outcome(process)
    wait_for(lambda: not any(is_running(pid) for pid in started.values()))
    if number == signal.SIGINT:
        result = json.loads(run.stdout)
        assert (run.returncode, result["verdict"], result["phases"]["B"]["verdict"]) == (130, "inconclusive", "pass")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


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


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, (0, 2, "127.0.0.1")),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "g[08-09,12],h"}, (3, 4, "g08")),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "MASTER_ADDR": "a"}, (1, 2, "a")),
    ],
)
def test_launchers(variables, expected):
    placement = find_placement(variables, None, 2)
    assert (placement.rank, placement.ranks, placement.address) == expected


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 12), st.integers(1, 8))
def test_every_byte_belongs_to_one_lane(sizes, lanes, request_bytes):
    extents = [extent for share in divide(sizes, lanes, request_bytes) for extent in share]
    covered = [(file, byte) for file, offset, size in extents for byte in range(offset, offset + size)]
    assert covered == [(file, byte) for file, size in enumerate(sizes) for byte in range(size)]


def test_written_data_can_be_neither_compressed_nor_deduplicated():
    limits = dict.fromkeys(["seconds", "bytes_per_second", "requests_per_second", "abort_seconds"])
    silent = type("Silent", (), {"receive": lambda _: []})()
    (extents,), writer = divide([1 << 20], 1, 8192), Writer("data", 8192, direct=False)
    Client(silent, ClientLimits(start_ns=0, timeout_seconds=60, **limits)).run(
        [lambda lane: writer.write(extents, lane)], 8192
    )
    data = Path("data/0/0").read_bytes()
    assert len(zlib.compress(data)) > len(data) == 1 << 20
    assert len({data[start : start + 4096] for start in range(0, len(data), 4096)}) == 256
