"""A small DDP job that reads its samples in 4 kB pieces. It knows nothing of iostall.

    scripts/lab --nodes 1 --latency-ms 4 -- iostall run -- torchrun --nproc-per-node 2 examples/train.py

The data goes to the folder given as its argument, or else to the lab's shared mount.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SAMPLES = 1024
PIECES = 4
PIECE_BYTES = 4096


class Samples(torch.utils.data.Dataset):
    """The file is stored by column, so each sample is spread over all of it."""

    def __init__(self, path):
        self.path = path
        self.file = None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.file is None:
            self.file = os.open(self.path, os.O_RDONLY)
        offsets = ((piece * SAMPLES + index) * PIECE_BYTES * 4 for piece in range(PIECES))
        data = bytearray().join(os.pread(self.file, PIECE_BYTES, offset) for offset in offsets)
        return torch.frombuffer(data, dtype=torch.uint8)[::64].float() / 255


def main(folder):
    dist.init_process_group("gloo")
    path = Path(folder) / "samples.bin"
    if dist.get_rank() == 0 and not path.exists():
        path.write_bytes(os.urandom(SAMPLES * PIECES * PIECE_BYTES * 4))
    dist.barrier()
    dataset = Samples(path)
    loader = torch.utils.data.DataLoader(
        dataset, 8, sampler=torch.utils.data.DistributedSampler(dataset), num_workers=2
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.Adam(model.parameters())
    for batch in loader:
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        time.sleep(0.04)  # where a GPU would compute
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else os.environ["LAB_SHARED"])
