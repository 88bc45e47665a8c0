"""A small image model on JPEG files or on the rows of one HDF5 file. It prints each epoch's time and waits."""

import argparse
import fcntl
import io
import json
import os
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--compute", type=float, default=0.01, help="idle seconds in each step, as on a GPU")
parser.add_argument("--decodes", type=int, default=1)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--simplecache")
options = parser.parse_args()


def opened(path):
    """The path itself, unless fsspec is to read it."""
    if not options.simplecache:
        return path
    import fsspec

    cache = fsspec.filesystem("simplecache", target_protocol="file", cache_storage=options.simplecache)
    with open("simplecache.lock", "w") as lock:
        if path.endswith(".h5"):  # or one worker is handed the other's half-made copy
            fcntl.flock(lock, fcntl.LOCK_EX)
        return cache.open(path)


class Files(Dataset):
    def __init__(self):
        self.paths = [f"{options.data}/{name}" for name in sorted(os.listdir(options.data))]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        file = opened(self.paths[index])
        if options.decodes > 1:
            file = io.BytesIO(Path(file).read_bytes())
        for _ in range(options.decodes):
            with Image.open(file) as image:
                pixels = np.array(image.reduce(16))
        return torch.from_numpy(pixels).flatten()[:1024].float()


class Rows(Dataset):
    def __init__(self):
        self.rows = None
        with h5py.File(f"{options.data}/rows.h5") as file:
            self.length = len(file["rows"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = h5py.File(opened(f"{options.data}/rows.h5"))["rows"]
        row = self.rows[index].astype(np.float32)
        return torch.from_numpy(np.log1p((row - row.mean()) ** 2)[:1024].copy())


dataset = Rows() if options.data.endswith("rows") else Files()
ranks = int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
sampler = DistributedSampler(dataset, ranks, int(os.environ.get("RANK", 0)))
loader = DataLoader(dataset, options.batch, sampler=sampler, num_workers=2, persistent_workers=True)
model = torch.nn.Linear(1024, 1)
epochs = []
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
for epoch in range(options.epochs):
    sampler.set_epoch(epoch)
    waits = []
    started = time.monotonic()
    asked = started
    for batch in loader:
        waits.append(time.monotonic() - asked)
        model(batch).sum().backward()
        time.sleep(options.compute)
        optimizer.step()
        if ranks > 1:
            torch.distributed.barrier()
        asked = time.monotonic()
    epochs.append({"seconds": time.monotonic() - started, "waits": waits})
print(json.dumps(epochs))
if ranks > 1:
    time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
