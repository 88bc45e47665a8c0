"""A source that changes while it is staged, on a local disk and on the lab's sshfs."""

import json
import os
import pickle
import subprocess
import threading
import time
from pathlib import Path

import pytest

from iostall import Stage
from iostall.stage import file_systems, source_file
from iostall.stage.job import Job
from tests.running import IOSTALL, iostall, job, python, report, wait_for
from tests.staging import LARGE, connect, content, copies, counts, free_ports, make_source, numbered, read

LONG_AGO = 1_600_000_000
STAGED = ["--stage", "data", "--stage-dir", "local"]


@pytest.fixture
def no_filler(monkeypatch):
    monkeypatch.setattr(Job, "start_filler", lambda _: None)


def replace(path, data):
    """As `cp -p` and `mv` would: every version has the same time."""
    new = Path(f"{path}.new")
    new.write_bytes(data)
    os.utime(new, (LONG_AGO, LONG_AGO))
    os.replace(new, path)
    time.sleep(0.03)


def test_every_read_gives_a_version_that_the_disk_could_have_given():
    source = make_source("data", {"x": 1})
    result = subprocess.run(job("staged_changes", source, source, 40), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_read_gives_a_version_that_sshfs_could_have_given(make_lab):
    lab = make_lab(1, rate="10gbit")
    lab.nodes[0].run(*job("staged_changes", lab.shared, lab.export, 40))


def test_every_library_sees_what_the_jobs_child_changed():
    make_source("data", {"x": 1})
    result = iostall("run", "-o", "rec", *STAGED, "--", *job("staged_formats"))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "held before": [1],
        "held after": [1],
        "external": "The file changed since its staged copy was opened",
        "replaced": [2],
        "rewritten": [3],
        "swapped": [4],
        "deleted": "data/set/small.npy",
    }
    staging = report()["staging"]
    assert staging["hit_bytes"] > 50_000_000
    assert staging["failures"] == 0


def test_no_open_mixes_a_partly_copied_file_with_its_replacement(no_filler):
    source = make_source("data", {"big": LARGE})
    with Stage(source, "local") as stage, stage.open("big") as earlier:
        head = earlier.read(4 << 20)
        replace(source / "big", content("new", LARGE))
        assert read(stage, "big") == content("new", LARGE)
        assert head + earlier.read() == content("big", LARGE)
        assert read(stage, "big") == content("new", LARGE)


def test_a_partly_copied_file_follows_a_rewrite_in_place(no_filler):
    source = make_source("data", {"big": LARGE})
    with Stage(source, "local") as stage, stage.open("big") as file:
        file.read(4 << 20)
        (source / "big").write_bytes(content("new", LARGE + 10))
        assert file.seek(0, os.SEEK_END) == LARGE + 10
        file.seek(0)
        assert file.read(10) + file.read() == content("new", LARGE + 10)


def test_a_complete_copy_keeps_its_version_after_another_open_has_sealed_it(no_filler):
    source = make_source("data", {"big": LARGE})
    with Stage(source, "local") as stage, stage.open("big") as file:
        file.read()
        stage.path("big")
        (source / "big").write_bytes(content("new", LARGE))
        assert read(stage, "big") == content("new", LARGE)
        file.seek(0)
        is_old = file.read() == content("big", LARGE)
        assert is_old


def test_a_broken_promise_fails_the_read_that_would_mix_versions(no_filler):
    source = make_source("data", {"replaced": LARGE, "protected": LARGE})
    with Stage(source, "local", immutable=True) as stage:
        for name in ("replaced", "protected"):
            with stage.open(name) as file:
                file.read(4 << 20)
        replace(source / "replaced", content("new", LARGE))
        (source / "protected").chmod(0o400)
        with stage.open("protected") as file:
            assert file.read(10) + file.read() == content("protected", LARGE)
        with stage.open("replaced") as file:
            file.read(10)
            with pytest.raises(OSError, match="changed while its staged copy was read"):
                file.read()
        assert read(stage, "replaced") == content("new", LARGE)


def test_a_file_that_changed_within_a_tick_is_not_copied(no_filler, monkeypatch):
    """On a mount with times in whole seconds, the second write leaves the status as it was."""
    now_ns = time.time_ns() // 10**9 * 10**9
    status = file_systems.Status(0o100644, 1, 3, now_ns, now_ns)
    monkeypatch.setattr(source_file, "read_status", lambda *_: status)
    source = make_source("data", {"x": 3})
    with Stage(source, "local") as stage:
        for clock_ns, data in ((now_ns + 10**8, b"one"), (now_ns + 9 * 10**8, b"two"), (now_ns - 10**10, b"six")):
            monkeypatch.setattr(source_file.time, "time_ns", lambda clock_ns=clock_ns: clock_ns)
            (source / "x").write_bytes(data)
            assert read(stage, "x") == data
        assert not copies()
        monkeypatch.setattr(source_file.time, "time_ns", lambda: now_ns + 3 * 10**9)
        assert read(stage, "x") == b"six"
        assert copies()


def test_a_file_that_changes_while_it_is_copied_is_not_kept(no_filler, monkeypatch):
    source = make_source("data", {"x": 1000})
    original = source_file.SourceFile.read

    def torn_read(file, start, end):
        head = original(file, start, 500)
        (source / "x").write_bytes(content("new", 1000))
        return head + original(file, 500, end)

    monkeypatch.setattr(source_file.SourceFile, "read", torn_read)
    with Stage(source, "local") as stage:
        assert read(stage, "x") == content("new", 1000)
        assert not copies()


def test_a_path_stays_readable_after_its_copy_is_outdated(no_filler):
    source = make_source("data", {"x.jpg": 50_000})
    with Stage(source, "local") as stage:
        path = Path(stage.path("x.jpg"))
        used_bytes = stage._job.cache.used_bytes()
        replace(source / "x.jpg", content("new", 50_000))
        assert read(stage, "x.jpg") == path.read_bytes() == content("new", 50_000)
    with Stage(source, "local") as later:
        assert len(copies()) == 1
        assert later._job.cache.used_bytes() == used_bytes


def test_a_source_that_is_a_link_may_be_pointed_elsewhere(no_filler):
    make_source(".", {"v1/x": 100, "v2/x": 100})
    os.symlink("v1", "latest")
    with Stage("latest", "local") as stage:
        assert read(stage, "x") == content("v1/x", 100)
        os.symlink("v2", "new")
        os.replace("new", "latest")
        assert read(stage, "latest/x") == content("v2/x", 100)
        assert read(stage, "x") == read(pickle.loads(pickle.dumps(stage)), "x") == content("v2/x", 100)


def test_the_home_folder_is_expanded_in_every_path(no_filler, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(make_source("home", {"data/x": 100, "data/private/y": 100})))
    Path("home/policy.toml").write_text(
        'format = "iostall-policy"\n[writes]\nmax_writers = 1\ncontinuous_rate = "1GB/s"\n'
    )
    with Stage("~/data", "~/local", exclude=["~/data/private"], policy="~/policy.toml") as stage:
        assert read(stage, "~/data/private/y") == content("data/private/y", 100)
        assert not copies("home/local")
        assert [Path(stage.path("~/data/x"))] == [path.resolve() for path in copies("home/local")]
    assert iostall("stage", "clear", "--dir", "~/local", "~/data").returncode == 0
    assert not copies("home/local")
    assert not (tmp_path / "~").exists()


def test_peers_serve_the_version_that_the_asker_sees(monkeypatch):
    monkeypatch.setenv("IOSTALL_PEER_KEY", "0123456789abcdef")
    peers = [f"127.0.0.1:{port}" for port in free_ports(2)]
    sizes = {**numbered(8, 20_000), "big": LARGE}
    source = make_source("data", sizes)
    with (
        Stage(source, "local0", peers=peers, listen=peers[0]) as stage,
        Stage(source, "local1", peers=peers, listen=peers[1]),
    ):
        wait_for(lambda: connect(peers[1])).close()
        for version in ("first", "second"):
            before = counts(stage)["peer_bytes"]
            for name, size in sizes.items():
                replace(source / name, content(version + name, size))
                assert read(stage, name) == content(version + name, size)
            assert counts(stage)["peer_bytes"] - before > LARGE / 4


def test_the_filler_follows_a_file_that_was_replaced():
    source = make_source("data", {"big": LARGE})
    with Stage(source, "local") as stage:
        for version in ("first", "second"):
            replace(source / "big", content(version, LARGE))
            with stage.open("big") as file:
                before = counts(stage)
                for _ in range(40):  # so that each of the filler's threads has the file open
                    stage._job.board.send("ahead", str(source), [["big", 0, 1 << 20]])
                wait_for(lambda before=before: counts(stage)["background_bytes"] > before["background_bytes"])
                assert file.read() == content(version, LARGE)


def test_a_fill_reports_a_file_that_keeps_changing():
    source = make_source("data", {"growing": 100, "still": 100})
    code = """
import sys, time
from iostall.stage import source_file
from iostall.cli.main import main
source_file._SHORT_TICK_NS = 10**9
sys.argv[1:] = ["stage", "fill", "data", "--dir", "local", "--json"]
main()
"""
    done = threading.Event()

    def keep_touching():
        while not done.wait(0.02):
            os.utime(source / "growing")

    toucher = threading.Thread(target=keep_touching)
    toucher.start()
    result = subprocess.run(python(code), capture_output=True, text=True)
    done.set()
    toucher.join()
    filled = json.loads(result.stdout)
    assert (result.returncode, filled["held_files"], filled["failed_files"]) == (1, 1, 1)
    assert "growing: it is still changing" in filled["problems"][0]


HITS = """
import iostall, json, sys
with iostall.Stage(sys.argv[1], sys.argv[2], immutable=len(sys.argv) > 3) as stage:
    heads = [stage.open(name).read()[:3].decode() for name in ("small", "big")]
    print(json.dumps([heads, stage._job.tally.totals()["hit_bytes"]]))
"""


def test_a_later_job_on_sshfs_reuses_copies_only_if_asked(make_lab):
    lab = make_lab(1, rate="10gbit")
    node = lab.nodes[0]
    sizes = {"small": 20_000, "big": LARGE}

    def publish(head):
        """Only the first bytes differ, so nothing but a full read tells the versions apart."""
        for name, size in sizes.items():
            replace(lab.export / name, head + content(name, size - 3))

    def run(local, *immutable):
        return json.loads(node.run(*python(HITS), lab.shared, local, *immutable))

    publish(b"old")
    assert run("local") == [["old", "old"], 0]
    publish(b"new")
    assert run("local") == [["new", "new"], 0]
    assert run("local", "immutable") == [["new", "new"], sum(sizes.values())]
    assert run("local") == [["new", "new"], 0]

    fill = [*IOSTALL, "stage", "fill", lab.shared, "--dir", "local", "--json"]
    publish(b"end")
    assert json.loads(node.run(*fill))["copied_bytes"] == sum(sizes.values())
    assert run("local") == run("local") == [["end", "end"], sum(sizes.values())]

    run("other")
    assert json.loads(node.run(*fill, "--dir", "other", "--immutable"))["copied_bytes"] == 0
    assert run("other") == [["end", "end"], sum(sizes.values())]


CACHED_STATUS = """
import iostall, os, sys
mount, export = sys.argv[1:]
with iostall.Stage(mount, "local") as stage:
    for name in ("small", "big"):
        stage.open(name).read(1 << 20)
        os.stat(f"{mount}/{name}")
        os.replace(f"{export}/{name}.next", f"{export}/{name}")
        assert stage.open(name).read() == open(f"{export}/{name}", "rb").read(), name
"""


def test_a_status_that_sshfs_has_cached_hides_no_change(make_lab):
    lab = make_lab(1, rate="10gbit")
    node = lab.nodes[0]
    for name, size in {"small": 20_000, "big": LARGE}.items():
        replace(lab.export / name, b"old" + content(name, size))
        replace(lab.export / f"{name}.next", b"new" + content(name, size))
        os.utime(lab.export / name, (LONG_AGO, LONG_AGO - 1))
    os.mkdir("mount")
    server = node.run("findmnt", "-no", "SOURCE", lab.shared).strip()
    node.start("sshfs", "-f", "-o", "directport=7777,attr_timeout=600,entry_timeout=600", server, "mount")
    wait_for(lambda: "small" in node.run("ls", "mount"))
    node.run(*python(CACHED_STATUS), os.path.abspath("mount"), lab.export)


REPLACED_DURING_THE_OPEN = """
import iostall, os, sys
from iostall.stage import source_file
mount, export = sys.argv[1:]
original = source_file.read_status

def replace_first(*arguments):
    if os.path.exists(f"{export}/x.next"):
        os.replace(f"{export}/x.next", f"{export}/x")
    return original(*arguments)

source_file.read_status = replace_first
with iostall.Stage(mount, "local") as stage:
    stage.open("x").read()
    print(stage.open("x").read(3).decode())
"""


def test_sshfs_cannot_pass_off_an_open_file_as_its_replacement(make_lab):
    lab = make_lab(1, rate="10gbit")
    replace(lab.export / "x", b"old" + content("x", 20_000))
    replace(lab.export / "x.next", b"new" + content("x", 20_000))
    assert lab.nodes[0].run(*python(REPLACED_DURING_THE_OPEN), lab.shared, lab.export) == "new\n"


SLOW_WRITE = """
import mmap, os, sys
mapped = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, access=mmap.ACCESS_READ)
print(flush=True)
input()
os.write(os.open("data/x", os.O_WRONLY), mapped)
"""


def test_a_write_that_outlasts_a_tick_is_not_copied_half_done(make_lab, no_filler):
    """The write sets the file's times, and then waits for its own data, which is mapped from a server that hangs."""
    lab = make_lab(1)
    (lab.export / "new").write_bytes(content("new", 20_000))
    source = make_source("data", {"x": 20_000})
    before_ns = (source / "x").stat().st_ctime_ns
    writer = lab.nodes[0].start(*python(SLOW_WRITE), lab.shared / "new", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    with Stage(source, "local") as stage:
        reader = threading.Thread(target=read, args=(stage, "x"))
        with lab.hung_storage():
            os.write(writer.stdin.fileno(), b"\n")
            wait_for(lambda: (source / "x").stat().st_ctime_ns != before_ns)
            time.sleep(0.03)
            reader.start()
            reader.join(0.3)
        writer.communicate()
        reader.join()
        assert read(stage, "x") == content("new", 20_000)


def test_a_job_that_waits_for_its_checks_is_told_to_declare_the_source_immutable(make_lab):
    lab = make_lab(1, latency_seconds=0.002)
    make_source(lab.export / "data", numbered(40, 2000))
    source = lab.shared / "data"
    lab.nodes[0].run(*IOSTALL, "stage", "fill", source, "--dir", "local")
    command = ["--stage", source, "--stage-dir", "local", "--", *job("staged_training", source, "--epochs", 3)]
    lab.nodes[0].run(*IOSTALL, "run", "-o", "rec", *command)
    result = report()
    assert result["staging"]["hit_fraction"] == 1
    assert "checks against the source took" in result["staging"]["summary"]
    assert "add --stage-immutable" in result["findings"][0]["remedy"]
