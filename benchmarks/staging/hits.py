"""What one warm read costs, by each way, in turns. Run it under `iostall run --stage`.

python hits.py SHARED LOCAL SIMPLECACHE
"""

import json
import os
import sys
import time

import fsspec
import h5py

shared, local, folder = sys.argv[1:]
cache = fsspec.filesystem("simplecache", target_protocol="file", cache_storage=folder)
names = sorted(os.listdir(f"{local}/files"))[:100]
plain = open.__wrapped__


def read(opener, root):
    for name in names:
        with opener(f"{root}/files/{name}", "rb") as file:
            file.read()


def read_rows(rows):
    for index in range(len(names)):
        rows[index * 37 % len(rows)]


native = h5py.File(f"{local}/rows/rows.h5")["rows"]
staged = h5py.File(f"{shared}/rows/rows.h5")["rows"]
cached = h5py.File(cache.open(f"{shared}/rows/rows.h5"))["rows"]
ways = {
    "files local": lambda: read(plain, local),
    "files stage": lambda: read(open, shared),
    "files simplecache": lambda: read(cache.open, shared),
    "rows local": lambda: read_rows(native),
    "rows stage": lambda: read_rows(staged),
    "rows simplecache": lambda: read_rows(cached),
}
seconds = {way: [] for way in ways}
for _ in range(22):
    for way, work in ways.items():
        started = time.perf_counter()
        work()
        seconds[way].append((time.perf_counter() - started) / len(names))
print(json.dumps({way: times[1:] for way, times in seconds.items()}))
