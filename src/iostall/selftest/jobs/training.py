"""What the jobs share. The same code runs on a CPU and on a GPU, so the CPU checks also exercise the GPU checks."""

import contextlib
import datetime
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import iostall
from iostall.demo.train import Residual
from iostall.selftest.context import Job
from iostall.selftest.result import CheckSkippedError

WIDTH = 256
WAIT_SECONDS = 40  # for any wait of a Checkpointer: below a check's deadline, so that its own message is shown
_CALIBRATION_CYCLES = 10**8


def use_device(job: Job) -> Any:
    """Makes results repeat bit for bit, too. Call it before anything else uses CUDA."""
    device = torch.device(job.device)
    if job.on_gpu:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def process_group(job: Job) -> Iterator[Any]:
    """Gives the device. On GPUs the group has NCCL alone, as most jobs' do."""
    if not dist.is_available() or not (dist.is_nccl_available() if job.on_gpu else dist.is_gloo_available()):
        raise CheckSkippedError(f"this PyTorch is built without {'NCCL' if job.on_gpu else 'gloo'}")
    device = use_device(job)
    if job.interface and not job.on_gpu:  # by itself, gloo takes the host name's address, which may be loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", job.interface)
    dist.init_process_group("nccl" if job.on_gpu else "gloo", timeout=datetime.timedelta(minutes=5))
    yield device
    sum_over_ranks(0, device)  # rank 0 holds the store, so it must not leave first
    time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
    dist.destroy_process_group()


def sum_over_ranks(value: int, device: Any) -> int:
    total = torch.tensor([value], device=device)
    dist.all_reduce(total)
    return int(total.item())


def synchronize(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def make_model(device: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    return torch.nn.Sequential(Residual(WIDTH), Residual(WIDTH), torch.nn.Linear(WIDTH, WIDTH)).to(device)


def make_sharder(job: Job, device: Any) -> Callable[[Any], Any]:
    """A function that applies FSDP2 to each layer of a Sequential and to the whole, and returns it."""
    try:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
    except ImportError:
        raise CheckSkippedError("this PyTorch has no torch.distributed.fsdp.fully_shard") from None
    mesh = init_device_mesh(device.type, (job.ranks,))

    def shard(model: Any) -> Any:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    return shard


def make_batch(job: Job, step: int) -> Any:
    """On the host. It depends only on the rank and the step."""
    return torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(job.rank * 1000 + step))


def train_step(model: Any, optimizer: Any, batch: Any) -> Any:
    """Returns the loss, without waiting for a GPU."""
    loss = (model(batch) - batch.flip(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def open_checkpointer(job: Job, run: str = "run", **options: Any) -> contextlib.closing[iostall.Checkpointer]:
    destination = os.path.join(job.shared, run)
    return contextlib.closing(iostall.Checkpointer(destination, job.local, timeout=WAIT_SECONDS, **options))


class Kernel:
    """Work of about a given length. A GPU does it while the host goes on."""

    def __init__(self, device: Any) -> None:
        self._device = device
        if device.type == "cuda":  # the first tries load the kernel and raise the clock
            self._cycles_per_second = _CALIBRATION_CYCLES / min(self._time_spin() for _ in range(4))

    def launch(self, seconds: float) -> None:
        if self._device.type == "cuda":
            torch.cuda._sleep(int(seconds * self._cycles_per_second))
        else:
            time.sleep(seconds)

    def _time_spin(self) -> float:
        start = time.monotonic()
        torch.cuda._sleep(_CALIBRATION_CYCLES)
        synchronize(self._device)
        return time.monotonic() - start
