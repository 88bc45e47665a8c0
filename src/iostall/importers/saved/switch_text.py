"""Interface, PFC and queue counters as NX-OS, EOS, SONiC and Cumulus Linux print them.

Ethernet1/1 is up                         Port    TxQ    Counter/pkts    Drop/pkts
  122 Rx pause  111 input discard    ---------  -----  --------------  -----------
                                     Ethernet0    UC3           1,052           19
"""

import re

from iostall.importers.saved.cells import first_group, number, ruled_columns, scaled, slug
from iostall.importers.saved.readings import Readings
from iostall.importers.saved.switch_counters import Port

_INTERFACE = re.compile(r"^ *([A-Za-z][\w/.:-]*\d) is (?:up|down|administratively)\b", re.M)
_COUNTED = re.compile(r"(?<!\S)(\d+) ([A-Za-z][A-Za-z/ -]*)")
_RATE = re.compile(r"(input|output) rate ([\d.]+) ([kKMG]?)(?:bits/sec|bps)")
_PORT = re.compile(r"[A-Za-z][A-Za-z-]*\d[\w/.:-]*")
_HEADER = re.compile(r" *(Port|IFACE|QUEUE|Interface)\s")
_SONIC_RULE = re.compile(r" *-+(  +-+)+ *")
_PREFIXES = " KMGT"


def read(text: str, out: Readings) -> None:
    pieces = _INTERFACE.split(text)
    for name, body in zip(pieces[1::2], pieces[2::2], strict=True):
        _read_interface(Port(out, name), body)
    lines = text.splitlines()
    starts = [index for index, line in enumerate(lines) if _HEADER.match(line)]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        if start + 1 < end and _SONIC_RULE.fullmatch(lines[start + 1]):
            _read_ruled_table(lines[start:end], out)
        else:
            _read_plain_table(lines[start:end], out)
    _read_queuing(lines, out)
    _read_pfc_detail(lines, out)
    _read_roce_tree(lines, out)


def _read_interface(port: Port, body: str) -> None:
    mtu = first_group(r"MTU (\d+)", body)
    kilobits = first_group(r"BW (\d+) [Kk]", body)
    port.link(mtu, scaled(number(kilobits), 1000))
    # NX-OS prints the rates over two load intervals. The shorter comes first, and is the one kept.
    rates = {side: (figure, prefix) for side, figure, prefix in reversed(_RATE.findall(body))}
    for side, (figure, prefix) in rates.items():
        scale = 1000 ** _PREFIXES.index(prefix.upper() or " ") / 8
        port.level(f"{side}_rate_bytes_per_second", figure, scale)
    direction = "rx"
    counters: dict[str, str] = {}
    for line in body.splitlines():
        if re.match(r"\s*(TX\b|Tx\b|\d+ packets output|Output\b(?! flow| queue))", line):
            direction = "tx"
        if re.match(r"\s+(Received |Sent )?\d+ ", line) and " rate " not in line:
            for value, words in _COUNTED.findall(line):
                sided = re.search(r"input|output|[RT]x", words)
                counters.setdefault(words if sided else f"{direction} {words}", value)
    for title, value in counters.items():
        port.counter(title, value)


def _read_plain_table(lines: list[str], out: Readings) -> None:
    """A port's PFC state is one word or two, so the figures are counted from the right."""
    header = lines[0].split()[1:]
    if header[-2:] == ["RxPPP", "TxPPP"]:
        header = header[-2:]
    for cells in map(str.split, lines[1:]):
        fits = len(cells) == len(header) + 1 or (header[:1] == ["RxPPP"] and len(cells) > 4)
        if header and fits and _PORT.fullmatch(cells[0]) and not cells[-2].startswith("("):
            row = dict(zip(header, cells[-len(header) :], strict=True))
            queue = {"queue": row.pop("TxQ")} if "TxQ" in row else {}
            for title, cell in row.items():
                Port(out, cells[0], queue).counter(title, cell)


def _read_ruled_table(lines: list[str], out: Readings) -> None:
    columns = ruled_columns(lines[1])
    first, *header = (lines[0][column].strip() for column in columns)
    for line in lines[2:]:
        name, *cells = (line[column].strip() for column in columns)
        if not _PORT.fullmatch(name) or not cells[-1]:
            continue
        row = dict(zip(header, cells, strict=True))
        name, _, queue = name.partition(":")
        queue = row.pop("TxQ", queue)
        more = {"queue": queue} if queue else {}
        if "Priority" in row:
            more["priority"] = row.pop("Priority").removeprefix("PFC")
        for title, cell in row.items():
            if priority := re.fullmatch(r"PFC(\d)", title):
                Port(out, name, {"priority": priority[1]}).counter(f"{first[-2:]} pfc", cell)
            else:
                _add_sonic_cell(Port(out, name, more), title, cell)


def _add_sonic_cell(port: Port, title: str, cell: str) -> None:
    paired_title = re.fullmatch(r"(.*) (\w+)/(\w+)", title)  # two counters in one cell, such as DETECTED/RESTORED
    if rate := re.fullmatch(r"([\d.]+) ([KMGT]?)B/s", cell):
        scale = 1000 ** _PREFIXES.index(rate[2] or " ")
        port.level(f"{slug(title).removesuffix('_bps')}_rate_bytes_per_second", rate[1], scale)
    elif cell.endswith("%"):
        port.level(f"{slug(title)}_fraction", cell[:-1], 0.01)
    elif title == "STATUS" and cell in ("stormed", "operational"):
        port.level("stormed", int(cell == "stormed"))
    elif title.startswith("Recent") or cell.endswith("/s"):
        port.level(slug(title), cell.replace(",", "").removesuffix("/s"))
    elif paired_title and cell.count("/") == 1:
        for word, half in zip(paired_title.groups()[1:], cell.split("/"), strict=True):
            port.counter(f"watchdog {paired_title[1]} {word}", half)
    else:
        port.counter(title, cell)


def _read_queuing(lines: list[str], out: Readings) -> None:
    """NX-OS's `show queuing interface`: a box for each group, with a column for unicast and one for multicast."""
    name = ""
    group = ""
    for line in lines:
        if found := re.match(r"\s*(?:Egress Queuing for )?(Ethernet[\d/]+) (?:\[|queuing information)", line):
            name = found[1]
            group = ""
        elif found := re.match(r"\s*\|\s*(\w*) ?QOS GROUP ?(\d*)\s*\|", line):
            group = (found[1] or found[2]).lower()
        elif name and group:
            _add_queuing_row(Port(out, name, {"queue": group}), line)


def _add_queuing_row(port: Port, line: str) -> None:
    row = re.fullmatch(r"\s*\|([^|\d]+)\|([-\d |]+)\|\s*", line)
    if not row:
        return
    total = sum(map(int, re.findall(r"\d{1,30}", row[2])))
    if "Depth" in row[1]:
        port.level(slug(row[1]), total)
    else:
        port.counter(slug(row[1]), total)


def _read_pfc_detail(lines: list[str], out: Readings) -> None:
    """NX-OS's `show interface priority-flow-control detail`: a row for each direction, a cell for each priority."""
    name = ""
    priorities: list[str] = []
    for line in lines:
        if found := re.fullmatch(r"\s*(Ethernet[\d/]+):?\s*", line):
            name = found[1]
            priorities = []
        elif "Priority0" in line:
            priorities = re.findall(r"Priority(\d)", line)
        elif name:
            found = re.match(r"\s*([RT]x) *\|(.*)", line)
            if not found:
                continue
            for priority, cell in zip(priorities, found[2].split("|"), strict=False):
                Port(out, name, {"priority": priority}).counter(f"{found[1]} pfc", cell.strip())


def _read_roce_tree(lines: list[str], out: Readings) -> None:
    """Cumulus Linux's `nv show interface PORT qos roce counters`. Its sizes are rounded, so they give no rates."""
    interface = first_group(r"interface (\S+)", out.command) or "unnamed"
    port = Port(out, interface)
    direction = ""
    for line in lines:
        if found := re.fullmatch(r"\s*([rt]x)-([a-z-]+)-stats\s*", line):  # the same keys come under each
            direction = found[1]
            port = Port(out, interface, {} if found[2] in ("pfc", "ecn") else {"traffic": found[2]})
        elif direction:
            _add_roce_row(port, direction, line)


def _add_roce_row(port: Port, direction: str, line: str) -> None:
    row = re.match(r"\s+([a-z][a-z-]+) +([\d.]+)(?: ([KMGT]?B)(?:ytes)?)?(?: |$)", line)
    if not row:
        return
    title, value, unit = row.groups("")
    name = slug(f"{direction} {title}")
    if unit or "usage" in name:
        prefix = unit.removesuffix("B")
        port.level(name, value, 1024 ** _PREFIXES.index(prefix or " "))
    else:
        port.counter(name, value)
