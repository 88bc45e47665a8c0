"""Kills a trainer or its agent at random moments, and checks what is left: kills.py FOLDER KILLS SEED

The trainers are forks of this process, which spares each the import of PyTorch. It prints a JSON summary.
"""

import json
import logging
import os
import random
import select
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import iostall
from iostall.checkpoint import engine  # noqa: F401
from iostall.checkpoint.store.verify import verify
from tests.support.services import kill_agent

folder = Path(sys.argv[1])
kills = int(sys.argv[2])
seed = int(sys.argv[3])
shared = folder / "run"
local = folder / "local"
generator = random.Random(seed)
torch.set_num_threads(1)
logging.getLogger("iostall").setLevel(logging.ERROR)  # each kill of the agent is worth a warning
warnings.simplefilter("ignore")


def state_of(step):
    numbers = torch.arange(300_000, dtype=torch.int32)
    return {"weights": [numbers * (step + n) for n in range(5)], "step": step}


def is_state_of(state, step):
    return state["step"] == step and all(map(torch.equal, state["weights"], state_of(step)["weights"]))


def train(pipe, at_least, seed):
    generator = random.Random(seed)
    checkpointer = iostall.Checkpointer(shared, local, keep=2)
    state = state_of(-1)
    step = checkpointer.load(state) or 0
    assert step >= at_least, f"step {step} was restored, and {at_least} had been reported durable"
    assert not step or is_state_of(state, step), f"step {step} is not what was saved"
    os.write(pipe, b"restored %d\n" % step)
    while True:
        step += 1
        saved = checkpointer.save(step, state_of(step))
        if where := generator.choice([None, "local", "local", "shared"]):
            saved.wait(where, timeout=60)
            os.write(pipe, b"%s %d\n" % (where.encode(), step))


def fork_trainer(at_least):
    reading, writing = os.pipe()
    seed = generator.random()
    pid = os.fork()
    if pid == 0:
        try:
            train(writing, at_least, seed)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    return pid, reading


shared.mkdir()
(shared / "foreign").write_text("mine")
durable = {"local": 0, "shared": 0, "restored": 0}
counts = Counter()
while counts.total() < kills:
    pid, pipe = fork_trainer(max(durable.values()))
    if generator.random() < 0.9:  # otherwise the kill may hit the restore
        assert select.select([pipe], [], [], 120)[0], "the restore hangs"
    for victim in generator.choice([["trainer"], ["agent", "trainer"], ["agent", "agent", "trainer"]]):
        time.sleep(generator.uniform(0, 0.5))
        if victim == "agent":
            kill_agent()
        else:
            os.kill(pid, signal.SIGKILL)
        counts[victim] += 1
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, "the trainer has failed"
    with open(pipe) as lines:
        durable |= {where: int(step) for where, step in map(str.split, lines)}
    if generator.random() < 0.2:  # the node is lost
        kill_agent()
        time.sleep(0.05)
        shutil.rmtree(local, ignore_errors=True)
        durable |= {"local": 0, "restored": 0}
        if complete := [path.parent for path in shared.glob("*/.metadata")]:
            assert verify(shared).sound, "a partial checkpoint looks complete"
            state = state_of(-1)
            checkpoint = generator.choice(complete)
            dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
            assert is_state_of(state, int(checkpoint.name.split("-")[1]))
kill_agent()
assert (shared / "foreign").read_text() == "mine"
print(json.dumps({"kills": counts, "durable": durable}))
