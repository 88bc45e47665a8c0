"""A PyTorch training job into which faults can be planted. It knows nothing of iostall.

    python job.py '{"read": "files", "data": "/shared", ...}'

It prints its own time from the end of its first step to the end of its last, which is the truth.
"""

import gc
import json
import mmap
import os
import pickle
import queue
import random
import socket
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist


@dataclass
class Job:
    data: str = ""
    output: str = ""
    steps: int = 60
    epoch_steps: int = 10**6
    accumulate: int = 1
    validate_every: int = 0
    compute_seconds: float = 0.05  # asleep, as a GPU's host is
    matmuls: int = 0  # real work on the CPU
    threads: int = 1
    gradient_bytes: int = 4096
    batch_norm: bool = False
    # The loader
    workers: int = 2
    persistent: bool = False
    context: str | None = None
    iterable: bool = False
    batch: int = 4
    read: str = "none"
    request_bytes: int = 4096
    requests: int = 1
    pool: int = 0
    decode_rounds: int = 0
    sleep_seconds: float = 0
    lock_seconds: float = 0
    init_seconds: float = 0
    port: int = 0
    only_rank: int | None = None  # the others do not read
    read_in_loop: bool = False
    prefetch_thread: bool = False
    slow_every: int = 0  # one sample in so many takes long to decode
    in_order: bool = True
    sample: str = "tensor"  # or "tensors", "lists", "arrays" or "image", which cost more to hand over
    blas_threads: int = 0  # with which each worker multiplies matrices
    # The loop
    checkpoint_every: int = 0
    checkpoint_bytes: int = 20_000_000
    checkpoint: str = "torch"
    garbage: int = 0
    slow_rank_seconds: float = 0
    pause_every: int = 0
    log_lines: int = 0
    chore: str = ""  # a method of Chores, which is called in each step
    bystander: bool = False  # a thread that writes to the output throughout, and that nothing waits for


COMPRESSED = zlib.compress(np.random.default_rng(0).integers(0, 16, 100_000, np.uint8).tobytes())


def burn(seconds: float) -> None:
    """Computes in Python, holding the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def multiply(matrix: torch.Tensor, times: int) -> None:
    for _ in range(times):
        matrix @ matrix


@dataclass
class Boxes:
    annotations: object


def collate(samples: list) -> tuple:
    """Stacks the features and images, and leaves the rest as it is."""
    features, extras = zip(*samples, strict=True)
    rest = [item for extra in extras for item in extra]
    if len(rest) == len(samples) and torch.is_tensor(rest[0]):
        rest = torch.utils.data.default_collate(rest)
    return torch.utils.data.default_collate(features), rest


class Samples(torch.utils.data.Dataset):
    def __init__(self, job: Job, rank: int) -> None:
        self.job = job
        self.folder = Path(job.data)
        self.read = job.read if job.only_rank in (None, rank) else "none"
        self.lock = torch.multiprocessing.Lock() if job.lock_seconds else None
        self.handle = None
        self.executor = None

    def __len__(self) -> int:
        return self.job.epoch_steps * self.job.batch

    def __getitem__(self, index: int) -> tuple:
        job = self.job
        reader = getattr(self, f"read_{self.read}")
        if job.pool:
            self.executor = self.executor or ThreadPoolExecutor(job.pool)
            list(self.executor.map(lambda _: reader(), range(job.requests)))
        else:
            for _ in range(job.requests):
                reader()
        for _ in range(job.decode_rounds):
            zlib.decompress(COMPRESSED)
        if job.sleep_seconds:
            time.sleep(job.sleep_seconds)
        if self.lock:
            with self.lock:
                time.sleep(job.lock_seconds)
        if job.slow_every and index % job.slow_every == job.slow_every // 2:
            burn(0.6)
        if job.blas_threads:
            torch.set_num_threads(job.blas_threads)
            multiply(torch.ones(128, 128), 100)
        features = torch.full((16,), float(index % 7))
        if job.sample == "tensors":
            return features, [torch.ones(4) for _ in range(150)]
        if job.sample == "lists":
            return features, [Boxes([{"id": number, "box": [0.5, number]} for number in range(12_000)])]
        if job.sample == "arrays":
            return features, [Boxes(np.zeros(6_000_000, np.uint8))]
        if job.sample == "image":
            return features, [torch.empty(6_000_000)]
        return features, []

    def offset(self) -> int:
        return random.randrange(BIG_BYTES // self.job.request_bytes) * self.job.request_bytes

    def read_none(self) -> None:
        pass

    def read_large(self) -> None:
        (self.folder / f"large/{random.randrange(32)}").read_bytes()

    def read_medium(self) -> None:
        (self.folder / f"medium/{random.randrange(256)}").read_bytes()

    def read_small(self) -> None:
        path = self.folder / f"small/{random.randrange(256)}"
        if path.exists() and path.stat().st_size:
            path.read_bytes()

    def read_stat(self) -> None:
        os.stat(self.folder / f"small/{random.randrange(256)}")

    def read_listing(self) -> None:
        os.listdir(self.folder / "large")

    def read_ranges(self) -> None:
        self.handle = self.handle or os.open(self.folder / "big", os.O_RDONLY)
        os.pread(self.handle, self.job.request_bytes, self.offset())

    def read_stream(self) -> None:
        self.handle = self.handle or open(self.folder / "big", "rb")  # noqa: SIM115
        if not self.handle.read(self.job.request_bytes):
            self.handle.close()
            self.handle = None

    def read_mmap(self) -> None:
        if self.handle is None:
            self.handle = np.memmap(self.folder / "big", np.uint8, "r")
            self.handle._mmap.madvise(mmap.MADV_RANDOM)
        start = self.offset()
        self.handle[start : start + self.job.request_bytes].sum()

    def read_npy(self) -> None:
        np.load(self.folder / f"arrays/{random.randrange(8)}.npy", mmap_mode="r").max()

    def read_h5(self) -> None:
        import h5py

        self.handle = self.handle or h5py.File(self.folder / "big.h5", "r", locking=False, rdcc_nbytes=0)["rows"]
        start = self.offset() // 4096
        self.handle[start : start + self.job.request_bytes // 4096]

    def read_child(self) -> None:
        subprocess.run(["cat", self.folder / f"large/{random.randrange(32)}"], stdout=subprocess.DEVNULL, check=True)

    def read_socket(self) -> None:
        self.handle = self.handle or socket.create_connection(("127.0.0.1", self.job.port), timeout=30)
        self.handle.sendall(b"?")
        self.handle.recv(1)


BIG_BYTES = 256 << 20


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class SlowStart:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __call__(self, _: int) -> None:
        time.sleep(self.seconds)


def make_loader(job: Job, samples: Samples) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(
        Stream(samples) if job.iterable else samples,
        job.batch,
        num_workers=job.workers,
        persistent_workers=job.persistent,
        multiprocessing_context=job.context,
        collate_fn=collate,
        in_order=job.in_order,
        worker_init_fn=SlowStart(job.init_seconds),
    )


def prefetched(loader):
    batches = queue.Queue(2)

    def prefetch():
        for batch in loader:
            batches.put(batch)

    threading.Thread(target=prefetch, daemon=True).start()
    while True:
        yield batches.get()


class Saver:
    def __init__(self, job: Job, rank: int) -> None:
        self.job = job
        self.rank = rank
        self.pending = None
        self.executor = ThreadPoolExecutor(1)
        self.state = {"weights": torch.rand(job.checkpoint_bytes // 4)}
        if job.checkpoint == "objects":
            self.state = {"history": [{"step": step, "loss": step / 3} for step in range(job.checkpoint_bytes // 100)]}
        if job.checkpoint in ("dcp", "async"):
            from torch.distributed import checkpoint

            self.dcp = checkpoint
            self.state = {f"weights{rank}": self.state["weights"]}
        if job.checkpoint == "safetensors":
            import safetensors.torch

            self.safetensors = safetensors.torch

    def save(self, step: int) -> None:
        path = f"{self.job.output}/step{step}"
        how = self.job.checkpoint
        if how == "dcp":
            self.dcp.save(self.state, checkpoint_id=path)
        elif how == "async":
            if self.pending:
                self.pending.result()
            self.pending = self.dcp.async_save(self.state, checkpoint_id=path, no_dist=True)
        elif how == "background":
            if self.pending is None or self.pending.done():
                self.pending = self.executor.submit(torch.save, self.state, f"{path}-{self.rank}")
        elif self.rank:
            pass
        elif how == "safetensors":
            self.safetensors.save_file(self.state, path)
        elif how == "pickle":
            with open(path, "wb") as file:
                pickle.dump(self.state["weights"].numpy(), file)
                file.flush()
                os.fsync(file.fileno())
        else:
            torch.save(self.state, path)


class Chores:
    """What a loop does beside training, in each step."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.executor = ThreadPoolExecutor(1)
        self.lines = queue.Queue(4)
        self.lock = threading.Lock()
        self.started = set()

    def keep_running(self, work) -> None:
        def repeat():
            while True:
                work()

        if work not in self.started:
            self.started.add(work)
            threading.Thread(target=repeat, daemon=True).start()

    def append_line(self) -> None:
        with open(f"{self.job.output}/metrics.log", "a") as file:
            file.write("loss=1\n")

    def post(self) -> None:
        with socket.create_connection(("127.0.0.1", self.job.port), timeout=30) as connection:
            connection.sendall(b"?")
            connection.recv(1)

    def post_in_background(self) -> None:
        self.executor.submit(self.post)

    def post_and_wait(self) -> None:
        self.executor.submit(self.post).result()

    def log_through_queue(self) -> None:
        self.keep_running(self.write_queued_line)
        for _ in range(4):
            self.lines.put(None)

    def write_queued_line(self) -> None:
        self.lines.get()
        self.append_line()

    def share_lock(self) -> None:
        self.keep_running(self.write_under_lock)
        with self.lock:
            pass

    def write_under_lock(self) -> None:
        with self.lock:
            for _ in range(8):
                self.append_line()
        time.sleep(0.005)

    def run_program(self) -> None:
        subprocess.run([sys.executable, "-S", "-c", "sum(range(1_500_000))"], check=True)

    def share_gil(self) -> None:
        self.keep_running(self.compute)

    def compute(self) -> None:
        burn(0.01)

    def wait_for_accelerator(self) -> None:
        self.executor.submit(time.sleep, 0.05).result()


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    rank = int(os.environ.get("RANK", 0))
    distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    layers = [torch.nn.Linear(16, max(1, job.gradient_bytes // 68))]
    if job.batch_norm:
        layers.insert(0, torch.nn.BatchNorm1d(16))
    model = torch.nn.Sequential(*layers)
    if distributed:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    samples = Samples(job, rank)
    saver = Saver(job, rank) if job.checkpoint_every else None
    loader = make_loader(job, Samples(Job(), rank) if job.read_in_loop else samples)
    validation = torch.utils.data.DataLoader(torch.ones(32, 16), 4)
    chores = Chores(job)
    if job.bystander:
        chores.keep_running(chores.append_line)
    garbage = [[] for _ in range(job.garbage)]
    matrix = torch.rand(256, 256)
    log = open(f"{job.output}/log", "a") if job.log_lines else None  # noqa: SIM115
    compute_seconds = job.compute_seconds
    if rank == 1:
        compute_seconds += job.slow_rank_seconds
    step = 0
    batches = 0
    while step < job.steps:
        for batch, _ in prefetched(loader) if job.prefetch_thread else loader:
            if job.read_in_loop:
                samples[0]
            loss = model(batch).mean()
            multiply(matrix, job.matmuls)
            time.sleep(compute_seconds)
            loss.backward()
            batches += 1
            if batches % job.accumulate:
                continue
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == 1:
                start = time.monotonic()
                print("stepping", flush=True)
            if saver and step % job.checkpoint_every == job.checkpoint_every // 2:
                saver.save(step)
            if garbage and step % 5 == 2:
                gc.collect()
            if job.pause_every and step % job.pause_every == 5:
                time.sleep(1)
            for _ in range(job.log_lines):
                print(step, file=log, flush=True)
                os.fsync(log.fileno())
            if job.chore:
                getattr(chores, job.chore)()
            if job.validate_every and step % job.validate_every == 5:
                for _ in validation:
                    time.sleep(job.compute_seconds)
            if step == job.steps:
                print(json.dumps({"seconds": time.monotonic() - start}), flush=True)
                break
    if distributed:
        dist.barrier()
        time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
        dist.destroy_process_group()
    if job.prefetch_thread or chores.started:
        os._exit(0)  # a thread is still inside PyTorch, or writing


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
