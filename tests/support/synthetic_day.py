"""Writes a job that ran well for 24 hours, but for one stall on one rank."""

import numpy as np

from iostall.recording.schema import State
from tests.support.synthetic import FakePart

DAY_SECONDS = 86_400
STALL_SECONDS = 2.0
STALL_SHARE = 0.6  # the stall comes after this share of the day
RANKS_PER_HOST = 8


def write_day(folder, ranks, step_seconds, stalled_rank):
    for first in range(0, ranks, RANKS_PER_HOST):
        write_host(folder, range(first, min(first + RANKS_PER_HOST, ranks)), ranks, step_seconds, stalled_rank)


def write_host(folder, own_ranks, ranks, step_seconds, stalled_rank):
    """Everything is noisy, so that nothing is stored once for many bins. The host's clock is a little off."""
    random = np.random.default_rng(own_ranks[0])
    count = int(DAY_SECONDS / step_seconds)
    stall = np.where(np.arange(count) == int(STALL_SHARE * count), STALL_SECONDS, 0.0)
    part = FakePart(folder, f"node{own_ranks[0] // RANKS_PER_HOST}", clock=random.normal(0, 0.05))
    mount = part.mount()
    for rank in own_ranks:
        wait = random.uniform(0.001, 0.015, count)
        if rank == stalled_rank:
            wait = np.maximum(wait, stall)
        compute = step_seconds * random.uniform(0.85, 0.9, count)
        rest = step_seconds + stall - wait - compute
        reading = {"blocked": 0.05 + wait, "on": (State.READ, mount), "request_bytes": 300_000}
        part.rank(rank, ranks, wait=wait, compute=compute, collective=rest, workers=1, **reading)

    def noisy(**rates):
        return {name: random.poisson(rate * random.uniform(0.7, 1.3, DAY_SECONDS)) for name, rate in rates.items()}

    link = noisy(rx_bytes=2e8, tx_bytes=1e8, rx_drops=0.01, tx_drops=0)
    part.counters("interfaces", {"name": "eth0", "bytes_per_second": 12.5e9}, **link)
    disk = noisy(reads=900, writes=50, read_sectors=2e5, write_sectors=1e4, read_ms=200, write_ms=20, queue_ms=220)
    part.counters("disks", {"name": "nvme0n1", "device": "259:0", "rotational": False}, **disk, **noisy(busy_ms=150))
    part.counters("cpu", {"name": "all", "cpus": 64}, **noisy(user_ticks=1700, idle_ticks=4700, iowait_ticks=20))
    part.counters("tcp", {"name": "all"}, **noisy(in_segments=1e5, out_segments=1e4, retransmits=1))
    part.finish()
