"""Trains until a step, from wherever it stopped: resumable.py ddp|fsdp DESTINATION LOCAL LAST_STEP [EVENT]

Each rank prints "result STEP DIGEST". {rank} in LOCAL gives each rank a disk, and so a node, of its own.
"""

import hashlib
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import iostall

how, destination, local = sys.argv[1:4]
last = int(sys.argv[4])
event = "".join(sys.argv[5:])


class Position:
    """The position of a loader, which differs from rank to rank."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        self.seen = 0

    def batch(self):
        self.seen += 1
        return torch.randint(301, (8,), generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state(), "seen": self.seen, "dropout": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        torch.set_rng_state(state["dropout"])
        self.seen = state["seen"]


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
nn = torch.nn
model = nn.Sequential(nn.Embedding(301, 512), nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 301))
model[3].weight = model[0].weight
if how == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7])
torch.manual_seed(rank)
position = Position(rank)
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "position": position}
if event == "elsewhere":
    del state["position"]

checkpointer = iostall.Checkpointer(destination, local.format(rank=rank), signal=signal.SIGUSR1, timeout=60)
step = checkpointer.load(state) or 0
say("resumed", step)
saved = None
while step < last:
    batch = position.batch()
    nn.functional.cross_entropy(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    step += 1
    if event == "preempt":
        if (step, rank) == (3, 1):
            os.kill(os.getpid(), signal.SIGUSR1)
        if checkpointer.preempted(step, state):
            say("preempted", step)
            time.sleep(600)
    elif event == "mismatch":
        try:
            checkpointer.save(step, {**state, "odd": (lambda: 0) if rank else 0})
        except iostall.CheckpointError as error:
            say("failed", error)
    elif step % 2 == 0:
        saved = checkpointer.save(step, state)

tensors = list(model.parameters())
if step and optimizer.state:
    for parameter in model.parameters():
        tensors += [optimizer.state[parameter][name] for name in ("exp_avg", "exp_avg_sq")]
whole = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]
say("result", step, hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in whole)).hexdigest())
if event == "crash":
    if saved is not None:
        saved.wait("local")
        # The agent outlives the crash, but flushes only a queue that it has been told of.
        while "activity" not in checkpointer._engine.agent.status:
            time.sleep(0.05)
    dist.barrier()
    os._exit(0)
time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
dist.destroy_process_group()
