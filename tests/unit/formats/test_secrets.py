"""No secret of a command line, the environment, a URL or a mount reaches what iostall stores or prints."""

import shlex
import string
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from iostall.errors import IostallError
from iostall.formats.addresses import redact_mount_source
from iostall.formats.redact import HIDDEN, redact_command
from iostall.pacing import slots
from iostall.recorder.redact import OutputRedactor
from iostall.system.topology import describe_topology
from tests.support.planted_secrets import FORMS, MARK, planted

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
SECRETS = st.builds(
    lambda before, after: before + MARK + after,
    *[st.one_of(st.text(letters, max_size=12) for letters in (string.digits, string.ascii_lowercase, string.printable))]
    * 2,
)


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


def test_a_coordinators_password_is_never_taken_for_its_address():
    with pytest.raises(IostallError, match="%2F") as refusal:
        slots.connect("redis://kim:7391/tiger@127.0.0.1")
    assert "7391" not in str(refusal.value)
