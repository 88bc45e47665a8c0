"""No secret of a command line, the environment, a URL or a mount reaches what iostall stores or prints."""

import json
import os
import shutil
import socket
import tarfile
from pathlib import Path

import pytest

from iostall.audit.saved import read_saved
from iostall.formats.redact import HIDDEN
from iostall.pacing.policy import parse_policy
from tests.support.planted_secrets import FORMS, MARK, planted
from tests.support.running import ROOT, iostall, python, report
from tests.support.synthetic_matrix import FakeMatrix

STORED = ROOT / "tests/fixtures/format-1"


def files_with(text, *folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if text.encode() in path.read_bytes()]


def unpack(archive):
    with tarfile.open(archive) as tar:
        for member in tar:
            Path("out", member.name.replace("/", "-")).write_bytes(tar.extractfile(member).read())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_run_keeps_slurms_ids_and_no_secret():
    environment = {**os.environ, "SLURM_JOB_ID": "4711", "HARMLESS": MARK + "x"}
    words = [word for form in FORMS for word in planted(form, MARK + "x")]
    result = iostall("run", "--", "true", *words, env=environment)
    assert report("iostall-4711")["run"]["slurm_job_id"] == "4711"
    assert files_with(MARK + "x", "iostall-4711") == []
    assert MARK + "x" not in result.stderr + iostall("run", "--", f"PW={MARK}x", "true").stderr


def test_a_matrix_keeps_no_secret_that_its_training_prints(disk_path):
    training = [*python("import os, sys; sys.exit(f'bad {sys.argv[1:]} {os.getenv(\"HOOK\")}')"), "--pw", "tiger-one"]
    options = ["--quick", "--phases", "A", "-o", "rec", "--json"]
    result = iostall("matrix", disk_path, *options, "--", *training, env={**os.environ, "HOOK": "tiger-two"})
    assert json.loads(result.stdout)["stopped"].endswith(f"its last line: bad ['--pw', '{HIDDEN}'] {HIDDEN}")
    assert "tiger" not in result.stdout + result.stderr
    assert files_with("tiger", "rec") == []


def test_isolate_names_no_argument_of_a_program_that_it_stops():
    Path("data").mkdir()
    Path("train.py").write_text("import subprocess, sys; subprocess.run(['cp', sys.argv[1], 'x'])")
    result = iostall("isolate", "--data", "data", "-o", "rec", "--", python("")[0], "train.py", "tiger")
    assert "about to run cp" in result.stderr
    assert "tiger" not in result.stdout + result.stderr
    assert {log.stat().st_mode & 0o777 for log in Path("rec").rglob("*.log")} == {0o600}


def test_the_secrets_in_a_stored_recording_are_not_passed_on():
    (part,) = shutil.copytree(STORED / "recording", Path("rec")).iterdir()
    edit(part / "manifest.json", '"train.py"', '"train.py", "--pw", "tiger", "https://hooks.example.com/tiger"')
    source = report()["mounts"][0]["source"]
    edit(part / "journal.jsonl", f'"source": "{source}"', '"source": ":s3,secret_access_key=tiger:bucket"')
    Path("out").mkdir()
    results = [
        iostall("report", "rec", "--json", "--html", "out/report.html", "--trace", "out/trace.json"),
        iostall("compare", "rec", "rec", "--json", "--html", "out/compare.html"),
        iostall("handoff", "rec", "-o", "out.tar"),
    ]
    assert [(result.returncode, "tiger" in result.stdout + result.stderr) for result in results] == [(0, False)] * 3
    unpack("out.tar")
    assert files_with("tiger", "out") == []
    assert json.loads(results[0].stdout)["verdict"] == report(STORED / "recording")["verdict"]
    assert files_with("tiger", "rec") != []


def test_the_output_in_a_stored_matrix_is_not_passed_on():
    run = FakeMatrix()
    run.parts[1].note("log", text="HOOK=tiger", output=True)
    run.note("stopped", reason="rank 1 ended; its last line: tiger", cause="failure")
    run.run()
    for part in run.parts:
        edit(part.path / "manifest.json", '"redacted": true,', "")
        edit(part.path / "journal.jsonl", "filer9:/export", "https://dav.example.com/tiger")
    Path("out").mkdir()
    assert report()["matrix"]["stopped"] == f"rank 1 ended; its last line: {HIDDEN}"
    assert iostall("handoff", "rec", "-o", "out.tar").returncode == 0
    unpack("out.tar")
    assert files_with("tiger", "out") == []


def test_the_secrets_in_a_stored_import_policy_or_audit_are_not_passed_on():
    (part,) = shutil.copytree(STORED / "imported", Path("rec")).iterdir()
    edit(part / "manifest.json", "iostat.txt", "https://metrics.example.com/tiger")
    Path("out").mkdir()
    assert "tiger" not in json.dumps(report("rec", "--html", "out/page.html", "--trace", "out/trace.json"))
    assert files_with("tiger", "out") == []
    policy = 'format = "iostall-policy"\n[writes]\nmax_writers = 1\ncontinuous_rate = "1MB/s"\n[fingerprint]\n'
    stored = parse_policy(policy + 'storage = ":s3,key=tiger:b (fuse.rclone)"', "test")
    assert stored.fingerprint.storage == f":s3,{HIDDEN} (fuse.rclone)"
    audit = json.loads((STORED / "audit.json").read_text())
    audit["hosts"][0]["mounts"][0]["source"] = ":s3,key=tiger:b"
    Path("audit.json").write_text(json.dumps(audit))
    assert "tiger" not in repr(read_saved(Path("audit.json")))


@pytest.mark.parametrize(
    "form",
    ["http://kim:tiger/x@{}", "http://{}/tiger", "http://{}/?key=tiger", "http://{}/a tiger", "htp://kim:tiger@{}"],
)
def test_the_error_about_a_server_names_no_secret(form):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # it takes no connection
        result = iostall("import", form.format(f"127.0.0.1:{held.getsockname()[1]}"))
    assert (result.returncode, "tiger" in result.stderr, "Traceback" in result.stderr) == (2, False, False)


def test_an_imported_label_keeps_no_secret_of_a_url():
    Path("probe.prom").write_text('# TYPE up gauge\nup{instance="https://kim:tiger@a.example.com/tiger"} 1\n')
    result = iostall("import", "probe.prom", "-o", "rec", "--json")
    assert "a.example.com" in result.stdout
    assert "tiger" not in result.stdout + result.stderr
    assert files_with("tiger", "rec") == []


def test_a_note_about_a_saved_terminal_names_no_argument():
    Path("saved.txt").write_text("$ curl -u kim:tiger x\nhello\n$ cat metrics\n# TYPE up gauge\nup 1\n")
    result = iostall("import", "saved.txt", "--json")
    assert "the output of `curl` is of no known kind" in result.stderr
    assert "tiger" not in result.stdout + result.stderr
