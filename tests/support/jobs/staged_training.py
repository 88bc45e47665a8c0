"""Trains on numbered files, or on the rows of one, and prints the order and the losses."""

import argparse
import json
import os
import time

import torch
from torch.utils.data import DataLoader, Dataset, Subset

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--compute", type=float, default=0.0)
parser.add_argument("--save")
options = parser.parse_args()


class Files(Dataset):
    def __init__(self):
        self.samples = [(name, 0) for name in sorted(os.listdir(options.data))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        with open(os.path.join(options.data, self.samples[index][0]), "rb") as file:
            return index, torch.tensor(list(file.read()[-8:])) / 255 + torch.rand(8)


torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
log = []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
files = Files()
loader = DataLoader(Subset(files, range(1, len(files))), 4, shuffle=True, num_workers=1, multiprocessing_context="fork")
for _ in range(options.epochs):
    for indices, batch in loader:
        loss = torch.nn.functional.dropout(model(batch)).square().mean()
        loss.backward()
        time.sleep(options.compute)
        optimizer.step()
        log.append([indices.tolist(), loss.item()])
    if options.save:
        torch.save(model.state_dict(), options.save)
print(json.dumps(log))
