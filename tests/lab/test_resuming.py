"""Real distributed jobs, frameworks and faults: what was saved comes back bit for bit."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.resuming import said
from tests.support.running import IOSTALL, PIPES, ROOT, job, outcome, python, wait_for

pytestmark = pytest.mark.usefixtures("own_agent")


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
