"""parallel.py ddp|fsdp|fsdp2 [LATE_SECONDS]. Rank 1 is late by that much in each step."""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

how = sys.argv[1]
late = float(sys.argv[2]) if len(sys.argv) > 2 else 0
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
if how == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif how == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
else:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(rank)
losses = []
for step, batch in enumerate(torch.utils.data.DataLoader(torch.rand(80, 16), 4, shuffle=True)):
    loss = model(batch).square().mean()
    time.sleep(late if rank == 1 else 0)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
    if how == "fsdp2" and step == 10:
        dcp.save(model.state_dict(), checkpoint_id="checkpoint")
os.write(1, f"{rank} {len(losses)} {hashlib.sha256(str(losses).encode()).hexdigest()}\n".encode())
dist.barrier()
time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
dist.destroy_process_group()
