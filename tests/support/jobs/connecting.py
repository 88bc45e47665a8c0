"""Connects the Checkpointer's peers in a job that, like one on NCCL, has no gloo group: connecting.py [RANKS MESH]

With RANKS it forks them itself, and leaves each only a few descriptors.
"""

import datetime
import json
import os
import resource
import sys

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers a backend that opens no socket)

from iostall.checkpoint import gloo
from iostall.checkpoint.peers import Peers


def sockets():
    found = 0
    for name in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{name}"
        if os.path.exists(path) and os.readlink(path).startswith("socket:"):
            found += 1
    return found


def connect(store, rank, size):
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    before = sockets()
    peers = Peers(10)
    ranks = peers.gather(rank)
    peers.collect(b"index")
    report = {"ranks": ranks, "address": peers.address, "sockets": sockets() - before}
    os.write(1, json.dumps(report).encode() + b"\n")
    peers.gather(None)


if len(sys.argv) == 1:
    rank = int(os.environ["RANK"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    connect(dist.TCPStore(*address, 2, rank == 0, datetime.timedelta(seconds=60)), rank, 2)
    sys.exit()

size = int(sys.argv[1])
if sys.argv[2] == "lazy":
    gloo._MOST_RANKS_IN_FULL_MESH = 2
for rank in range(size):
    if os.fork() == 0:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 4, hard))
        connect(dist.FileStore("store", size), rank, size)
        os._exit(0)
sys.exit(max(os.waitstatus_to_exitcode(os.wait()[1]) != 0 for _ in range(size)))
