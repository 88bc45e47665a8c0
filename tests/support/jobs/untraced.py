"""A job that knows nothing of iostall, with two workers: untraced.py read|decode PATH."""

import os
import sys
import time
import zlib

how, path = sys.argv[1:]
parent = os.getpid()


def work():
    descriptor = os.open(path, os.O_RDONLY)
    offset = 0
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    size = os.fstat(descriptor).st_size
    noise = os.urandom(1 << 20)
    while os.getppid() == parent:
        offset = (offset + 37 * 4096) % size
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.pread(descriptor, 4096, offset)
        if how == "decode":
            for _ in range(8):
                zlib.compress(noise)
    os._exit(0)


for _ in range(2):
    if not os.fork():
        work()
print("working", flush=True)
time.sleep(600)
