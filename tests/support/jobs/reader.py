"""A loop without PyTorch: reader.py HOW PATH [STEPS]. It prints a line at its fifth step."""

import mmap
import os
import sys
import time
from pathlib import Path

import iostall

how = sys.argv[1]
path = sys.argv[2]
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 30


def batches():
    with open(path, "rb", buffering=0) as file:
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        pages.madvise(mmap.MADV_RANDOM)
        offsets = (number * 37 * 4096 % len(pages) for number in range(1, 10**9))
        read = {
            "whole": Path(path).read_bytes,
            "stat": lambda: [os.stat(path) for _ in range(10)],
            "small": lambda: [os.pread(file.fileno(), 4096, next(offsets)) for _ in range(10)],
            "mmap": lambda: [pages[next(offsets)] for _ in range(10)],
        }[how]
        for _ in range(steps):
            yield read()


for step, _ in enumerate(iostall.iterate(batches())):
    time.sleep(0.02)
    iostall.step()
    if step == 5:
        print("stepping", flush=True)
