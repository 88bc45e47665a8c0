"""A loop with gradient accumulation and validation: plain.py map|iterable|stateful [START_METHOD]"""

import sys

import torch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return (torch.rand(4) for _ in range(48 // (worker.num_workers if worker else 1)))


def main(kind, method=None):
    torch.manual_seed(0)
    loader_class = torch.utils.data.DataLoader
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as loader_class
    dataset = Stream() if kind == "iterable" else torch.rand(48, 4)
    workers = {}
    if method:
        workers = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": method != "fork"}
    loader = loader_class(dataset, 4, shuffle=kind != "iterable", **workers)
    validation = torch.utils.data.DataLoader(torch.rand(12, 4), 4)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for number, batch in enumerate(loader):
            loss = model(batch).square().mean()
            loss.backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
                print(loss.item().hex())
        with torch.no_grad():
            print(sum(model(batch).sum() for batch in validation).item().hex())


if __name__ == "__main__":
    main(*sys.argv[1:])
