"""`vmstat`, with or without -t, -w and -a (procps' vmstat(8)).

     r  b   swpd   free   buff  cache   si   so    bi    bo   in   cs us sy id wa st                 UTC
     1  0      0 240395  26296 516708    0    0     0     0   79   76  0  0 99  1  0 2026-03-01 14:00:43

The first row is the average since boot, unless -y was given. Blocks are KiB. With -t the last header is the zone.
"""

import re

from iostall.formats.saved.cells import number, scaled
from iostall.formats.saved.clock import fixed_zone
from iostall.formats.saved.readings import Kind, Readings

_SIGNALS = {
    "bi": ("disk_read_bytes_per_second", 1024, {"device": "all"}),
    "bo": ("disk_write_bytes_per_second", 1024, {"device": "all"}),
    "wa": ("cpu_iowait_fraction", 0.01, {}),
}


def read(text: str, out: Readings) -> None:
    header: list[str] = []
    zone = ""
    kind: Kind = "level" if re.search(r"\bvmstat\b.* (-[a-zA-Z]*y|--no-first)", out.command) else "average"
    for line in text.splitlines():
        cells = line.split()
        if cells[:2] == ["r", "b"]:
            zone = "" if cells[-1].islower() else cells.pop()
            header = cells
        elif header and len(cells) == len(header) + 2 * bool(zone) and cells[0].isdecimal():
            if zone:
                if not re.fullmatch(r"\d\d:\d\d:\d\d", cells[-1]):
                    continue
                out.at(out.clock.moment(" ".join([*cells[-2:], zone if fixed_zone(zone) else ""])))
            _add_row(out, kind, {column: number(cell) for column, cell in zip(header, cells, strict=False)})
            kind = "level"


def _add_row(out: Readings, kind: Kind, row: dict[str, float | None]) -> None:
    for column, value in row.items():
        name, scale, labels = _SIGNALS.get(column, (column, 1, {}))
        out.add(kind, name, scaled(value, scale), labels)
    if (idle := row.get("id")) is not None:
        out.add(kind, "cpu_busy_fraction", max(0, 100 - idle - (row.get("wa") or 0)) / 100, {})
