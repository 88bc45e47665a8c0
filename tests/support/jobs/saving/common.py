"""What the scripts in this folder share. They are ordinary training scripts, and know nothing of iostall.

Each resumes from the newest checkpoint in its output folder, trains for some more steps, and logs each step.
"""

import argparse
import atexit
import json
import math
import os
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

_BYTES_PER_WEIGHT = 12  # with Adam's two moments


def parse_options(description, *switches):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=8, help="how many more to train")
    parser.add_argument("--save-every", type=int, default=2, help="0 for never")
    parser.add_argument("--keep", type=int, default=2)
    parser.add_argument("--megabytes", type=float, default=0.5, help="of a checkpoint")
    parser.add_argument("--step-seconds", type=float, default=0, help="for which each step waits, as for a GPU")
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    return parser.parse_args()


def rank():
    return int(os.environ.get("RANK", 0))


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def width(options, matrices=2):
    return math.isqrt(int(options.megabytes * 1e6 / _BYTES_PER_WEIGHT / matrices))


def make_model(options, dropout=0.0):
    """Use dropout only if the checkpoint holds the random state."""
    torch.manual_seed(0)
    size = width(options)
    return torch.nn.Sequential(torch.nn.Linear(size, size), torch.nn.Dropout(dropout), torch.nn.Linear(size, size))


def distribute(model):
    if world_size() == 1:
        return model
    dist.init_process_group("gloo")
    atexit.register(time.sleep, 0.1)  # while Gloo's threads are still freeing tensors, an exit can abort
    return torch.nn.parallel.DistributedDataParallel(model)


def loss_of(model, step, options):
    batch = torch.rand(2, width(options), generator=torch.Generator().manual_seed(step * 100 + rank()))
    return (model(batch) - batch).square().mean()


def train_step(model, optimizer, step, options):
    begin_step(step, options)
    loss_of(model, step, options).backward()
    optimizer.step()
    optimizer.zero_grad()
    end_step(step, model)


def is_saved(step, options):
    return options.save_every and step % options.save_every == 0


def begin_step(step, options):
    log("begin", step)
    time.sleep(options.step_seconds)


def end_step(step, model):
    log("end", step, checksum=checksum(model))


def checksum(model):
    value = 0
    for parameter in model.parameters():
        value = zlib.crc32(parameter.detach().contiguous().numpy(), value)
    return value


def log(event, step, **more):
    line = json.dumps({"event": event, "step": step, "time": time.monotonic(), "pid": os.getpid(), **more})
    os.write(1, f"\n{line}\n".encode())
