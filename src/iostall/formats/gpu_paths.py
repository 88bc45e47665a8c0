"""The data paths to a GPU: `nvidia-smi topo -m` and `gdscheck -p`.

            GPU0    NIC0    CPU Affinity    NUMA Affinity        NVMe               : Supported
    GPU0     X      NODE    0-31            0                    NFS                : Unsupported

The matrix has escape codes in its header even when it is redirected, and its NICs' rows are shorter.
"""

import re
from dataclasses import dataclass

from iostall.errors import FormatError
from iostall.formats.text import clean

DISTANCES = ("PIX", "PXB", "PHB", "NODE", "SYS")  # nearest first


@dataclass(frozen=True)
class Topology:
    numa_nodes: list[int]  # that have a GPU
    nearest_gpu: dict[str, str]  # the distance from each RDMA device


def parse_topology(text: str) -> Topology:
    text = clean(text)
    rows = [line.split() for line in text.splitlines() if re.match(r"\s*GPU\d+\s", line)]
    if len(rows) < 2:
        raise FormatError("nvidia-smi printed no matrix")
    columns = " ".join(rows[0]).partition(" CPU Affinity")[0].split()
    names = dict(re.findall(r"^\s*(NIC\d+): (\S+)", text, re.M))
    numa_column = len(columns) + 2  # after the row's name, its distances and its CPU affinity
    nodes = set()
    nearest: dict[str, str] = {}
    for row in rows[1:]:
        if len(row) > numa_column and row[numa_column].isdecimal():
            nodes.add(int(row[numa_column]))
        for column, distance in zip(columns, row[1:], strict=False):
            if distance in DISTANCES and not column.startswith("GPU"):
                name = names.get(column, column)
                nearest[name] = min(distance, nearest.get(name, distance), key=DISTANCES.index)
    return Topology(sorted(nodes), nearest)


def parse_gds_drivers(text: str) -> dict[str, bool]:
    """Whether each kind of storage can be read directly. Newer releases list the methods, such as `nvfs, compat`."""
    table = text.partition("DRIVER CONFIGURATION")[2].partition("CUFILE CONFIGURATION")[0]
    rows = re.findall(r"^ *(\w[\w /]*?) *: *(\w.*)", table, re.M)
    if not rows:
        raise FormatError("gdscheck printed no driver configuration")
    return {
        name: bool(re.search(r"\b(Supported|nvfs|p2pdma|c2c|dmabuf|nvidia_peermem)", state)) for name, state in rows
    }
