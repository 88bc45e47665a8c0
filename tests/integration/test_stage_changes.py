"""A source on a local disk that changes while real jobs and fills stage it."""

import json
import os
import subprocess
import threading
from pathlib import Path

from iostall import Stage
from tests.support.running import iostall, job, python, report
from tests.support.staging import content, copies, make_source, read

STAGED = ["--stage", "data", "--stage-dir", "local"]


def test_every_read_gives_a_version_that_the_disk_could_have_given():
    source = make_source("data", {"x": 1})
    result = subprocess.run(job("staged_changes", source, source, 40), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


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
