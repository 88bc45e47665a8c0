"""Two ranks save in each way that PyTorch offers, and at once read what the other has saved.

redirected_ranks.py FOLDER
"""

import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

folder = Path(sys.argv[1])
dist.init_process_group("cpu:gloo")
background = dist.new_group(backend="gloo")
rank = dist.get_rank()
weight = torch.nn.Parameter(torch.zeros(1000))
optimizer = torch.optim.SGD([weight], lr=1.0)


def train():
    weight.grad = -torch.ones(1000) / 2
    dist.all_reduce(weight.grad)
    optimizer.step()


for step in (1, 2, 3):
    train()
    os.makedirs(folder / f"step-{step}.tmp", exist_ok=True)
    torch.save(weight.data + rank, folder / f"step-{step}.tmp/rank{rank}.pt")
    dist.barrier()
    if rank == 0:
        os.rename(folder / f"step-{step}.tmp", folder / f"step-{step}")
        shutil.rmtree(folder / f"step-{step - 1}", ignore_errors=True)
        save_file({"weight": weight.data}, folder / "model.safetensors")
    dist.barrier()
    assert sorted(os.listdir(folder)) == ["model.safetensors", f"step-{step}"], os.listdir(folder)
    assert torch.load(folder / f"step-{step}/rank{1 - rank}.pt", mmap=True)[0] == step + 1 - rank
    assert load_file(folder / "model.safetensors")["weight"][0] == step

train()
dcp.save({f"rank{rank}": weight.data}, checkpoint_id=folder / "sync")
loaded = {f"rank{1 - rank}": torch.zeros(1000)}
dcp.load(loaded, checkpoint_id=folder / "sync")
assert loaded[f"rank{1 - rank}"][0] == 4

train()
future = dcp.async_save({f"rank{rank}": weight.data}, checkpoint_id=folder / "async", process_group=background)
train()
future.result()
time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
dist.destroy_process_group()
