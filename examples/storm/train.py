"""A DDP job that reads its samples from shared storage and checkpoints to it, over the link that its gradients use.

python train.py DATA --make              writes the dataset
python train.py DATA RUN                 saves straight to RUN, with PyTorch's DCP
python train.py DATA RUN --local DIR     saves with iostall.Checkpointer, and resumes
python train.py DATA                     does not save
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, Dataset, DistributedSampler

SAMPLES = 800
SAMPLE_BYTES = 286_000
BATCH = 16
WIDTH = 512
SHARD_BYTES = 24_000_000
SAVE_EVERY = 50


class Samples(Dataset):
    def __init__(self, folder):
        self.paths = [folder / f"{number:05d}.bin" for number in range(SAMPLES)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.frombuffer(bytearray(self.paths[index].read_bytes()[-WIDTH:]), dtype=torch.uint8) / 255


def train(options):
    dist.init_process_group("gloo")
    dataset = Samples(options.data)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, BATCH, sampler=sampler, num_workers=2, persistent_workers=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    # As a sharded optimizer's state would be, this is each rank's own.
    state = {"model": model, f"shard{dist.get_rank()}": torch.randint(256, (SHARD_BYTES,), dtype=torch.uint8)}
    step = 0
    if options.local:
        import iostall

        ckpt = iostall.Checkpointer(options.run, local=options.local, keep=None)
        step = ckpt.load(state) or 0
        say(f"starting at step {step}")
    for epoch in range(step // len(loader), options.epochs):
        sampler.set_epoch(epoch)
        started = time.monotonic()
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch), batch)
            time.sleep(0.12)  # where a GPU would compute
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if options.run and step % SAVE_EVERY == 0:
                if options.local:
                    ckpt.save(step, state)
                else:
                    dcp.save(state, checkpoint_id=options.run / f"step-{step}")
        say(f"epoch {epoch}: {SAMPLES / (time.monotonic() - started):.1f} samples/s")
    time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
    dist.destroy_process_group()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--local", type=Path)
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--make", action="store_true")
    arguments = parser.parse_args()
    if arguments.make:
        arguments.data.mkdir()
        for path in Samples(arguments.data).paths:
            path.write_bytes(os.urandom(SAMPLE_BYTES))
    else:
        train(arguments)
