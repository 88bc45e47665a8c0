"""A loop on a simulated CUDA stream: simulated_cuda.py KERNEL_SECONDS WAIT_SECONDS COPY_SECONDS

The stream is a queue that is busy until some time, and an event completes when the work before it has.
The "meta" device stands in for the GPU. As with the real one, timing an unfinished event is an error.
"""

import sys
import time

import torch
import torch._dynamo  # in PyTorch 2.4 it checks, once, that torch.cuda.Event is the real one

import iostall

KERNEL, WAIT, COPY = map(float, sys.argv[1:])


class Stream:
    busy_until = 0.0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, time.monotonic()) + seconds


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.time = max(stream.busy_until, time.monotonic())

    def query(self):
        return time.monotonic() >= self.time

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return (end.time - self.time) * 1000


class Gpu:
    type = "cuda"

    def __eq__(self, other):
        return other == torch.device("meta")


class Weight(torch.nn.Parameter):
    device = Gpu()


class Optimizer(torch.optim.Optimizer):
    def step(self):
        stream.launch(0)


class SlowCopies(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        stream.launch(COPY)
        return function(*args, **kwargs)


def batches():
    for _ in range(60):
        time.sleep(WAIT)
        yield torch.ones(4096)


stream = Stream()
torch.cuda.current_stream = torch.cuda.default_stream = lambda device: stream
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.Event = Event
optimizer, previous = Optimizer([Weight(torch.ones(1))], {}), 0.0
with SlowCopies():
    torch.ones(1).to("meta")
for batch in iostall.iterate(batches()):
    with SlowCopies():
        batch.to("meta")
    torch.nn.LazyLinear(2).to(torch.float64)  # it looks Tensor.to up in a table
    stream.launch(KERNEL)
    time.sleep(max(0, previous - time.monotonic()))  # the host runs at most one step ahead
    previous = stream.busy_until
    optimizer.step()
assert "to" not in vars(torch.Tensor)
