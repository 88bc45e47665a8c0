"""What the tests of checkpoints share: Checkpointers in this process, and jobs in others."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
import torch

import iostall
from tests.support.running import ROOT, python

SLOW = 'format = "iostall-policy"\n[writes]\nmax_writers = 1\ncontinuous_rate = "1kB/s"\nfree_rate = "1GB/s"\n'
HELD_BACK = SLOW + 'recovery_objective = "1d"'  # only a drain gets a checkpoint through


@pytest.fixture
def make(own_agent):
    with contextlib.ExitStack() as stack:

        def make_one(*more, destination="run", local="local", policy=None, **options):
            if policy:
                policy = written(policy)
            checkpointer = iostall.Checkpointer(destination, local, *more, policy=policy, **options)
            stack.callback(checkpointer.close)
            stack.callback(
                checkpointer._engine.delivery._expect_flush, None
            )  # or pytest's own exit would wait for the flush
            return checkpointer

        yield make_one


def written(policy):
    Path("policy.toml").write_text(policy)
    return "policy.toml"


def state_of(step):
    return {"weights": torch.arange(400_000, dtype=torch.int32) + step, "step": step}


def restored(checkpointer, **options):
    state = state_of(0)
    step = checkpointer.load(state, **options)
    torch.testing.assert_close(state, state_of(step or 0))
    return step


def steps_in(folder="run"):
    return sorted(int(path.parent.name.split("-")[1]) for path in Path(folder).glob("step-*/.metadata"))


class OtherJob:
    """A process that runs the statements that it is told."""

    _LOOP = """
import os, sys, time, iostall
from tests.support.checkpointing import state_of
for line in sys.stdin:
    try:
        exec(line)
        print("ok", flush=True)
    except iostall.CheckpointError as error:
        print(error, flush=True)
"""

    def __init__(self, *prefix, **variables):
        self.process = subprocess.Popen(
            [*prefix, *python(self._LOOP)],
            env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def tell(self, statement):
        print(statement, file=self.process.stdin, flush=True)

    def attempt(self, statement):
        """Returns "ok", or the message of the CheckpointError."""
        self.tell(statement)
        return self.process.stdout.readline().strip()

    def do(self, statement):
        assert self.attempt(statement) == "ok"
