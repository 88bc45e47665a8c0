"""What a provider gets, and what --redact keeps from them."""

import csv
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from iostall.recording.schema import State
from tests.support.running import iostall, report
from tests.support.synthetic import FakePart
from tests.support.synthetic_matrix import FakeMatrix


def handoff(*options, name="out.tar.gz"):
    run = iostall("handoff", "rec", "-o", name, *options)
    assert run.returncode == 0, run.stderr
    with zipfile.ZipFile(name) if name.endswith(".zip") else tarfile.open(name) as archive:
        archive.extractall("unpacked", **({"filter": "data"} if hasattr(archive, "extraction_filter") else {}))
    return Path("unpacked/iostall-handoff")


def leaks(folder, *secrets):
    blobs = [os.fsencode(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*")]
    return [secret for secret in secrets if any(secret.encode() in blob for blob in blobs)]


def failed_matrix(hosts):
    run = FakeMatrix(hosts=hosts)
    run.parts[1].note("log", text="a request for /mnt/vast/team/x/1 has hung; sam@10.1.2.3 and /home/kim/y did not")
    run.parts[1].note("log", text="wandb: project tiger", output=True)
    run.parts[0].note("future", secret="zebra")
    run.note("stopped", reason=f"rank 1 on {hosts[1].partition('.')[0]} ended; its last line: tiger", cause="failure")
    run.run(E={"slower": 0.2})
    (run.parts[0].path / "notes.txt").write_text("private")


@pytest.mark.parametrize("name", ["out.tar.gz", "out.zip"])
def test_the_archive_holds_the_breach_and_the_evidence(name):
    failed_matrix(["gpu0", "=cmd|<b>[x](y)"])
    folder = handoff(name=name)
    summary = (folder / "SUMMARY.md").read_text()
    for expected in (
        "### Phase E: collectives + checkpoints",
        "Breach: training_degradation 20%",
        r"Source group: gpu0, =cmd\|\<b\>\[x\](y)",
        "Destination: filer9:/export",
        "When: 2027-01-15T08:01:01.000Z to 2027-01-15T08:01:11.000Z",
        "share any of those queues or uplinks",
    ):
        assert expected in summary
    assert "project tiger" in (folder / "logs/rank-1.log").read_text()
    with open(folder / "counters/interfaces.csv", newline="") as file:
        assert {row["host"] for row in csv.DictReader(file)} == {"gpu0", "'=cmd|<b>[x](y)"}
    assert (
        json.loads((folder / "result.json").read_text())["phases"] == report(folder / "recording")["matrix"]["phases"]
    )
    assert leaks(folder, "private", "gpu0") == ["gpu0"]


def test_redaction_masks_every_file_and_changes_no_figure():
    failed_matrix(["dgx-a1.corp.example", "dgx-a2.corp.example"])
    folder = handoff("--redact")
    assert leaks(folder, "dgx", "corp", "vast", "team", "filer9", "sam@", "10.1.2.3", "kim", "tiger", "zebra") == []
    masked, plain = json.loads((folder / "result.json").read_text()), report()["matrix"]
    assert (masked["cluster"]["hosts"], masked["stopped"]) == (["host-1", "host-2"], "rank 1 on host-2 ended")
    assert masked["phases"]["E"]["checks"] == plain["phases"]["E"]["checks"]


def test_a_traced_job_can_be_handed_off_masked():
    part = FakePart(Path("rec"), "dgx-a1", job={"slurm_job_id": "987654321"})
    mount = part.mount("/lustre/kim")
    part.note("path", target=mount, state=State.READ, activity=3, path="/lustre/kim/x rays/patient.dcm")
    part.rank(wait=[0.3] * 50, blocked=1.6, on=(State.READ, mount), request_bytes=4096)
    part.finish()
    folder = handoff("--redact")
    assert leaks(folder, "dgx", "kim", "patient", "train.py", "server:", "987654321") == []
    assert f"## {report()['verdict']['cause']}" in (folder / "SUMMARY.md").read_text()
    assert report()["verdict"]["storage"]


def test_nothing_is_overwritten_or_left_behind():
    FakeMatrix().run()
    Path("out.tar.gz").write_text("mine")
    assert "--force" in iostall("handoff", "rec", "-o", "out.tar.gz").stderr
    assert Path("out.tar.gz").read_text() == "mine"
    assert "No limit was broken" in (handoff("--force") / "SUMMARY.md").read_text()
    shutil.rmtree("unpacked")
    assert iostall("handoff", "missing", "-o", "other.zip").returncode == 2
    assert sorted(os.listdir()) == ["out.tar.gz", "rec"]
