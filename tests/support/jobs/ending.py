"""Saves once and ends: ending.py DESTINATION exit|sigterm"""

import ctypes
import os
import signal
import sys

import torch
import torch.distributed as dist

import iostall

ranks = [os.getpid()]
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    ranks *= dist.get_world_size()
    dist.all_gather_object(ranks, os.getpid())
is_first = ranks[0] == os.getpid()
checkpointer = iostall.Checkpointer(sys.argv[1], "local")
checkpointer.save(1, {"weights": torch.rand(1 << 10 if is_first else 1 << 24)})  # the first rank returns first
if sys.argv[2] == "sigterm":
    if is_first:
        for pid in ranks * 2:  # as from a scheduler, and again from the launcher
            os.kill(pid, signal.SIGTERM)
    while True:
        ctypes.CDLL(None).system(b"exec sleep 1")  # like a collective, it gives no Python handler a turn meanwhile
