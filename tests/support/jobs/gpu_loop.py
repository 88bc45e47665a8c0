"""A loop on a simulated GPU: gpu_loop.py KERNEL_SECONDS WAIT_SECONDS COPY_SECONDS"""

import sys
import time

import simulated_cuda
import torch

import iostall

KERNEL, WAIT, COPY = map(float, sys.argv[1:])
BATCH = torch.ones(4096)


def batches():
    for _ in range(60):
        time.sleep(WAIT)
        yield BATCH


simulated_cuda.install()
simulated_cuda.gpu.copy_bytes_per_second = BATCH.nbytes / max(COPY, 1e-9)
stream = torch.cuda.current_stream()
optimizer = torch.optim.SGD([torch.ones(1, device="cuda", requires_grad=True)], 1)
previous = 0.0
for batch in iostall.iterate(batches()):
    batch.to("cuda", non_blocking=True)
    torch.nn.LazyLinear(2).to(torch.float64)  # it looks Tensor.to up in a table
    stream.launch(KERNEL)
    time.sleep(max(0, previous - time.monotonic()))  # the host runs at most one step ahead
    previous = stream.busy_until
    optimizer.step()
assert "to" not in vars(torch.Tensor)
