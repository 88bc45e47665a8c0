"""The job behind `iostall demo`: an ordinary PyTorch script that knows nothing of iostall.

    python train.py FOLDER before|after

The file's pages are dropped from the cache as they are read, as they would be for a dataset larger than memory.
"""

import os
import sys
import time
from pathlib import Path

import torch

IMAGES = 256
CLASSES = 4
ROWS = 64
ROW_BYTES = 4096
IMAGE_BYTES = ROWS * ROW_BYTES
DEPTH = 100
SECONDS = 5


def write_dataset(path: Path) -> None:
    """Noise, with a brighter band whose position is the class."""
    images = torch.randint(0, 200, (IMAGES, CLASSES, IMAGE_BYTES // CLASSES), dtype=torch.uint8)
    for index in range(IMAGES):
        images[index, index % CLASSES] += 5
    with open(path, "wb") as file:
        file.write(images.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())


class Images:
    def __init__(self, path: Path, request_bytes: int) -> None:
        self.path = path
        self.request_bytes = request_bytes

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        start = index * IMAGE_BYTES
        data = bytearray()
        with open(self.path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for offset in range(start, start + IMAGE_BYTES, self.request_bytes):
                data += os.pread(file.fileno(), self.request_bytes, offset)
        thumbnail = torch.frombuffer(data, dtype=torch.uint8)[::256] / 255 - 0.4
        return thumbnail, index % CLASSES


class Residual(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.linear(features).tanh() / DEPTH


def main(folder: str, variant: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    path = Path(folder) / "images.bin"
    if not path.exists():
        write_dataset(path)
    is_fixed = variant == "after"
    dataset = Images(path, IMAGE_BYTES if is_fixed else ROW_BYTES)
    loader = torch.utils.data.DataLoader(
        dataset, 16, shuffle=True, num_workers=int(is_fixed), persistent_workers=is_fixed
    )
    # One layer applied many times: real work, in little enough memory to take a steady time.
    block = Residual(256)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 256), *[block] * DEPTH, torch.nn.Linear(256, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    deadline = time.monotonic() + SECONDS
    losses = []
    while time.monotonic() < deadline:
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if time.monotonic() > deadline and len(losses) > 12:
                break
    print(f"{len(losses)} steps, loss {losses[0]:.2f} -> {losses[-1]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
