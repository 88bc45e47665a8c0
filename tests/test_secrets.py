"""No secret of a command line, the environment, a URL or a mount reaches what iostall stores or prints."""

import json
import os
import shlex
import shutil
import socket
import string
import tarfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from iostall.audit.saved import read_saved
from iostall.errors import IostallError
from iostall.formats.addresses import redact_mount_source
from iostall.formats.redact import HIDDEN, redact_command
from iostall.pacing import slots
from iostall.pacing.policy import parse_policy
from iostall.recorder.redact import OutputRedactor
from iostall.system.topology import describe_topology
from tests.running import ROOT, iostall, python, report
from tests.synthetic_matrix import FakeMatrix

STORED = ROOT / "tests/fixtures/format-1"
FORMS = [
    ["{}"],
    ["--pw", "{}"],
    ["--pw={}"],
    ["--wandbKey", "{}"],
    ["--seed", "{}"],
    ["-p", "{}"],
    ["-p{}"],
    ["-u", "user:{}"],
    ["wandb.api_key", "{}"],
    ["wandb.api_key={}"],
    ["+db.pw={}"],
    ["PW={}"],
    ["--export=ALL,PW={}"],
    ["--hook", "https://hooks.example.com/services/T0/B0/{}"],
    ["https://{}.example.com"],
    ["postgres://kim:{}/x@db/runs"],
    ["--data", "/mnt/shared/{}"],
    ["--config", '{"k": "{}"}'],
    ["-H", "X-Key: {}"],
    ["--", "{}"],
]
LAUNCHES = [
    lambda words: ["./train", *words],
    lambda words: ["python", "train.py", *words],
    lambda words: ["python", "-m", "lab.train", *words],
    lambda words: ["python", "-c", f"run({words})"],
    lambda words: ["env", *words, "python", "train.py"],
    lambda words: ["srun", "-N", "2", "torchrun", *words, "train.py"],
    lambda words: ["bash", "-c", shlex.join(["python", "train.py", *words])],
    lambda words: ["bash", "-lc", f"export {shlex.join(words)} && ./train"],
    lambda words: ["sh", "-c", shlex.join(["sh", "-c", shlex.join(words)])],
]
# Whatever a secret looks like, it holds these digits, so that a part of it is noticed too.
MARK = "73914"
SECRETS = st.builds(
    lambda before, after: before + MARK + after,
    *[st.one_of(st.text(letters, max_size=12) for letters in (string.digits, string.ascii_lowercase, string.printable))]
    * 2,
)


def planted(form, secret):
    return [word.replace("{}", secret) for word in form]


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


@settings(max_examples=300)
@given(st.sampled_from(LAUNCHES), st.lists(st.tuples(st.sampled_from(FORMS), SECRETS), min_size=1, max_size=3))
@example(LAUNCHES[1], [(["{}"], f"dGVzd{MARK}A==")])
def test_no_planted_secret_is_kept_of_a_command(launch, secrets):
    command = launch([word for form, secret in secrets for word in planted(form, secret)])
    kept = redact_command(command, ["/", "/mnt/shared"])
    assert MARK not in " ".join(kept)
    assert (len(kept), kept[0]) == (len(command), command[0])
    assert redact_command(kept, ["/", "/mnt/shared"]) == kept


@pytest.mark.parametrize(
    "secret", ["hunter", "1234", "12", "0.5", "abcd=", "ab=cd", "-aB3x", "--aB3xQ9", "my.sh", "run", "python", "/a/b"]
)
def test_a_value_is_hidden_whatever_it_looks_like(secret):
    assert redact_command(["python", "train.py", "--pw", secret])[2:] == ["--pw", HIDDEN]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("srun -N 2 torchrun --nproc-per-node=8 --rdzv-id 77 src/train.py --fp16 --num-workers 4 -n 5", {"77", "5"}),
        ("/opt/venv/bin/python3.12 -u -m torch.distributed.run --nnodes 1:4 -m lab.train -m x", {"x"}),
        ("uv run accelerate launch --num_processes 8 sft.py --learning_rate 2e-5 --adam_beta1 0.9", {"0.9"}),
        ("mpirun -np 16 ./wrap.sh python train.py /mnt/shared /etc", {"/etc"}),
    ],
)
def test_a_command_stays_recognisable(command, expected):
    words = command.split()
    assert redact_command(words, ["/", "/mnt/shared"]) == [HIDDEN if word in expected else word for word in words]


def test_names_and_mount_points_are_kept_without_what_follows_them():
    command = ["bash", "-c", "cd /mnt/shared/kim && HF_TOKEN=x python train.py optim.lr=0.1 --wandbKey=y"]
    assert redact_command(command, ["/mnt/shared"])[2] == (
        f"cd /mnt/shared/{HIDDEN} && HF_TOKEN={HIDDEN} python train.py optim.lr=0.1 --wandbKey={HIDDEN}"
    )


@given(st.sampled_from(FORMS), st.text(string.ascii_letters + string.digits + "+/_-", max_size=20), st.integers(0, 20))
def test_no_argument_or_variable_is_kept_of_a_programs_output(form, tail, cut):
    secret = MARK + tail
    words = planted(form, secret)
    of_arguments = OutputRedactor(["python", "train.py", *words], {})
    of_variables = OutputRedactor([], {"ANYTHING": secret})
    for line in (f"+ python train.py {shlex.join(words)}", f"Namespace(pw={words[-1]!r})"):
        assert MARK not in of_arguments.redact(line) + of_variables.redact(line)
    assert of_variables.redact(f"a long line {secret[: len(MARK) + cut]}") == f"a long line {HIDDEN}"
    assert of_arguments.redact("train.py: loss 0.25") == "train.py: loss 0.25"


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


@given(
    st.sampled_from(
        [
            "kim:{}@host:/data",
            "https://kim:{}@dav.example.com/files",
            "https://dav.example.com/s/{}",
            "https://dav.example.com?sig={}",
            "curlftpfs#ftp://kim:{}@host/",
            ":s3,access_key_id=a,secret_access_key={}:bucket",
            "bucket?sig={}",
        ]
    ),
    SECRETS,
)
def test_no_planted_secret_is_kept_of_a_mounts_source(form, secret):
    kept = redact_mount_source(form.replace("{}", secret))
    assert MARK not in kept
    assert redact_mount_source(kept) == kept


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[fd00::1]:/export", "[fd00::1]:/export"),
        ("//filer/share$", "//filer/share$"),
        ("kim@host:/data", "host:/data"),
        ("10.0.0.1@o2ib:/scratch", "o2ib:/scratch"),  # as stored policies have it
        ("kim@0f3e.cephfs=/volumes", "0f3e.cephfs=/volumes"),
        ("https://dav.example.com:8443/s/tiger", f"https://dav.example.com:8443/{HIDDEN}"),
    ],
)
def test_a_mount_is_still_known_by_its_source(source, expected):
    for name, text in (("self/mountinfo", f"32 2 0:50 / /data rw - fuse {source} rw,pw=tiger\n"), ("net/route", "")):
        Path("proc", name).parent.mkdir(parents=True)
        Path("proc", name).write_text(text)
    assert describe_topology(Path("proc"), Path("sys"), "/data")["source"] == expected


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


def test_a_coordinators_password_is_never_taken_for_its_address():
    with pytest.raises(IostallError, match="%2F") as refusal:
        slots.connect("redis://kim:7391/tiger@127.0.0.1")
    assert "7391" not in str(refusal.value)


def test_a_note_about_a_saved_terminal_names_no_argument():
    Path("saved.txt").write_text("$ curl -u kim:tiger x\nhello\n$ cat metrics\n# TYPE up gauge\nup 1\n")
    result = iostall("import", "saved.txt", "--json")
    assert "the output of `curl` is of no known kind" in result.stderr
    assert "tiger" not in result.stdout + result.stderr
