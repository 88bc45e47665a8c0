"""DDP whose compute is a sleep, as it is for a GPU's host: flushing.py HOW SHARED LOCAL [--options]

It trains, saves, and trains on until the checkpoint is durable. Rank 0 prints the steps' times as JSON.
"""

import argparse
import json
import os
import queue
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import iostall
from iostall.checkpoint.agent.status import read_status

parser = argparse.ArgumentParser()
parser.add_argument("how", choices=["iostall", "dcp", "async"])
parser.add_argument("shared")
parser.add_argument("local")
parser.add_argument("--policy")
parser.add_argument("--compute", type=float, default=0.1)
parser.add_argument("--gradient-kib", type=int, default=2048)
parser.add_argument("--state-mib", type=int, default=128, help="of each rank")
parser.add_argument("--dataset", help="a file that a loader reads for each step, two steps ahead")
parser.add_argument("--quiet-steps", type=int, default=30)
parser.add_argument("--saves", type=int, default=1)
parser.add_argument("--until", help="a state of the governor, in place of the flush's end")
options = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
side = dist.new_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(options.gradient_kib, 256, bias=False))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = {f"rank{rank}": list(torch.rand(8, options.state_mib << 15).unbind())}
state = {key: [tensor.clone() for tensor in tensors] for key, tensors in state.items()}
checkpointer = None
if options.how == "iostall":
    checkpointer = iostall.Checkpointer(options.shared, f"{options.local}/{rank}", 1, options.policy)
seen = []
done = threading.Event()
batches = queue.Queue(2)


def load():
    while True:
        with open(options.dataset, "rb") as file:
            batches.put(file.read())


def step():
    """Returns the step's seconds, and whether rank 0's checkpoint is done, which the gradient tells every rank."""
    start = time.monotonic()
    if options.dataset:
        batches.get()
    time.sleep(options.compute)
    optimizer.zero_grad()
    model(torch.full((1, options.gradient_kib), float(done.is_set() and not rank))).sum().backward()
    optimizer.step()
    return time.monotonic() - start, bool(model.module.weight.grad[0, 0])


def await_flush(wait):
    wait()
    ended.append(time.monotonic())
    done.set()


def watch_governor():
    while options.until not in seen:
        seen.extend({destination.governor for destination in read_status().destinations} - {None, *seen[-1:]})
        time.sleep(0.05)


if options.dataset:
    threading.Thread(target=load, daemon=True).start()
results = []
ended = []
for number in range(options.saves):
    done.clear()
    quiet = [step()[0] for _ in range(options.quiet_steps + 3)][3:]
    began = time.monotonic()
    folder = f"{options.shared}/{options.how}-{number}"
    if options.how == "iostall":
        saved = checkpointer.save(number, state)
        wait = watch_governor if options.until else saved.wait
    elif options.how == "async":
        wait = dcp.async_save(state, checkpoint_id=folder, process_group=side).result
    else:
        dcp.save(state, checkpoint_id=folder)
        wait = done.set
    pause = time.monotonic() - began
    loaded = []
    threading.Thread(target=await_flush, args=(wait,), daemon=True).start()
    while True:
        seconds, is_done = step()
        if is_done:
            break
        loaded.append(seconds)
    quiet += [step()[0] for _ in range(options.quiet_steps // 3)]
    results.append({"quiet": quiet, "loaded": loaded, "pause": pause, "flush": ended[-1] - began if not rank else 0})
if not rank:
    print(json.dumps({"saves": results, "states": seen}), flush=True)
if checkpointer:
    checkpointer.close()
dist.barrier()
time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
dist.destroy_process_group()
if options.until:
    os._exit(0)  # a normal exit would wait for the flush
