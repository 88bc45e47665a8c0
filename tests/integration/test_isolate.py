"""`iostall isolate` on real jobs."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.running import IOSTALL, iostall, job, python
from tests.support.staging import make_source, numbered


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
