"""Two ranks train on samples of very different cost. The cure gives both ranks samples of like cost at each step."""

import random
import time

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

SAMPLES = 112
SECONDS_PER_TOKEN = 0.0001


def choose_order(lengths, is_balanced):
    """Returns the samples of each step, one for each rank."""
    generator = random.Random(0)
    order = generator.sample(range(SAMPLES), SAMPLES)
    if is_balanced:
        order.sort(key=lengths.__getitem__)
    steps = list(zip(order[::2], order[1::2], strict=True))
    generator.shuffle(steps)
    return steps


def main():
    options = common.parse_options()
    dist.init_process_group("gloo")
    lengths = [1400 if index % 4 == 0 else 150 for index in range(SAMPLES)]
    samples = TensorDataset(torch.randn(SAMPLES, common.FEATURES), torch.tensor(lengths))
    loader = DataLoader(samples, sampler=[step[dist.get_rank()] for step in choose_order(lengths, options.cured)])
    model, optimizer = common.build_model()
    model = DistributedDataParallel(model)
    with common.clock(options):
        for batch, length in loader:
            common.train_step(model, optimizer, batch, length.item() * SECONDS_PER_TOKEN)
    time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
