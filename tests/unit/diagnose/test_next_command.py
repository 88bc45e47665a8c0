"""The command that a report ends with."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from iostall.diagnose.diagnosis import diagnose
from iostall.formats.file_kinds import checkpoints_folder
from iostall.formats.harmless_values import is_plain_value
from iostall.formats.redact import redact_command
from iostall.recorder.local_disks import is_for_scratch
from iostall.recording import schema
from iostall.recording.schema import Kind, State
from tests.support.planted_secrets import FORMS, MARK, planted
from tests.support.synthetic import FakePart

JOB = ["python", "train.py", "a b; $(rm x)"]
DISKS = [
    {"path": "/var/tmp", "free_bytes": 2e9, "is_named": False},
    {"path": "/nvme", "free_bytes": 9e11, "is_named": False},
]


def report_of(
    *, path="/data/images/1.jpg", others=(), stageable=True, cpu=0.0, wait=0.1, fstype="nfs4", rerun=(), **fields
):
    """A job that waits for half of its time. It was also seen to read the paths in ``others``."""
    part = FakePart(Path("rec"))
    mount = part.mount(fstype=fstype)
    file = part.define("file", target=mount, path=path, kind="data", written=False)
    part.note("reader", file=file, name="some", writable=False, stageable=stageable)
    for example in (path, *others):
        part.note("path", target=mount, state=State.READ, activity=Kind.FETCH, path=example)
    blocked = 0 if cpu else 7.6 * wait
    owner = part.rank(wait=np.full(100, wait), cpu=cpu, blocked=blocked, on=(State.READ, mount), request_bytes=4096)
    if rerun is not None:
        part.note("rerun", **{"options": [], "command": JOB, "output": "rec-2", "disks": DISKS, **fields})
    threads = part.finish() / f"threads-{owner}.bin"
    rows = np.fromfile(threads, [(name, "<" + code) for name, code in schema.THREADS])
    rows["file"] = file * (rows["target"] == mount)
    rows.tofile(threads)
    return diagnose([Path("rec")]).report


def test_small_files_are_staged_on_the_roomiest_disk():
    report = report_of()
    options = "-o rec-2 --stage /data/images --stage-dir /nvme --stage-immutable"
    assert report.next_command == ["iostall", "run", *options.split(), "--", *JOB]
    assert report.next_run.saved_fraction == pytest.approx(0.5, abs=0.02)
    assert "Leave out --stage-immutable" in report.next_run.summary


def test_a_disk_is_not_passed_over_for_the_first_letters_of_its_name():
    scratch = ["/optane", "/runs", "/devel/nvme", "/mnt/var"]
    system = ["/", "/opt", "/run/user/1000", "/home2", "/boot/efi"]
    assert list(filter(is_for_scratch, scratch + system)) == scratch


def test_shards_are_still_checked_and_earlier_options_stay():
    report = report_of(path="/data/set/1.tar", options=["--policy", "p.toml", "--stage", "/data/set/part"], output="")
    assert report.next_command[:7] == ["iostall", "run", "--policy", "p.toml", "--stage", "/data/set", "--"]


def test_the_remedy_and_the_command_stage_the_same_folder():
    report = report_of(others=["/data/lists/train.txt"])
    assert "--stage /data/images " in report.findings[0].remedy
    assert "--stage /data/images " in shlex.join(report.next_command)


def test_the_summary_ends_with_one_line_that_a_shell_reads_back(cli):
    report = report_of()
    assert shlex.split(cli("report", "rec").out.splitlines()[-1]) == report.next_command


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cpu": 0.76}, "Only a change to the job's code"),
        ({"stageable": False}, "No further option"),
        ({"fstype": "ext4"}, "No further option"),
        ({"disks": [{"path": "/var/tmp", "free_bytes": 1e6, "is_named": True}]}, "no local disk with 1 GB free"),
    ],
)
def test_no_command_is_given_that_would_not_help(settings, words):
    report = report_of(**settings)
    assert report.next_command is None
    assert words in report.next_run.summary


def test_a_healthy_job_has_no_next_command():
    report = report_of(wait=0.0)
    assert (report.next_command, report.next_run) == (None, None)


def test_a_recording_that_was_cut_off_gives_its_own_command():
    assert report_of(rerun=None).next_command[-3:] == ["--", "python", "train.py"]


def test_hidden_values_must_be_put_back(cli):
    report = report_of(command=["python", "train.py", "--key=<redacted>"])
    assert report.next_run.hidden_words == 1
    refused = cli(*report.next_command[1:])
    assert (refused.code, "put your own value back" in refused.err) == (2, True)


@pytest.mark.parametrize("secret", [MARK, f"hf_{MARK}abc", f"{MARK}.5", f"true{MARK}"])
def test_plain_values_let_no_secret_through(secret):
    for form in FORMS:
        command = ["python", "train.py", *planted(form, secret)]
        for words in (command, ["sh", "-c", shlex.join(command)]):
            assert MARK not in " ".join(redact_command(words, is_harmless=is_plain_value))


@pytest.mark.parametrize(
    "option", ["--db-password", "--wandbKey", "--hf_token", "--pw", "--pin", "--secret2", "--api-keys", "--passwords"]
)
@pytest.mark.parametrize("secret", ["test", "731"])
def test_a_plain_looking_value_is_hidden_after_the_name_of_a_secret(option, secret):
    setting = f"db.{option[2:]}"
    for words in ([option, secret], [f"{option}={secret}"], [f"{setting}={secret}"], [setting, secret]):
        assert secret not in " ".join(redact_command(["python", "train.py", *words], is_harmless=lambda *_: True))


def test_shell_text_keeps_its_quotes_and_lines_around_a_hidden_word(cli):
    text = "cd 'a; b'\n\tpython train.py \\\n --out \"a; b\" --hook 's e c' --to=r\\ et"
    command = redact_command(["bash", "-c", text], is_harmless=lambda value, _: value == "a; b")
    assert command[2] == "cd 'a; b'\n python train.py  --out \"a; b\" --hook <redacted> --to=<redacted>"
    report = report_of(command=command)
    assert report.next_run.hidden_words == 2
    assert shlex.split("\n".join(cli("report", "rec").out.splitlines()[-2:])) == report.next_command


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (
            "cd hidden; python train.py --epochs 3; python eval.py",
            "cd <redacted> ; python train.py --epochs 3 ; python eval.py",
        ),
        (
            "python train.py --key 'a;' --key b\\; --key c",
            "python train.py --key <redacted> --key <redacted> --key <redacted>",
        ),
    ],
)
def test_a_semicolon_between_commands_outlives_the_hidden_word_before_it(text, redacted):
    assert redact_command(["sh", "-c", text], is_harmless=is_plain_value) == ["sh", "-c", redacted]


@pytest.mark.parametrize(("other", "words"), [("0", "in place of each"), ("1", "the command of node0")])
def test_one_nodes_command_is_not_given_to_nodes_that_had_another(other, words):
    part = FakePart(Path("rec"), "node1", clock=0.1)
    part.note("rerun", options=[], command=["torchrun", "--node_rank", other], output="", disks=DISKS)
    part.finish()
    assert words in report_of(command=["torchrun", "--node_rank", "0"]).next_run.summary


def test_an_ordinary_command_is_kept_whole():
    command = shlex.split("torchrun --nnodes 2 train.py --lr 3e-4 --max-seq-len=2048 --bf16 True optim.name=adamw")
    command.append("--max-tokens=2048")
    for words in (command, ["bash", "-c", f"{shlex.join(command)}  &&  python 'eval.py'"]):
        assert redact_command(words, is_harmless=is_plain_value) == words


@pytest.mark.parametrize(
    "path",
    ["out/version_3/checkpoints/last.ckpt", "out/2026-03-01/14-00-00/model.pt", "out/run_20260301/checkpoint-5/a.bin"],
)
def test_the_checkpoints_folder_also_holds_the_next_run(path):
    assert checkpoints_folder(f"/shared/{path}", "/shared") == "/shared/out"
