"""The cache through iostall.Stage: right bytes whatever happens to it, its limits, and its peers."""

import gc
import json
import os
import subprocess
from pathlib import Path

import pytest

from iostall import Stage
from iostall.errors import IostallError
from tests.support.running import iostall, python, wait_for
from tests.support.staging import LARGE, content, copies, make_source, numbered, read, snapshot

pytestmark = [pytest.mark.usefixtures("no_filler"), pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


@pytest.mark.skipif(os.geteuid(), reason="mounting a small disk needs root")
def test_a_disk_that_fills_up_means_reading_the_source():
    source = make_source("data", {**numbered(8, 300_000), "big": LARGE})
    code = f"""
import iostall, os, pathlib, subprocess
subprocess.run("mkdir local; mount -t tmpfs -o size=2m none local", shell=True, check=True)
from iostall.stage.store.cache import Cache
Cache.free_bytes = lambda _: 10**9  # as when another writer takes the room at the last moment
stage = iostall.Stage("data", "local")
for name in sorted(os.listdir("data")) * 2:
    assert stage.open(name).read() == pathlib.Path(stage.path(name)).read_bytes() == open("data/" + name, "rb").read()
failures = stage._job.counts.totals()["failures"]
print(failures, iostall.Stage("data", "local/more").path("big") == {str(source / "big")!r})
"""
    result = subprocess.run(["unshare", "--mount", *python(code)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[0]) > 0
    assert result.stdout.split()[1] == "True"


def test_the_oldest_dataset_goes_first_and_none_that_is_in_use():
    stages = {}
    for name in ("running", "old", "recent", "new"):
        stage = stages[name] = Stage(make_source(name, sizes := numbered(10, 96_000)), "local", 3_000_000)
        for file in sizes:
            read(stage, file)
        if name != "running":
            stage.close()
    held = json.loads(iostall("stage", "status", "--dir", "local", "--json").stdout)["datasets"]
    assert {Path(one["source"]).name: (one["files"], one["in_use"]) for one in held} == {
        "running": (10, True),
        "old": (0, False),
        "recent": (10, False),
        "new": (10, False),
    }
    result = iostall("stage", "clear", "--dir", "local")
    assert (result.returncode, len(copies())) == (1, 10)
    assert "which a running job uses" in result.stderr


def test_the_source_is_never_written_and_links_lead_nowhere():
    source = make_source("local/data", {"x": 100, "sub/deep/y": 100, "sub/x": 200, "private/z": 100})
    Path("local/secret").write_bytes(b"secret")
    for name, target in {"out": "../secret", "up": "..", "down": "sub/deep", "alias": "private/z"}.items():
        (source / name).symlink_to(target)
    before = snapshot(source)
    for inside in (source, source / "cache", source / "down/cache"):
        with pytest.raises(IostallError, match="inside the source"):
            Stage(source, inside)
    with Stage(source, "local", exclude="private") as stage:
        for name in ("out", "up/secret", "../secret", "sub/../../secret"):
            assert read(stage, source / name) == b"secret"
            assert not stage.path(source / name).startswith(stage._job.cache.root)
        assert read(stage, "alias") == read(stage, "private/z")
        assert not copies()
        assert read(stage, "down/../x") == content("sub/x", 200)
        assert read(stage, "x") == content("x", 100)
        assert all(not path.stat().st_mode & 0o077 for path in Path(stage._job.cache.root).rglob("*") if path.exists())
    assert iostall("stage", "clear", "--dir", "local").returncode == 0
    assert not copies()
    assert snapshot(source) == before
    assert Path("local/secret").exists()


def test_copies_go_when_the_job_ends_or_is_killed_or_their_time_is_up(filler):
    source = make_source("data", {"x": 100})
    stage = Stage(source, "local", keep="job")
    read(stage, "x")
    assert copies()
    del stage
    gc.collect()
    assert not copies()

    code = (
        "import iostall, os; s = iostall.Stage('data', 'local', keep='job'); print(s.path('x'), flush=True); os.abort()"
    )
    assert "iostall-stage" in subprocess.run(python(code), capture_output=True, text=True).stdout
    wait_for(lambda: not copies())

    result = iostall("stage", "fill", source, "--dir", "local", "--keep", "1.5s", "--json")
    assert (json.loads(result.stdout)["held_files"], len(copies())) == (1, 1)
    wait_for(lambda: not copies())


def test_a_fill_obeys_the_policy_and_reports_what_did_not_fit():
    source = make_source("data", {**numbered(20, 100_000), "skip/x": 5})
    Path("policy.toml").write_text('format = "iostall-policy"\n[writes]\nmax_writers = 1\ncontinuous_rate = "1MB/s"\n')
    options = ["--dir", "local", "--size", "1.6MB", "--exclude", "skip", "--policy", "policy.toml", "--json"]
    result = json.loads(iostall("stage", "fill", source, *options).stdout)
    assert (result["files"], result["held_files"], result["files_without_room"]) == (20, 15, 5)
    assert result["seconds"] > 1.2
