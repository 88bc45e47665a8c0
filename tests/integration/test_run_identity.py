"""Shared storage says which run a destination holds. The local copies never overrule it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from iostall import CheckpointError
from iostall.checkpoint.store import manifest, shared
from iostall.storage import mounts
from iostall.storage.mounts import SeenMount
from tests.support import checkpointing
from tests.support.checkpointing import HELD_BACK, restored, state_of, steps_in
from tests.support.running import iostall as command
from tests.support.running import wait_for
from tests.support.services import kill_agent

make = checkpointing.make


def crash_with_step_2_unflushed(make, **options):
    checkpointer = make(policy=HELD_BACK, **options)
    checkpointer.save(1, state_of(1)).wait()
    checkpointer.save(2, state_of(2), pin=True).wait("local")
    checkpointer.close()
    kill_agent()


def as_release_0_1_wrote_it():
    shutil.rmtree("run/iostall-jobs", ignore_errors=True)
    for path in [*Path().rglob(manifest.MANIFEST), *Path().rglob(shared.INTENT)]:
        content = json.loads(path.read_text())
        for key in ("identity", "job", "tree", "digest"):
            content.pop(key, None)
        path.write_text(json.dumps({**content, "digest": manifest._digest(content)}))
    for path in [*Path("local").glob("*/filesystem"), *Path("local").glob("*/job.json")]:
        path.unlink()


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_removed_run_is_neither_resumed_nor_flushed_into_the_new_one(make, is_old, is_made_again):
    crash_with_step_2_unflushed(make)
    if is_old:
        as_release_0_1_wrote_it()
    shutil.rmtree("run")
    if is_made_again:
        os.mkdir("run")
    checkpointer = make()
    assert restored(checkpointer) is None
    for step in (10, 11):
        checkpointer.save(step, state_of(step)).wait()
    checkpointer.drain(60)
    assert steps_in() == [10, 11]


@pytest.mark.parametrize("is_old", [False, True])
def test_an_unflushed_checkpoint_of_the_same_run_is_resumed_and_flushed(make, is_old):
    crash_with_step_2_unflushed(make)
    if is_old:
        as_release_0_1_wrote_it()
    checkpointer = make(policy=HELD_BACK)
    assert (restored(checkpointer), steps_in()) == (2, [1])
    checkpointer.save(3, state_of(3))
    checkpointer.drain(60)
    assert steps_in() == [1, 2, 3]


def test_a_deleted_step_stays_deleted_even_in_an_outage(make):
    os.mkdir("mount")
    checkpointer = make(destination="mount/run")
    checkpointer.save(1, state_of(1)).wait()
    bad = checkpointer.save(2, state_of(2))
    bad.wait()
    shutil.rmtree(bad.path)
    assert restored(make(destination="mount/run")) == 1
    os.rename("mount", "away")
    assert restored(make(destination="mount/run")) == 1


def test_a_link_that_leads_to_another_run_gives_that_run(make):
    make(destination="b", local="elsewhere").save(7, state_of(7)).wait()
    os.mkdir("a")
    os.symlink("a", "run")
    crash_with_step_2_unflushed(make)
    os.remove("run")
    os.symlink("b", "run")
    drained = command("checkpoint", "drain")
    assert (drained.returncode, "another run has taken its place" in drained.stderr) == (1, True)
    assert (restored(make()), steps_in("a"), steps_in("b")) == (7, [1], [7])


def test_a_live_job_makes_its_removed_folder_again_but_never_enters_another_run(make):
    make(destination="other", local="elsewhere").save(7, state_of(7)).wait()
    checkpointer = make()
    checkpointer.save(1, state_of(1)).wait()
    shutil.rmtree("run")
    checkpointer.save(2, state_of(2)).wait()
    assert steps_in() == [2]
    os.rename("run", "moved")
    os.symlink("other", "run")
    with pytest.raises(CheckpointError, match="another run"):
        checkpointer.save(8, state_of(8)).wait()
    assert steps_in("other") == [7]


def test_what_a_job_saved_in_an_outage_is_flushed_after_its_end(make):
    os.mkdir("mount")
    first = make(destination="mount/run")
    first.save(1, state_of(1)).wait()
    first.close()
    os.rename("mount", "away")
    second = make(destination="mount/run")
    assert restored(second) == 1
    second.save(2, state_of(2)).wait("local")
    second.close()
    os.rename("away", "mount")
    wait_for(lambda: steps_in("mount/run") == [1, 2])


def test_a_mount_that_is_gone_is_told_from_a_removed_run():
    destination = Path("run").absolute()
    mount, _ = mounts.locate(destination, None)
    assert mounts.locate(destination, mount) == (mount, False)
    with pytest.raises(CheckpointError, match="is not mounted"):
        mounts.locate(destination, SeenMount(os.getcwd(), "nfs4"))
    with pytest.raises(CheckpointError, match="has vanished"):  # a container got the bare folder in its place
        mounts.locate(destination, SeenMount(mount.point, "nfs4"))
