"""A PyTorch job that starts slowly, or writes files in its loop. It knows nothing of iostall.

    python file_job.py '{"start": "mapped_weights", "data": "/shared", ...}'

It prints its own time, which is the truth: to the end of its last step, from the end of PyTorch's imports if it has a
``start``, and otherwise from the end of its first step.
"""

import hashlib
import importlib
import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist

MODULES = 150
COMPRESSED = zlib.compress(np.random.default_rng(0).integers(0, 16, 100_000, np.uint8).tobytes())


@dataclass
class Job:
    data: str = ""
    output: str = ""
    start: str = ""  # a method of Start
    each_step: str = ""  # a method of EachStep
    skipped_batches: int = 0
    skips_in_dataset: bool = False
    reads_samples: bool = False
    keeps_samples: bool = False
    decode_rounds: int = 0
    steps: int = 70


def write_files(folder: Path) -> None:
    """Adds what these jobs read to the benchmark's dataset."""
    state = {f"layer{number}": torch.ones(1 << 20) for number in range(36)}
    for name in ("model", "run/checkpoint-500", "code/library"):
        (folder / name).mkdir(parents=True)
    safetensors.torch.save_file(state, folder / "model/model.safetensors")
    torch.save(state, folder / "run/checkpoint-500/optimizer.pt")
    torch.save({"step": 500}, folder / "run/checkpoint-500/scheduler.pt")
    for shard in range(4):
        torch.save(dict(list(state.items())[shard::4]), folder / f"model/pytorch_model-{shard}-of-4.bin")
    (folder / "model/config.json").write_text("{}")
    (folder / "code/library/__init__.py").write_text("".join(f"from . import part{n}\n" for n in range(MODULES)))
    for number in range(MODULES):
        (folder / f"code/library/part{number}.py").write_text(f"VALUE = {number}\n")


def compile_kernels(cache: Path, names) -> None:
    for name in names:
        folder = cache / hashlib.sha256(str(name).encode()).hexdigest()
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in ("ttir", "ptx", "cubin", "json"):
            if not (folder / f"kernel.{suffix}").exists():
                (folder / "partial").write_bytes(bytes(20_000))
                (folder / "partial").replace(folder / f"kernel.{suffix}")


class Start:
    def __init__(self, job: Job) -> None:
        self.data = Path(job.data)
        self.output = Path(job.output)

    def nothing(self) -> None:
        pass

    def configuration(self) -> None:
        json.loads((self.data / "model/config.json").read_text())
        torch.load(self.data / "run/checkpoint-500/scheduler.pt")

    def mapped_weights(self) -> None:
        for tensor in safetensors.torch.load_file(self.data / "model/model.safetensors").values():
            tensor.clone()

    def shards_in_threads(self) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(Path.read_bytes, self.data.glob("model/*.bin")))

    def copied_weights(self) -> None:
        subprocess.run(["cp", self.data / "model/model.safetensors", "/dev/null"], check=True)

    def restore(self) -> None:
        torch.load(self.data / "run/checkpoint-500/optimizer.pt")

    def imports(self) -> None:
        sys.dont_write_bytecode = True
        sys.path.append(str(self.data / "code"))
        importlib.import_module("library")

    def kernels(self) -> None:
        compile_kernels(self.output / "home/.triton/cache", range(20))

    def listing(self) -> None:
        for name in ("small", "medium"):
            for path in (self.data / name).iterdir():
                path.stat()

    def whole_dataset(self) -> None:
        for name in ("large", "medium", "arrays"):
            for path in (self.data / name).iterdir():
                path.read_bytes()

    def tokenizing(self) -> None:
        until = time.thread_time() + 4.5
        while time.thread_time() < until:
            zlib.decompress(COMPRESSED)


class EachStep:
    def __init__(self, job: Job) -> None:
        self.output = Path(job.output)
        self.database = None

    def reopened_log(self, step: int) -> None:
        for name in ("loss", "rate"):
            with open(self.output / "metrics.csv", "a") as file:
                print(step, name, file=file)

    def images(self, step: int) -> None:
        if step % 5 == 0:
            (self.output / "samples").mkdir(exist_ok=True)
            for number in range(6):
                (self.output / f"samples/step_{step}_{number}.png").write_bytes(bytes(400_000))

    def database_row(self, step: int) -> None:
        if self.database is None:
            self.database = sqlite3.connect(self.output / "runs.db")
            self.database.execute("create table losses (step)")
        self.database.execute("insert into losses values (?)", (step,))
        self.database.commit()

    def kernels(self, step: int) -> None:
        if step % 10 == 0:
            compile_kernels(self.output / "home/.triton/cache", [(step, number) for number in range(3)])

    def copied_checkpoint(self, step: int) -> None:
        if step % 20 == 0:
            local = Path(f"/dev/shm/weights-{os.getpid()}")
            local.write_bytes(bytes(30_000_000))
            shutil.move(local, self.output / f"epoch_{step}.pt")


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __iter__(self):
        skipped = self.job.skipped_batches if self.job.skips_in_dataset else 0
        return itertools.islice(map(self.load, itertools.count()), skipped, None)

    def load(self, index: int) -> torch.Tensor:
        job = self.job
        if job.reads_samples:
            Path(job.data, f"medium/{index % 256}").read_bytes()
        if job.keeps_samples:
            os.makedirs(f"{job.output}/prepared", exist_ok=True)
            np.save(f"{job.output}/prepared/{index}.npy", np.zeros(300_000))
        for _ in range(job.decode_rounds):
            zlib.decompress(COMPRESSED)
        return torch.ones(16)


def main(job: Job) -> None:
    torch.set_num_threads(1)
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    start = time.monotonic()
    if job.start:
        getattr(Start(job), job.start)()
    each_step = EachStep(job)
    batches = iter(torch.utils.data.DataLoader(Samples(job), num_workers=1))
    for _ in range(0 if job.skips_in_dataset else job.skipped_batches):
        next(batches)
    for step in range(1, job.steps + 1):
        model(next(batches)).mean().backward()
        time.sleep(0.04)  # as a GPU's host waits
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            print("stepping", flush=True)
            if not job.start:
                start = time.monotonic()
        if job.each_step and step < job.steps:
            getattr(each_step, job.each_step)(step)
    print(json.dumps({"seconds": time.monotonic() - start}), flush=True)
    if dist.is_initialized():
        time.sleep(0.1)  # Gloo's threads are still freeing tensors, and an exit now can abort or hang
        dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write_files(Path(sys.argv[2]))
    else:
        main(Job(**json.loads(sys.argv[1])))
