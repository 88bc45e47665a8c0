"""What train.sbatch expects of a training: it loads at the start, and exits with 75 after saving on SIGUSR1."""

import argparse
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import iostall

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("destination", help="on shared storage")
parser.add_argument("local", help="on this node's own disk")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=100)
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.Adam(model.parameters())
state = {"model": model, "optimizer": optimizer}


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


checkpointer = iostall.Checkpointer(options.destination, options.local, signal=signal.SIGUSR1, grace=120)
step = checkpointer.load(state) or 0
say(f"starting after step {step}")
while step < options.steps:
    batch = torch.randn(32, 256, generator=torch.Generator().manual_seed(step * 1000 + int(os.environ["RANK"])))
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    time.sleep(0.05)  # stands for a real model
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if checkpointer.preempted(step, state):
        say(f"preempted after step {step}")
        sys.exit(75)
    if step % options.save_every == 0 or step == options.steps:
        checkpointer.save(step, state)
        say(f"saved step {step}")

checkpointer.drain()  # Slurm ends the agent with the job
say(f"finished step {step}, and the weights sum to {model.module.weight.double().sum().item()!r}")
time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
dist.destroy_process_group()
