"""The recording: what is kept, what is not, and how damage reads."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.recordings import contents, make_part
from tests.support.running import iostall, python, report, trace


def assert_refused(message, *arguments, code=2):
    result = iostall(*arguments)
    assert (result.returncode, result.stdout) == (code, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_bad_commands():
    Path("script").touch()
    assert_refused("command to run is missing", "run", "--")
    assert_refused("'no-such-program': command not found", "run", "--", "no-such-program", code=127)
    assert_refused("permission denied", "run", "--", "./script", code=126)
    assert_refused("'soon' is not a duration", "run", "--hung-after", "soon", "--", "true")
    assert os.listdir() == ["script"]


def test_what_is_no_recording():
    assert_refused("does not exist", "report", "rec")
    Path("rec").mkdir()
    assert_refused("is empty", "report", "rec")
    Path("rec/notes.txt").touch()
    assert_refused("not an iostall recording", "report", "rec")
    assert_refused("is a file", "compare", "rec/notes.txt", "rec")
    Path("rec/manifest.json").write_text('{"name": "an app"}')
    assert_refused("another tool wrote", "report", "rec")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", lambda text: text[:40], "empty, torn or not JSON"),
        ("manifest.json", lambda text: text.replace('"version": 1', '"version": 2'), "upgrade iostall"),
        ("manifest.json", lambda text: text.replace('"wall_ns"', '"wall"'), "'wall_ns' is missing"),
        ("journal.jsonl", lambda text: "", "journal is missing or torn"),
    ],
)
def test_an_unreadable_part(name, change, message):
    path = make_part() / name
    path.write_text(change(path.read_text()))
    assert_refused(message, "report", "rec")


def test_torn_files_are_read_as_far_as_they_go():
    for path in make_part().iterdir():
        if path.name != "manifest.json":
            os.truncate(path, path.stat().st_size - 5)
    result = report()
    assert (result["steps"]["count"], result["verdict"]["mount"]) == (49, "/data")
    assert sum("torn" in gap for gap in result["missing"]) >= 3
    assert "torn" in iostall("report", "rec").stdout


def test_one_damaged_part_does_not_hide_the_others():
    make_part()
    (make_part() / "manifest.json").write_text("")
    assert any("damaged" in gap for gap in report()["missing"])


def test_text_files_saved_on_windows_and_additions_of_later_releases_are_read():
    part = make_part()
    clean = report()
    with open(part / "journal.jsonl", "a") as journal:
        journal.write('{"type": "novelty", "time_ns": 1}\n')
    for name in ("manifest.json", "journal.jsonl"):
        (part / name).write_bytes(b"\xef\xbb\xbf" + (part / name).read_bytes().replace(b"\n", b"\r\n"))
    (part.parent / ".DS_Store").touch()
    assert report() == report(part) == clean


def test_an_earlier_recording_is_never_overwritten():
    trace(python("import iostall\nfor _ in range(5): iostall.step()"))
    before = contents("rec")
    trace(python("import iostall\nfor _ in range(9): iostall.step()"))
    assert before.items() < contents("rec").items()
    assert [report("rec", "--attempt", number)["steps"]["count"] for number in (1, 2)] == [5, 9]


SAVE = {"path": ["/data/out/a.pt"], "status": "durable", "step": 1, "size_bytes": 9, "saved_ns": 1, "durable_ns": None}


@pytest.mark.parametrize(
    "record",
    [
        {"type": "checkpoints", "path": "/data/out", "saves": [{**SAVE, "path": "/data/out/a.pt"}], "direct": []},
        {"type": "checkpoints", "path": "/data/out", "saves": [SAVE], "direct": [{"path": "/data/out/log"}]},
        {"type": "checkpoints", "path": "/data/out", "saves": [{"path": []}], "direct": []},
        {"type": "rerun", "options": [], "command": ["true"], "output": "", "disks": [{"path": "/nvme"}]},
    ],
)
def test_a_record_that_is_damaged_within_a_list_is_left_out(record):
    with open(make_part() / "journal.jsonl", "a") as journal:
        print(json.dumps({**record, "time_ns": 0}), file=journal)
    result = report()
    assert (result["checkpoints"], result["verdict"]["mount"]) == (None, "/data")
    assert any("has damaged lines" in gap for gap in result["missing"])


@pytest.mark.parametrize("key", ["complete", "start_unix_seconds"])
def test_a_matrix_says_that_a_trial_is_damaged(key):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/recordings/matrix-tuned", "rec")
    journal = min(Path("rec").glob("*/journal.jsonl"))
    journal.write_text(journal.read_text().replace(f'"{key}"', '"other"', 1))
    result = iostall("report", "rec", "--json")
    assert "the recording is damaged" in result.stdout, result.stderr
