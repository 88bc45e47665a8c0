"""Times a drain of a pushed folder beside cp and fio: unpaced_flush.py LOCAL SHARED FILES FILE_BYTES ROUNDS

It prints the seconds of each round as JSON. The local files are in the page cache, since fio reads none.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from iostall.checkpoint.agent.flushing import Flusher
from iostall.checkpoint.store.push import queue_folder
from iostall.pacing.limits import DestinationLimits

source = Path(sys.argv[1], "step-1")
shared = Path(sys.argv[2], "copies")
files, file_bytes, rounds = map(int, sys.argv[3:])
sys.setswitchinterval(0.001)  # as in the agent


def ours():
    store, checkpoint, _ = queue_folder(source, f"{shared}/", None, None)
    limits = DestinationLimits(store.settings())
    flusher = Flusher(store, limits, is_urgent=lambda: True, keep_alive=lambda: None, on_flushed=lambda _: None)
    os.sync()
    started = time.perf_counter()
    flusher.work([checkpoint])
    seconds = time.perf_counter() - started
    assert store.is_durable(checkpoint.name, True)
    shutil.rmtree(store.root)
    return seconds


def cp():
    started = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", source, shared], check=True)
    subprocess.run(["sync"], check=True)  # of everything, which in the lab includes the server
    return time.perf_counter() - started


def fio():
    """Direct writes and a sync of each file: four writes in flight for one file, and 16 files at once for many."""
    options = ["--name=peer", "--rw=write", "--direct=1", "--fsync_on_close=1", "--thread", "--group_reporting"]
    if files == 1:
        options += ["--bs=4m", "--ioengine=libaio", "--iodepth=4", f"--size={file_bytes}", "--end_fsync=1"]
    else:
        options += [f"--bs={file_bytes}", f"--filesize={file_bytes}", "--numjobs=16", f"--nrfiles={files // 16}"]
        options += ["--create_on_open=1", "--openfiles=1", "--file_service_type=sequential"]
    output = subprocess.check_output(["fio", *options, f"--directory={shared}", "--output-format=json"], text=True)
    written = json.loads(output[output.index("{") :])["jobs"][0]["write"]
    assert written["io_bytes"] == files * file_bytes
    return written["runtime"] / 1000


source.mkdir()
block = os.urandom(min(file_bytes, 1 << 24))
for number in range(files):
    with open(source / f"shard-{number}", "wb") as file:
        file.writelines([block] * (file_bytes // len(block)))
seconds = defaultdict(list)
for number in range(rounds):
    for copy in (ours, cp, fio)[:: -1 if number % 2 else 1]:
        shared.mkdir()
        for path in source.iterdir():
            with open(path, "rb") as file:
                while file.read(1 << 22):
                    pass
        os.sync()
        seconds[copy.__name__].append(copy())
        if files == 1:
            shutil.rmtree(shared)
        else:  # ext4 is slow to make files just after many were removed
            shared.rename(tempfile.mkdtemp(dir=shared.parent))
shutil.rmtree(source)
print(json.dumps(seconds))
