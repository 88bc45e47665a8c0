"""`iostall isolate`, and its guard."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from iostall.isolate.trial import Trial, run_trial
from tests.running import IOSTALL, iostall, job, python
from tests.staging import make_source, numbered

LOOP = """
import iostall, os, random, sys, time
data, decode_seconds = sys.argv[1], float(sys.argv[2])
open("train.log", "w").close()
names = sorted(os.listdir(data))
random.shuffle(names)
def batches():
    for name in names:
        end = time.thread_time() + decode_seconds
        while time.thread_time() < end:
            pass
        yield {"bytes": open(f"{data}/{name}", "rb").read()}
try:
    for batch in iostall.iterate(batches()):
        batch.pop("bytes")
        time.sleep(0.005)
        iostall.step()
finally:
    os.remove("checkpoint")
"""


@pytest.mark.parametrize(("latency", "decode", "gain"), [(0.005, 0, "storage_gain"), (0, 0.025, "loader_gain")])
def test_it_tells_storage_from_decoding(make_lab, latency, decode, gain):
    lab = make_lab(1, latency_seconds=latency)
    make_source(lab.export / "data", numbered(200, 1000))
    Path("checkpoint").write_text("mine")
    options = ["--data", lab.shared / "data", "--steps", 30, "--stage-dir", "local", "--json"]
    result = json.loads(
        lab.nodes[0].run(*IOSTALL, "isolate", *options, "--", *python(LOOP), lab.shared / "data", decode)
    )
    other = ({"storage_gain", "loader_gain"} - {gain}).pop()
    assert result[gain]["ratio"] > 2 > result[other]["ratio"] / 2
    assert result[gain]["ratio"] > result[other]["ratio"]
    assert [result[arm]["steps"] for arm in ("as_is", "local", "replayed")] == [30] * 3
    assert Path("checkpoint").read_text() == "mine"
    assert not os.listdir("local")


def test_a_pytorch_job_is_stopped_at_its_first_save():
    make_source("data", numbered(101, 100))
    Path("model.pt").write_text("mine")
    command = job("staged_training", "data", "--save", "model.pt", "--compute", 0.002)
    result = iostall("isolate", "--data", "data", "--stage-dir", "local", "--", *command)
    assert result.returncode == 0, result.stderr
    assert f"about to save to {Path('model.pt').resolve()}" in result.stdout
    assert "not measured" not in result.stdout
    assert "not intercepted" in result.stdout
    assert Path("model.pt").read_text() == "mine"


def _guarded(code, allowed=()):
    command = ["sh", "-c", '"$0" -c "$1" && rm -f later', sys.executable, f"import os, pathlib, shutil; {code}"]
    trial = Trial(command=command, recording=Path("rec"), steps=20, timeout_seconds=60, allowed=list(allowed))
    return run_trial(trial, Path("log"))


@pytest.mark.parametrize(
    "code",
    [
        "open('ckpt/1', 'w')",
        "pathlib.Path('ckpt/2').write_text('')",
        "os.makedirs('ckpt/2/model'); open('ckpt/2/model/config.json', 'w')",
        "shutil.rmtree('ckpt')",
        "os.remove('1', dir_fd=os.open('ckpt', os.O_RDONLY))",
        "os.open('1', os.O_WRONLY | os.O_TRUNC, dir_fd=os.open('ckpt', os.O_RDONLY))",
        "new = os.environ['TMPDIR'] + '/x'; open(new, 'w'); shutil.move(new, 'ckpt/1')",
        "os.symlink(os.path.abspath('ckpt/1'), link := os.environ['TMPDIR'] + '/x'); open(link, 'w')",
        "os.system('sleep 0; rm -r ckpt')",
        "import h5py; h5py.File('ckpt/1', 'w')",
        "import torch; torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save('ckpt/1')",
        "import iostall; iostall.Checkpointer('ckpt', local=os.environ['TMPDIR']).save(1, {'x': 1})",
    ],
)
def test_the_guard_stops_a_change_and_the_script_around_it(code):
    Path("ckpt").mkdir()
    for name in ("ckpt/1", "later"):
        Path(name).write_text("mine")
    assert _guarded(code).was_guarded
    assert (os.listdir("ckpt"), Path("ckpt/1").read_text(), Path("later").exists()) == (["1"], "mine", True)


def test_a_run_resumes_from_the_checkpoint_of_a_job_that_is_still_live(own_agent):
    import torch

    from iostall import Checkpointer

    with contextlib.closing(Checkpointer("run", "local")) as live:
        live.save(3, {"weights": torch.ones(1)}).wait()
        checkpointer = "iostall.Checkpointer('run', os.environ['TMPDIR'])"
        ending = _guarded(f"import iostall; assert {checkpointer}.load({{'weights': None}}) == 3", ["later"])
    assert (ending.problem, ending.exit_code) == (None, 0)


def test_the_guard_lets_logs_scratch_and_allowed_folders_be_written():
    Path("out").mkdir()
    paths = "'train.log', 'train.log', os.devnull, '/dev/stdout', 'out/x', os.environ['IOSTALL_SCRATCH'] + '/x'"
    ending = _guarded(f"[open(path, 'w') for path in ({paths})]; shutil.rmtree('out')", [os.path.realpath("out")])
    assert (ending.problem, ending.exit_code) == (None, 0)


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (["absent"], 2, "command not found"),
        (["false"], 3, "exited with 1"),
        (python("open('x', 'w')"), 3, "--allow-writes"),
    ],
)
def test_a_job_without_steps_gets_the_reason(command, code, message):
    os.mkdir("data")
    result = subprocess.run([*IOSTALL, "isolate", "--data", "data", "--", *command], capture_output=True, text=True)
    assert result.returncode == code
    assert message in result.stderr
