"""Forks in every way beside a simulated GPU, and prints how each child ended."""

import gc
import os
import subprocess
import sys
import threading

import simulated_cuda
import torch

import iostall

simulated_cuda.install()
weight = torch.ones(1, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], 1)


def step():
    torch.ones(4096).to("cuda", non_blocking=True)
    torch.cuda._sleep(10**7)  # so that events are still pending at the fork
    optimizer.step()


def report(name, child):
    if not child:
        gc.collect()
        sys.exit()  # unlike a worker's exit, this frees every object
    print(name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def save_until(started, finished):
    with iostall.span("checkpoint"):
        started.set()
        finished.wait()


loader = torch.utils.data.DataLoader(
    range(6), num_workers=1, multiprocessing_context="fork", worker_init_fn=lambda _: gc.collect()
)
for _ in range(2):
    for _ in loader:
        step()
print("workers 0", flush=True)

with iostall.span("checkpoint"):
    child = os.fork()
report("inside a span", child)

started = threading.Event()
finished = threading.Event()
threading.Thread(target=save_until, args=(started, finished), daemon=True).start()
started.wait()
report("beside a thread's span", os.fork())
finished.set()

print("preexec_fn", subprocess.run(["true"], preexec_fn=gc.collect).returncode, flush=True)
for _ in range(15_000):  # more than the tracer keeps
    iostall.step()
report("after many steps", os.fork())
print("events", sum(type(value) is simulated_cuda.Event for value in gc.get_objects()) < 15_000)
