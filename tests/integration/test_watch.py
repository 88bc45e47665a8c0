"""`iostall watch` on a process, a node and a Slurm job, and its live view."""

import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

from iostall.watch.session import WatchSettings, run_watch
from tests.support.running import IOSTALL, PIPES, outcome, report
from tests.support.watching import stand_in_for_slurm


def test_ctrl_c_gives_the_verdict_and_leaves_no_spool():
    with tempfile.TemporaryDirectory() as spools:
        command = [*IOSTALL, "watch", "-o", "rec"]
        watcher = subprocess.Popen(command, env={**os.environ, "TMPDIR": spools}, start_new_session=True, **PIPES)
        assert os.uname().nodename in watcher.stdout.readline()
        os.killpg(watcher.pid, signal.SIGINT)  # as a terminal does, to the copier too
        result = outcome(watcher)
        assert (result.returncode, os.listdir(spools)) == (0, [])
    assert "Verdict" in result.stdout
    assert "\x1b" not in result.stdout
    assert report()["run"]["finished"]


def test_it_ends_with_its_process_and_writes_nothing():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        counts = []

        def show(title, frames):
            counts.append(frames[0].processes)
            process.kill()  # and it stays a zombie

        ended = run_watch(WatchSettings(pid=process.pid), show, threading.Event())
    assert (counts[0], ended.ended, ended.report, os.listdir()) == (1, f"cat (pid {process.pid})", None, [])


def test_a_node_that_does_not_answer_is_named(monkeypatch):
    complaint = "srun: error: gpu2: task 1: Exited with exit code 2"
    stand_in_for_slurm(monkeypatch, f'echo prolog; echo {complaint} >&2; SLURMD_NODENAME=gpu1 exec "${{@: -5}}"')
    monkeypatch.setenv("SLURM_NTASKS", "64")  # of the caller's own allocation
    stop = threading.Event()
    result = run_watch(WatchSettings(job="47_3", output=Path("rec")), lambda *_: stop.set(), stop)
    assert f"no answer from gpu2: {complaint}" in result.report.missing
    assert "no process of Slurm job 47 was seen" in result.report.missing
    assert (result.report.run.slurm_job_id, report()["run"]["finished"]) == ("47", True)
    assert {"--jobid=47", "--overlap", "--nodes=2", "unset"} <= set(Path("srun.arguments").read_text().split())
