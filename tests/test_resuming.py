"""Real distributed jobs, frameworks and faults: what was saved comes back bit for bit."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.running import IOSTALL, ROOT, job, outcome, python, wait_for
from tests.services import kill_agent

pytestmark = pytest.mark.usefixtures("own_agent")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def start(*arguments, ranks=2, **options):
    """Without torchrun, which takes seconds to start."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        common = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    environments = [{**os.environ, **common, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} for rank in range(ranks)]
    return [subprocess.Popen(job("resumable", *arguments), env=one, **PIPES, **options) for one in environments]


def said(processes):
    """What rank 0 printed, by each line's first word."""
    runs = [outcome(process) for process in processes]
    assert [run.returncode for run in runs] == [0] * len(runs), "".join(run.stderr for run in runs)
    return dict(line.split(" ", 1) for line in runs[0].stdout.splitlines()) | {"stderr": runs[0].stderr}


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_resumed_job_continues_bit_identically(how):
    straight = said(start(how, "straight", "local", 8))
    first = start(how, "run", "local/{rank}", 8, "preempt")
    assert [[process.stdout.readline() for _ in range(2)][1] for process in first] == ["preempted 4\n"] * 2
    for process in first:
        process.kill()
        process.communicate()
    kill_agent()
    shutil.rmtree("local")
    assert said(start(how, "run", "local/{rank}", 6))["resumed"] == "4"
    resumed = said(start(how, "run", "local/{rank}", 8))
    assert (resumed["resumed"], resumed["result"]) == ("6", straight["result"])
    elsewhere = said(start(how, "run", "other", 8, "elsewhere", ranks=3 if how == "fsdp" else 1))
    assert (elsewhere["resumed"], elsewhere["result"]) == ("8", straight["result"])
    if how == "ddp":
        assert (
            "each of the 2 ranks that saved it had its own" in outcome(start(how, "run", "other", 8, ranks=1)[0]).stderr
        )
        newest = max(Path("run").glob("step-*"))
        assert sum(path.stat().st_size for path in newest.iterdir()) < 1.1 * 3 * 4 * (301 + 512) * 513  # one replica


def test_nodes_take_turns_without_a_server(monkeypatch):
    Path("policy.toml").write_text('format = "iostall-policy"\n[writes]\nmax_writers = 1\ncontinuous_rate = "4MB/s"')
    monkeypatch.setenv("IOSTALL_POLICY", "policy.toml")
    ranks, seen = start("fsdp", "run", "local/{rank}", 2), set()
    while all(rank.poll() is None for rank in ranks):
        for folder in Path("run").glob("step-*"):
            names = os.listdir(folder)
            seen.add(
                (any(name.startswith("__1_") for name in names), {".iostall-done-0", ".metadata"} & set(names) != set())
            )
            assert sum(name.startswith(".iostall-part") for name in names) <= 1
        time.sleep(0.01)
    said(ranks)
    assert (True, True) in seen
    assert (True, False) not in seen


def test_a_save_fails_on_all_ranks_together():
    runs = [outcome(process) for process in start("ddp", "run", "local", 1, "mismatch")]
    assert all("failed rank 1: odd cannot be saved" in run.stdout for run in runs)


def test_kills_at_random_moments(disk_path):
    run = subprocess.run(job("kills", disk_path, 20, 1), env={**os.environ, "PYTHONPATH": ROOT}, **PIPES, timeout=240)
    assert run.returncode == 0, run.stderr
    assert sum(json.loads(run.stdout)["kills"].values()) >= 20


@pytest.mark.parametrize("fault", ["power", "full-local", "full-shared"])
def test_faults_of_the_disks(make_lab, fault):
    if fault == "power" and not (os.path.exists("/dev/loop-control") and shutil.which("mkfs.ext4")):
        pytest.skip("it needs loop devices and mkfs.ext4")
    run = subprocess.run(
        ["unshare", "-m", *job("disks", fault)], env={**os.environ, "PYTHONPATH": ROOT}, **PIPES, timeout=240
    )
    assert run.returncode == 0, run.stderr


def in_lab(lab, name, *arguments, order=1):
    """Each node has a disk of its own. With ``order`` -1 the ranks change nodes."""
    places = zip(lab.nodes[::order], lab.rank_environments(), strict=True)
    master = {"MASTER_ADDR": lab.nodes[::order][0].name}
    return [
        node.start(*job(name, *(str(word).format(node=node.name) for word in arguments)), env=own | master, **PIPES)
        for node, own in places
    ]


def complete(lab):
    return sorted(int(path.parent.name.split("-")[1]) for path in lab.export.glob("run/*/.metadata"))


def test_the_nodes_restart_from_each_others_disks_while_the_uplink_is_cut(lab):
    arguments = ("fsdp", lab.shared / "run", "{node}")
    said(in_lab(lab, "resumable", *arguments, 2))
    lab.switch.run("ip", "link", "set", "storage-0", "down")
    crashed = said(in_lab(lab, "resumable", *arguments, 4, "crash"))
    swapped = said(in_lab(lab, "resumable", *arguments, 4, "crash", order=-1))
    assert (crashed["resumed"], swapped["resumed"], swapped["result"]) == ("2", "4", crashed["result"])
    assert "has not answered" in swapped["stderr"]
    assert complete(lab) == [2]
    lab.switch.run("ip", "link", "set", "storage-0", "up")
    wait_for(lambda: complete(lab) == [2, 4], 120)  # the agents have outlived the trainers


def test_training_outlives_a_hung_mount(lab):
    code = f"""
import iostall, pytest
checkpointer = iostall.Checkpointer({str(lab.shared / "run")!r}, "local")
for step in (1, 2, 3):
    checkpointer.save(step, {{"step": step}}).wait("local")
with pytest.raises(iostall.CheckpointError, match="step 3 is not on shared storage after"):
    checkpointer.drain(1)
print(flush=True)
checkpointer.drain(60)
"""
    with lab.hung_storage():
        trainer = lab.nodes[0].start(*python(code), **PIPES)
        assert trainer.stdout.readline()
    assert (outcome(trainer).returncode, complete(lab)[-1]) == (0, 3)


def test_nothing_is_committed_while_a_leaf_is_cut_off(make_lab):
    lab = make_lab(second_rail=True)
    (lab.export / "run").mkdir()
    lab.switch.run("ip", "link", "set", "node1-1", "down")
    said(in_lab(lab, "resumable", "ddp", lab.shared / "run", "{node}", 2, "crash"))
    wait_for(lambda: list(lab.export.glob("run/*/.iostall-done-0")))
    drain = outcome(lab.nodes[0].start(*IOSTALL, "checkpoint", "drain", "--timeout", "2s", **PIPES))
    assert (drain.returncode, complete(lab)) == (1, [])
    assert "waits for 1 node" in drain.stderr
    lab.switch.run("ip", "link", "set", "node1-1", "up")
    wait_for(lambda: complete(lab) == [2], 120)


@pytest.mark.parametrize(
    ("more", "states"), [("", ["normal", "warning", "stop"]), ("expires = 2020-01-01", ["requalify"])]
)
def test_the_governor_gives_way_in_the_lab(make_lab, more, states):
    lab = make_lab(rate="100mbit")
    Path("policy.toml").write_text(
        f'format = "iostall-policy"\n{more}\n[writes]\nmax_writers = 2\ncontinuous_rate = "1GB/s"'
    )
    options = [
        "--policy",
        "policy.toml",
        "--compute",
        0,
        "--gradient-kib",
        256,
        "--state-mib",
        256,
        "--until",
        states[-1],
    ]
    seen = json.loads(
        outcome(in_lab(lab, "flushing", "iostall", lab.shared / "run", "local", *options)[0], 120).stdout
    )["states"]
    assert [state for state in states if state in seen] == states


@pytest.mark.parametrize("framework", ["lightning", "trainer", "accelerate"])
def test_frameworks_resume_from_shared_storage(framework):
    run = subprocess.run(
        job("saving_frameworks", framework), env={**os.environ, "PYTHONPATH": ROOT}, **PIPES, timeout=240
    )
    assert run.returncode == 0, run.stderr
