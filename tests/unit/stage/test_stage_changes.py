"""A source on a local disk that changes while it is staged."""

import os
import pickle
import time
from pathlib import Path

import pytest

from iostall import Stage
from iostall.stage import file_systems, source_file
from tests.support.running import wait_for
from tests.support.staging import (
    LARGE,
    connect,
    content,
    copies,
    counts,
    free_ports,
    make_source,
    numbered,
    read,
    replace,
)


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
                    stage._job.shared.send("ahead", str(source), [["big", 0, 1 << 20]])
                wait_for(lambda before=before: counts(stage)["background_bytes"] > before["background_bytes"])
                assert file.read() == content(version, LARGE)
