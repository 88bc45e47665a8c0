"""One job at a time saves to a destination, and a restart is never taken for a second job."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from iostall import CheckpointError
from iostall.checkpoint.store.jobs import this_job
from tests.support import checkpointing
from tests.support.checkpointing import OtherJob, restored, state_of, steps_in
from tests.support.running import wait_for

make = checkpointing.make
pytestmark = pytest.mark.usefixtures("own_agent")
START = "ckpt = iostall.Checkpointer({!r}, 'local', keep=1); ckpt.save(1, state_of(1)).wait()"
OTHER_NODE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]  # whose processes this one cannot see


def test_a_second_job_is_refused_an_evaluation_is_not_and_a_restart_follows_a_kill(make):
    os.mkdir("mount")
    early = make(destination="mount/run", local="early")
    assert restored(early) is None
    with OtherJob() as first:
        first.do(START.format("mount/run"))
        untouched = state_of(0)
        with pytest.raises(CheckpointError, match=rf"another job \(process {first.process.pid} on"):
            make(destination="mount/run").load(untouched)
        torch.testing.assert_close(untouched, state_of(0))
        for second in (make(destination="mount/run"), early):
            with pytest.raises(CheckpointError, match="another job"):
                second.save(5, state_of(5))
        assert make(destination="mount/run").load({"step": 0}) == 1
        assert restored(make(destination="mount/run", read_only=True)) == 1

        os.rename("mount", "away")
        with pytest.raises(CheckpointError, match="another job"):
            restored(make(destination="mount/run"))
        with (
            pytest.raises(CheckpointError, match="another job"),
            contextlib.closing(make(destination="mount/run")) as one,
        ):
            one.save(5, state_of(5))
        os.rename("away", "mount")

        first.do("ckpt.save(2, state_of(2)).wait()")
        first.do("child = os.fork() or os.read(0, 1) or os._exit(0)")  # as a loader's worker, it outlives the job
        first.process.kill()
        first.process.wait()
        restart = make(1, destination="mount/run")
        assert restored(restart) == 2
        restart.save(3, state_of(3)).wait()
    assert steps_in("mount/run") == [3]


def test_a_restart_waits_for_a_job_that_is_ending(make):
    with OtherJob() as first:
        first.do(START.format("run"))
        first.do("ckpt._engine.announce_end()")  # as `preempted` and the exit do
        wait_for(lambda: Path("run/iostall-jobs/000001").read_text().startswith("ending"))
        first.tell("time.sleep(3); ckpt.save(2, state_of(2)); sys.exit()")
        assert restored(make(local="another")) == 2


def test_a_requeued_job_takes_over_from_its_hung_first_attempt(make, monkeypatch):
    with OtherJob(SLURM_JOB_ID="7") as first:
        first.do(START.format("run"))
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        restart = make()
        assert restored(restart) == 1
        restart.save(2, state_of(2)).wait()
        assert "another job" in first.attempt("ckpt.save(9, state_of(9))")
    assert (restored(restart), steps_in()) == (2, [1, 2])


def test_only_a_later_attempt_of_the_same_torchrun_is_a_restart():
    Path("attempt.py").write_text(
        "import os, pathlib, sys\n"
        "with open('attempts', 'a') as file: print(os.environ['TORCHELASTIC_ERROR_FILE'], file=file)\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1", "attempt.py"]
    subprocess.run(torchrun, check=True, capture_output=True, env={**os.environ, "TMPDIR": os.getcwd()})
    first, second = Path("attempts").read_text().split()

    def job(error_file):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCHELASTIC_ERROR_FILE", error_file)
            return this_job(error_file)

    assert job(second).is_restart_of(job(first))
    assert not job(first).is_restart_of(job(second))
    assert not job(second.replace("torchelastic_", "torchelastic_other")).is_restart_of(job(first))


def signal_node(job, number, sparing=None):
    """Signals the processes in the job's own namespace."""
    namespace = os.readlink(f"/proc/{job.process.pid}/ns/pid_for_children")
    assert namespace != os.readlink("/proc/self/ns/pid")
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == namespace and not (
                sparing and sparing in (link.parents[1] / "cmdline").read_bytes()
            ):
                os.kill(int(link.parts[2]), number)


def test_a_silent_node_is_taken_over_and_can_do_no_harm_when_it_wakes(make):
    if subprocess.run([*OTHER_NODE, "true"], capture_output=True).returncode:
        pytest.skip("it needs a PID namespace")
    with OtherJob(*OTHER_NODE) as first:
        first.do(START.format("run"))
        with pytest.raises(CheckpointError, match="another job"):
            restored(make(local="another"))
        signal_node(first, signal.SIGSTOP)
        restart = make(local="another")
        assert restored(restart) == 1
        for step in (2, 3):
            restart.save(step, state_of(step)).wait()
        signal_node(first, signal.SIGCONT, sparing=b"store.keeper")  # so it saves before it hears of its successor
        first.process.send_signal(signal.SIGCONT)
        assert "saved after another job had taken" in first.attempt("ckpt.save(9, state_of(9)).wait()")
        signal_node(first, signal.SIGCONT)
        wait_for(lambda: "another job (process" in first.attempt("ckpt.save(10, state_of(10))"))
        first.process.stdin.close()
        assert first.process.wait(60) == 1
    assert (restored(make(local="third")), steps_in()) == (3, [1, 2, 3])
