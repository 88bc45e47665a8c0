"""`nfsiostat` (nfs-utils' nfs-iostat.py).

    server:/export mounted on /mnt:
    read:     ops/s     kB/s    kB/op    retrans    avg RTT (ms)    avg exe (ms)
              0.382    2.304    6.038   0 (0.0%)           0.302           0.493

A mount's first report is the average since it was mounted. kB is 1024 bytes.
"""

import re

from iostall.importers.saved.cells import number, scaled
from iostall.importers.saved.readings import Kind, Labels, Readings

_MOUNT = re.compile(r" mounted on (.+):\s*$")
_COLUMN = re.compile(r"avg \w+ \(ms\)|rpc bklog|\S+")
_SIGNALS = {
    "ops/s": ("nfs_operations_per_second", 1),
    "kB/s": ("nfs_bytes_per_second", 1024),
    "avg RTT (ms)": ("nfs_round_trip_seconds", 1e-3),
    "avg queue (ms)": ("nfs_queue_seconds", 1e-3),
}


def read(text: str, out: Readings) -> None:
    lines = [line for line in text.splitlines() if line.strip()]
    kinds: dict[str, Kind] = {}
    mount = ""
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if found := _MOUNT.search(line):
            mount = found[1]
            kinds[mount] = "level" if mount in kinds else "average"
        elif mount and re.search(r"\bops?/s", line):
            header = _COLUMN.findall(line)
            operation = {"operation": header.pop(0).rstrip(":")} if header[0].endswith(":") else {}
            cells = re.sub(r"\([^()]*\)", "", following).split()
            if len(cells) == len(header):
                row = dict(zip(header, map(number, cells), strict=True))
                _add_row(out, kinds[mount], row, {"mount": mount} | operation)
        elif moment := out.clock.moment(line):
            out.at(moment)


def _add_row(out: Readings, kind: Kind, row: dict[str, float | None], labels: Labels) -> None:
    for column, value in row.items():
        name, scale = _SIGNALS[column] if column in _SIGNALS and "operation" in labels else (column, 1)
        is_idle = column.startswith("avg") and not (value or row.get("ops/s"))  # the mean of no calls is printed as 0
        out.add(kind, name, None if is_idle else scaled(value, scale), labels)
