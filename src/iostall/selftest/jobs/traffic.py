"""Sends a known amount between the nodes, and looks for it in the link counters.

Whatever its algorithm, an all-reduce of random numbers makes every node send and receive at least their size.
Other jobs may add to that, so there is no upper bound.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from iostall.collect.host.interfaces import Interfaces
from iostall.collect.host.nics import Nics
from iostall.collect.host.rdma import Rdma
from iostall.collect.host.source import AbsentError, Source
from iostall.selftest.context import Job
from iostall.selftest.jobs import training
from iostall.selftest.result import CheckSkippedError, require
from iostall.units import format_size

_PROC = Path("/proc")
_SYS = Path("/sys")
_SIZE_BYTES = 32 << 20
_ENOUGH_BYTES = 0.95 * _SIZE_BYTES
_REFRESH_SECONDS = 2.5  # some drivers fetch their counters from the firmware only every second or two
_WAYS = ("rx", "tx")

_Counts = dict[tuple[str, str], int]  # bytes, by the name of a link and a direction


def count_on_nics(job: Job) -> str:
    with training.process_group(job) as device:
        on_interfaces, by_priority = _count_all_reduce(device, _read_interfaces, _read_priorities)
    found = _judge(on_interfaces, "the interfaces")
    busiest, _ = max(on_interfaces, key=on_interfaces.__getitem__)
    if any(name == busiest for name, _ in by_priority):
        found += "; " + _judge(by_priority, "the drivers' counters by priority")
    return found


def count_on_rdma_ports(job: Job) -> str:
    os.environ["NCCL_MNNVL_ENABLE"] = "0"  # NVLink between nodes would bypass the ports
    with training.process_group(job) as device:
        if training.sum_over_ranks(int(not _read_ports()), device):
            raise CheckSkippedError("a node has no RDMA port that counts bytes")
        on_ports, on_interfaces = _count_all_reduce(device, _read_ports, _read_interfaces)
    if _least(on_ports) < _ENOUGH_BYTES <= _least(on_interfaces):
        raise CheckSkippedError("NCCL sent over TCP, and not over the RDMA ports")
    return _judge(on_ports, "the RDMA ports")


def _count_all_reduce(device: Any, *readers: Callable[[], _Counts]) -> list[_Counts]:
    """How much each reader's counters rose."""
    numbers = torch.rand(_SIZE_BYTES // 4, device=device)
    training.sum_over_ranks(0, device)
    before = [read() for read in readers]
    training.sum_over_ranks(0, device)  # no rank sends until all have read
    dist.all_reduce(numbers)
    training.sum_over_ranks(0, device)
    time.sleep(_REFRESH_SECONDS)
    after = [read() for read in readers]
    return [
        {key: last[key] - first[key] for key in first.keys() & last.keys()}
        for first, last in zip(before, after, strict=True)
    ]


def _least(counts: _Counts) -> int:
    """The smaller of the bytes received and the bytes sent, each summed over all links."""
    return min(sum(count for (_, direction), count in counts.items() if direction == way) for way in _WAYS)


def _judge(counts: _Counts, what: str) -> str:
    found = f"an all-reduce of {format_size(_SIZE_BYTES)} moved {format_size(_least(counts))} each way on {what}"
    require(_least(counts) >= _ENOUGH_BYTES, found)
    return found


def _read_bytes(source: Source) -> _Counts:
    counts = {}
    with contextlib.suppress(AbsentError):
        for key, values in source.read().items():
            about = source.describe(key)
            if about["name"] == "lo" or about.get("member"):  # a bond counts its members' bytes again
                continue
            for way in _WAYS:
                count = values[source.columns.index(f"{way}_bytes")]
                if count is not None:
                    counts[str(about["name"]), way] = count
    return counts


def _read_interfaces() -> _Counts:
    return _read_bytes(Interfaces(_PROC, _SYS))


def _read_ports() -> _Counts:
    return _read_bytes(Rdma(_SYS))


def _read_priorities() -> _Counts:
    counts: _Counts = {}
    with contextlib.suppress(AbsentError):
        for (nic, meaning), (count, _) in Nics(_SYS).read().items():
            if meaning.counter == "priority_bytes":
                counts[nic, meaning.direction] = counts.get((nic, meaning.direction), 0) + count
    return counts
