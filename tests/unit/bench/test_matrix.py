"""The matrix's launchers, and the data that its clients write."""

import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iostall.bench.load.client import Client, ClientLimits
from iostall.bench.load.layout import divide
from iostall.bench.load.writing import Writer
from iostall.bench.ranks.placement import find_placement


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, (0, 2, "127.0.0.1")),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "g[08-09,12],h"}, (3, 4, "g08")),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "MASTER_ADDR": "a"}, (1, 2, "a")),
    ],
)
def test_launchers(variables, expected):
    placement = find_placement(variables, None, 2)
    assert (placement.rank, placement.ranks, placement.address) == expected


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 12), st.integers(1, 8))
def test_every_byte_belongs_to_one_lane(sizes, lanes, request_bytes):
    extents = [extent for share in divide(sizes, lanes, request_bytes) for extent in share]
    covered = [(file, byte) for file, offset, size in extents for byte in range(offset, offset + size)]
    assert covered == [(file, byte) for file, size in enumerate(sizes) for byte in range(size)]


def test_written_data_can_be_neither_compressed_nor_deduplicated():
    limits = dict.fromkeys(["seconds", "bytes_per_second", "requests_per_second", "abort_seconds"])
    silent = type("Silent", (), {"receive": lambda _: []})()
    (extents,), writer = divide([1 << 20], 1, 8192), Writer("data", 8192, direct=False)
    Client(silent, ClientLimits(start_ns=0, timeout_seconds=60, **limits)).run(
        [lambda lane: writer.write(extents, lane)], 8192
    )
    data = Path("data/0/0").read_bytes()
    assert len(zlib.compress(data)) > len(data) == 1 << 20
    assert len({data[start : start + 4096] for start in range(0, len(data), 4096)}) == 256
