"""Work that hangs costs its caller no more than the timeout."""

import os
import signal
import subprocess
import time

import pytest

from iostall.system import deadline
from iostall.system.channel import StoppedError


def test_a_command_gets_its_input_and_environment_and_runs_in_the_root_folder():
    command = ["/bin/sh", "-c", 'read line; echo "$line $NAME $HOME $(pwd)"; echo bad >&2; exit 3']
    options = {"timeout_seconds": 60, "environment": {"NAME": "value"}, "stdin": b"input\n"}
    finished = deadline.run_command(command, **options)
    assert (finished.returncode, finished.stdout, finished.stderr) == (3, b"input value  /\n", b"bad\n")
    assert deadline.run_command(command, **options, merge_stderr=True).stdout == b"input value  /\nbad\n"


def test_a_command_that_survives_the_kill_is_left_behind(monkeypatch):
    killed = []
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: killed.append(process))  # as on a hung mount
    with pytest.raises(TimeoutError, match=r"sleep did not answer within 0\.05 s"):
        deadline.run_command(["/bin/sleep", "30"], timeout_seconds=0.05, environment={})
    (process,) = killed
    assert process.poll() is None
    assert not deadline.running_pids
    os.kill(process.pid, signal.SIGKILL)
    process.wait()


def test_a_call_in_a_child_returns_its_result_or_times_out():
    assert deadline.call_in_child(lambda: {"parent": os.getppid()}, "/data", 60) == {"parent": os.getpid()}
    with pytest.raises(StoppedError, match="/data has not answered for"):
        deadline.call_in_child(lambda: time.sleep(30), "/data", 0.05)
