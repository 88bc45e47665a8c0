"""How a job ends while a checkpoint is on its way."""

import multiprocessing
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import checkpointing
from tests.support.checkpointing import HELD_BACK, state_of, steps_in, written
from tests.support.running import job, python

make = checkpointing.make
pytestmark = pytest.mark.usefixtures("own_agent")


def run(code):
    return subprocess.run(python(code), capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("ending", ["", "checkpointer.close()"])
def test_a_lost_checkpoint_fails_the_job_after_its_other_exit_work(ending):
    result = run(f"""
import atexit, ctypes
atexit.register(print, "handler")
import iostall
log = open("log", "w")
log.write("buffered")
ctypes.CDLL(None).puts(b"from C")
checkpointer = iostall.Checkpointer("absent/run", "local")
checkpointer.save(1, {{"step": 1}})
{ending}
""")
    assert (result.returncode, Path("log").read_text()) == (1, "buffered")
    assert sorted(result.stdout.splitlines()) == ["from C", "handler"]
    assert "step 1 is not on shared storage" in result.stderr


def test_a_lost_checkpoint_fails_a_child_of_multiprocessing_and_the_exit_flushes_after_close():
    result = run(f"""
import iostall, multiprocessing
lost = iostall.Checkpointer("absent/run", "local")
for method in ("fork", "spawn"):
    child = multiprocessing.get_context(method).Process(target=lost.save, args=(3, {{"step": 3}}))
    child.start(), child.join()
    print(child.exitcode)
checkpointer = iostall.Checkpointer("run", "local", policy={written(HELD_BACK)!r})
checkpointer.save(1, {{"bytes": bytes(1 << 20)}})
checkpointer.close()
""")
    assert (result.returncode, result.stdout.split(), steps_in()) == (0, ["1", "1"], [1]), result.stderr


def test_a_lost_checkpoint_fails_torchrun():
    result = subprocess.run(job("ending", "absent/run", "exit", ranks=2), capture_output=True, text=True, timeout=120)
    assert (result.returncode, "step 1 is not on shared storage" in result.stderr) == (1, True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_just_after_a_save_ends_the_job_once_the_checkpoint_is_safe(ranks, monkeypatch):
    monkeypatch.setenv("IOSTALL_POLICY", written(HELD_BACK))
    result = subprocess.run(job("ending", "run", "sigterm", ranks=ranks), capture_output=True, text=True, timeout=120)
    assert steps_in() == [1], result.stderr
    assert result.returncode == -signal.SIGTERM if ranks == 1 else "SIGTERM" in result.stderr


def test_the_jobs_own_handlers_and_its_workers_are_left_alone(make):
    checkpointer, heard = make(policy=HELD_BACK), []
    before = signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    try:
        checkpointer.save(1, state_of(1))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL  # so a framework finds nothing to call or to spare
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        worker.start()
        worker.join()
        signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
        checkpointer.drain(60)
        checkpointer.close()
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGUSR1, before)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert (worker.exitcode, heard) == (-signal.SIGTERM, [signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM])


def test_a_child_that_is_terminated_as_it_is_forked_dies():
    result = run(f"""
import multiprocessing, os, time
os.register_at_fork(after_in_child=lambda: time.sleep(0.5))  # so the signal comes before iostall's own hook has run
import iostall
checkpointer = iostall.Checkpointer("run", "local", policy={written(HELD_BACK)!r})
checkpointer.save(1, {{"bytes": bytes(1 << 20)}})
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
child.start()
child.terminate()
child.join()
print(child.exitcode)
""")
    assert (result.returncode, result.stdout.strip()) == (0, str(-signal.SIGTERM)), result.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os._exit(99)", 99), ("signal.signal(number, signal.SIG_DFL); signal.raise_signal(number)", -signal.SIGTERM)],
)
def test_a_sigterm_handler_that_ends_the_process_at_once_keeps_the_checkpoint(ending, status, make):
    result = run(f"""
import iostall, os, signal, torch
def handler(number, frame):
    {ending}
signal.signal(signal.SIGTERM, handler)
checkpointer = iostall.Checkpointer("run", "local")
checkpointer.save(1, {{"weights": torch.arange(400_000, dtype=torch.int32) + 1, "step": 1}})
signal.raise_signal(signal.SIGTERM)
""")
    assert (result.returncode, checkpointing.restored(make())) == (status, 1), result.stderr
