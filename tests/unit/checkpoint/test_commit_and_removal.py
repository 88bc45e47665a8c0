"""After a restart in another node order, the new node 0 removes the flush that the old node 0 is committing."""

import contextlib
import errno
import itertools
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from iostall.checkpoint.agent.flushing import Flusher
from iostall.checkpoint.store import digest, shared, survey
from iostall.checkpoint.store.local import DURABLE, READY, LocalStore
from iostall.checkpoint.store.manifest import MANIFEST, METADATA, STATE, Entry, Manifest, new_name
from iostall.pacing.limits import DestinationLimits
from iostall.pacing.settings import settings_for
from iostall.storage.files import FileBackend
from iostall.storage.mounts import MissingMountError

CONTENTS = {METADATA: b"index", "__0_0.distcp": b"weights"}
FILES = {name: Entry(len(data), digest.of_bytes(data), 0) for name, data in CONTENTS.items()}
OLD = Manifest(
    name=new_name(1), kind=STATE, run="old", pinned=False, keep=3, label=None, nodes=1, files=FILES, ranks=[], job="old"
)
NEW = replace(OLD, name=new_name(2, OLD.serial), run="new", job="new")
FOLDER = Path("run", OLD.name)


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def ready_to_commit(*, is_replaced=False):
    """Returns the old node 0's local checkpoint, and its agent's pass over the queue."""
    for name in ("run", "local"):
        shutil.rmtree(name, ignore_errors=True)
    store = LocalStore.create(Path("local"), settings_for("run", None, None))
    checkpoint = store.checkpoint(OLD.name)
    checkpoint.begin(0)
    (checkpoint.data / METADATA).write_bytes(CONTENTS[METADATA])
    checkpoint.seal(OLD)
    checkpoint.mark(READY)
    FOLDER.mkdir(parents=True)
    for name, data in {shared.INTENT: OLD.encode(), "__0_0.distcp": b"weights", f"{shared.DONE}0": b""}.items():
        (FOLDER / name).write_bytes(data)
    if is_replaced:
        Path("run", NEW.name).mkdir()
        Path("run", NEW.name, METADATA).touch()
    limits = DestinationLimits(store.settings())
    flusher = Flusher(store, limits, is_urgent=lambda: True, keep_alive=lambda: None, on_flushed=lambda _: None)
    return checkpoint, lambda: flusher.work([checkpoint])


def remove():
    shared.retain(FileBackend(Path("run")), NEW, None, OLD.serial)


def looks_complete_but_is_damaged():
    names = {path.name for path in FOLDER.glob("*")}
    return METADATA in names and not names >= {MANIFEST, *FILES}


class Stepped(threading.Thread):
    """Runs an agent's work, and stops before each of its changes to shared storage."""

    def __init__(self, work):
        super().__init__(daemon=True)
        self._work = work
        self._may_go = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self.has_ended = False

    def run(self):
        try:
            with contextlib.suppress(OSError):  # the agent would try again
                self._work()
        finally:
            self.has_ended = True
            self._has_stopped.release()

    def stop_here(self):
        self._has_stopped.release()
        self._may_go.acquire()

    def step(self):
        if self.has_ended:
            return
        if self.ident:
            self._may_go.release()
        else:
            self.start()
        assert self._has_stopped.acquire(timeout=60)


@pytest.fixture
def _stepped_storage(monkeypatch):
    def stopping(change):
        def call(*arguments):
            if isinstance(thread := threading.current_thread(), Stepped):
                thread.stop_here()
            return change(*arguments)

        return call

    for name in ("write_bytes", "delete"):
        monkeypatch.setattr(FileBackend, name, stopping(getattr(FileBackend, name)))
    monkeypatch.setattr(os, "rename", stopping(os.rename))


@pytest.mark.usefixtures("_stepped_storage")
@pytest.mark.parametrize("is_replaced", [False, True])
def test_no_order_of_the_two_leaves_a_damaged_checkpoint(is_replaced):
    outcomes = set()
    for order in itertools.product(range(4), range(6), (1, 2, 20)):
        checkpoint, commit = ready_to_commit(is_replaced=is_replaced)
        agents = itertools.cycle([Stepped(commit), Stepped(remove)])
        for steps in (*order, 20, 20):
            agent = next(agents)
            for _ in range(steps):
                agent.step()
                assert not looks_complete_but_is_damaged(), order
        assert not looks_complete_but_is_damaged(), order
        assert is_replaced or checkpoint.has(DURABLE) == (FOLDER / METADATA).exists(), order
        outcomes.add((FOLDER / METADATA).exists())
    assert outcomes == {False, True}


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_commit_whose_node_was_lost_is_removed_once_a_newer_one_is_complete(is_replaced):
    ready_to_commit(is_replaced=is_replaced)
    (FOLDER / MANIFEST).write_bytes(OLD.encode())
    remove()
    assert FOLDER.exists() != is_replaced


def test_full_storage_does_not_stop_the_removal(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    ready_to_commit()
    monkeypatch.setattr(FileBackend, "write_bytes", refuse)
    remove()
    assert not FOLDER.exists()


def test_an_agent_that_died_after_a_late_commit_withdraws_it():
    checkpoint, commit = ready_to_commit()
    (FOLDER / "__0_0.distcp").unlink()
    (FOLDER / METADATA).write_bytes(CONTENTS[METADATA])
    commit()
    assert ((FOLDER / METADATA).exists(), checkpoint.has(DURABLE)) == (False, False)
    assert "was removed while it was being committed" in checkpoint.failure


def test_a_survey_looks_at_many_checkpoints_at_once(monkeypatch):
    names = [new_name(step, OLD.serial + step) for step in range(16)]
    for number, name in enumerate(names):
        Path("run", name).mkdir(parents=True)
        if number % 2:
            Path("run", name, METADATA).touch()
    together = threading.Barrier(16, timeout=60)
    listing = shared.listing

    def list_together(folder):
        together.wait()
        return listing(folder)

    monkeypatch.setattr(shared, "listing", list_together)
    assert survey.look(FileBackend(Path("run").absolute()), None).complete == names[1::2]


@pytest.mark.parametrize(("keep", "reads", "left"), [(3, 32, [31, 32]), (None, 16, range(17, 33))])
def test_retention_reads_many_manifests_at_once_and_only_those_it_needs(monkeypatch, keep, reads, left):
    manifests = [replace(OLD, name=new_name(step, OLD.serial + 10**12 * step)) for step in range(1, 34)]
    for manifest in manifests[:-1]:
        Path("run", manifest.name).mkdir(parents=True)
        Path("run", manifest.name, MANIFEST).write_bytes(manifest.encode())
        if manifest.step > 16:
            Path("run", manifest.name, METADATA).touch()
    together = threading.Barrier(16, timeout=60)
    manifest_in = shared.manifest_in
    folders = []

    def read_together(folder):
        folders.append(folder)
        together.wait()
        return manifest_in(folder)

    monkeypatch.setattr(shared, "manifest_in", read_together)
    shared.retain(FileBackend(Path("run")), manifests[-1], keep, 0)
    assert (len(folders), sorted(os.listdir("run"))) == (reads, [manifests[step - 1].name for step in left])


def test_a_mount_that_goes_away_during_a_commit_does_not_fail_the_checkpoint(monkeypatch):
    checkpoint, commit = ready_to_commit()
    check_sizes = Flusher._check_sizes

    def unmount_and_check(*arguments):
        os.rename("run", "away")
        outage.setattr(FileBackend, "locate", not_mounted)
        check_sizes(*arguments)

    def not_mounted(*_):
        raise MissingMountError("not mounted")

    with monkeypatch.context() as outage:
        outage.setattr(Flusher, "_check_sizes", unmount_and_check)
        with pytest.raises(MissingMountError):
            commit()
    os.rename("away", "run")
    commit()
    assert (checkpoint.failure, checkpoint.has(DURABLE)) == (None, True)
