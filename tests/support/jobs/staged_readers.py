"""Reads a dataset in every way that staging covers, and prints a digest of each.

The argument `make` writes the dataset first. With `away`, the source is gone while the warm pass reads.
"""

import hashlib
import io
import json
import mmap
import os
import pickle
import shutil
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.torch
import torch
from PIL import Image

DATA = Path("data")


def make():
    DATA.mkdir()
    random = np.random.default_rng(0)
    small = random.integers(0, 255, (64, 64), np.uint8)
    large = random.integers(0, 255, (300, 32768), np.uint8)
    Image.fromarray(small).save(DATA / "image.png")
    (DATA / "text.txt").write_bytes("é\r\nline\n".encode() * 1_000_000)
    for name, array in (("small", small), ("large", large)):
        np.save(DATA / f"{name}.npy", array)
        torch.save({"x": torch.from_numpy(array)}, DATA / f"{name}.pt")
        safetensors.torch.save_file({"x": torch.from_numpy(array)}, DATA / f"{name}.safetensors")
        with h5py.File(DATA / f"{name}.h5", "w") as file:
            file["group/x"] = array
        with tarfile.open(DATA / f"{name}.tar", "w") as archive:
            archive.add(DATA / f"{name}.npy", "x")
    with h5py.File(DATA / "links.h5", "w") as file:
        file["group/x"] = np.zeros(3)
        file["outer"] = h5py.ExternalLink("small.h5", "/group")
        file["soft"] = h5py.SoftLink("/outer/x")
        layout = h5py.VirtualLayout(small.shape, np.uint8)
        layout[:] = h5py.VirtualSource("small.h5", "group/x", small.shape)
        file["group"].create_virtual_dataset("virtual", layout, fillvalue=7)


def read_all():
    yield np.asarray(Image.open(DATA / "image.png"))
    with open(DATA / "text.txt", encoding="utf-8") as file:
        yield f"{file.name} {file.mode} {file.readline()} {len(file.read())}".encode()
    for name in ("small", "large"):
        stem = f"data/{name}"
        with h5py.File(f"{stem}.h5") as file:
            yield file["group/x"][5:9]
            yield file.filename.encode()
        with tarfile.open(f"{stem}.tar") as archive:
            yield archive.extractfile("x").read()
        yield Path(f"{stem}.pt").read_bytes()
        yield torch.load(f"{stem}.pt")["x"].numpy()
        yield torch.load(f"{stem}.pt", mmap=True)["x"].numpy()
        yield safetensors.torch.load_file(f"{stem}.safetensors")["x"].numpy()
        yield np.load(f"{stem}.npy")
        yield np.memmap(f"{stem}.npy", mode="r")
        yield mmap.mmap(os.open(f"{stem}.npy", os.O_RDONLY), 0, access=mmap.ACCESS_READ)[:]


def read_links():
    with h5py.File("data/links.h5", "r") as file:
        yield from (file["outer/x"][:], file["soft"][:], file["group"]["virtual"][:], file["group"].get("virtual")[:])
        yield str(["outer/x" in file, "outer/y" in file, file.get("absent"), sorted(file)]).encode()


def write():
    """Each is read first, so that a stale copy would be served."""
    os.mkdir("data/out")
    for text in ("one", "two"):
        Path("data/out/new").write_text(text)
        os.replace("data/out/new", "data/text.txt")
        yield Path("data/text.txt").read_bytes()
    np.memmap("data/small.npy", mode="r+")[-1] += 1
    yield np.load("data/small.npy")
    torch.save({"x": torch.ones(2)}, "data/small.pt")
    yield torch.load("data/small.pt")["x"].numpy()
    with h5py.File("data/small.h5", "r+") as file:
        file["group/x"][0] = 1
    with h5py.File("data/small.h5") as file:
        yield file["group/x"][:]
    shutil.rmtree("data/out")
    os.remove("data/image.png")
    try:
        Image.open("data/image.png")
    except FileNotFoundError as error:
        yield error.filename.encode()


def digests(values):
    return [hashlib.sha256(bytes(value)).hexdigest()[:12] for value in values]


if sys.argv[1] == "make":
    make()
    shutil.copytree(DATA, "staged/data")
cold = digests(read_all())
if sys.argv[1] == "away":
    os.rename("data", "away")
warm = digests(read_all())
if sys.argv[1] == "away":
    os.rename("away", "data")
assert pickle.loads(pickle.dumps(open)) is io.open
print(json.dumps([cold, warm, digests(read_links()), digests(write())]))
left_open = h5py.File("data/large.h5")["group/x"]
