"""A child process changes files that this one has read. It prints the value that each library reads at each stage."""

import json
import os
import subprocess
import time

import h5py
import numpy as np
import safetensors.torch
import torch

SIZES = {"small": 1000, "large": 9_000_000}


def write(folder, value):
    os.makedirs(folder)
    for name, size in SIZES.items():
        array = np.full(size, value, np.uint8)
        np.save(f"{folder}/{name}.npy", array)
        torch.save(torch.from_numpy(array), f"{folder}/{name}.pt")
        safetensors.torch.save_file({"x": torch.from_numpy(array)}, f"{folder}/{name}.safetensors")
        with h5py.File(f"{folder}/{name}.h5", "w") as file:
            file["x"] = array
            file["soft"] = h5py.SoftLink("x")
            file["external"] = h5py.ExternalLink("other.h5", "/x")


def read_all():
    for name in SIZES:
        stem = f"data/set/{name}"
        yield np.load(f"{stem}.npy")
        yield np.load(f"{stem}.npy", mmap_mode="r")
        yield torch.load(f"{stem}.pt").numpy()
        yield torch.load(f"{stem}.pt", mmap=True).numpy()
        yield safetensors.torch.load_file(f"{stem}.safetensors")["x"].numpy()
        with h5py.File(f"{stem}.h5") as file:
            yield file["x"][:]


def values(arrays):
    return sorted({int(value) for array in arrays for value in (array.min(), array.max())})


def change(command):
    subprocess.run(command, shell=True, check=True)
    time.sleep(0.03)  # a file that has only just changed is not staged


for number in range(1, 5):
    write(f"version{number}", number)
change("mv version1 data/set")
held = h5py.File("data/set/large.h5")
seen = {"held before": values([held["x"][:100]])}
change("mv version2/* data/set")
seen["held after"] = values([held["x"][:], held["soft"][:]])
try:
    held["external"]
except OSError as error:
    seen["external"] = error.strerror
seen["replaced"] = values(read_all())
change("cp version3/* data/set")
seen["rewritten"] = values(read_all())
change("mv data/set data/old; mv version4 data/set")
seen["swapped"] = values(read_all())
change("rm data/set/*")
try:
    next(read_all())
except FileNotFoundError as error:
    seen["deleted"] = error.filename
print(json.dumps(seen))
