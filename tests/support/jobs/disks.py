"""Faults of the disks themselves: disks.py power|full-local|full-shared. It mounts, so run it under `unshare -m`."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import iostall
from tests.support.services import kill_agent


def run(command):
    subprocess.run(command, shell=True, check=True)


def state_of(step, megabytes=4):
    return {"weights": torch.arange(megabytes << 18, dtype=torch.int32) + step}


def restored(megabytes=4):
    checkpointer = iostall.Checkpointer("shared/run", "local/run")
    state = state_of(0, megabytes)
    step = checkpointer.load(state)
    checkpointer.close()
    assert torch.equal(state["weights"], state_of(step, megabytes)["weights"])
    return step


def power():
    """A copy of an image holds only what the file system inside it has written out."""
    for disk in ("local", "shared"):
        run(f"truncate -s 64M {disk}.img && mkfs.ext4 -q {disk}.img && mount -o loop,commit=600 {disk}.img {disk}")
    checkpointer = iostall.Checkpointer("shared/run", "local/run")
    checkpointer.save(1, state_of(1)).wait("shared")
    run("echo lost > shared/unsynced && cp --sparse=always shared.img shared-after.img")
    checkpointer.save(2, state_of(2)).wait("local")
    run("cp --sparse=always local.img local-after.img")
    checkpointer.close()
    kill_agent()
    run("umount -l local shared && mount -o loop shared-after.img shared")
    assert not os.path.exists("shared/unsynced") or not os.path.getsize("shared/unsynced")
    assert restored() == 1
    kill_agent()
    run("mount -o loop local-after.img local")
    assert restored() == 2


def full(disk):
    run(f"mount -t tmpfs -o size=16m tmpfs {disk}")
    checkpointer = iostall.Checkpointer("shared/run", "local/run", keep=1)
    checkpointer.save(1, state_of(1)).wait()
    run(f"head -c 10M /dev/zero > {disk}/foreign")
    checkpointer.save(2, state_of(2))
    with pytest.raises(iostall.CheckpointError, match="No space left"):
        checkpointer.drain(60)
    assert restored() == (1 if disk == "local" else 2)
    os.remove(f"{disk}/foreign")
    try:
        checkpointer.save(3, state_of(3))
    except iostall.CheckpointError as error:
        assert "nevertheless" in str(error)  # noqa: PT017
    checkpointer.drain(60)
    checkpointer.close()
    shutil.rmtree("local/run")
    assert restored() == 3


os.mkdir("local")
os.mkdir("shared")
try:
    if sys.argv[1] == "power":
        power()
    else:
        full(sys.argv[1].removeprefix("full-"))
finally:
    kill_agent()
