"""The tables of nccl-tests (doc/PERFORMANCE.md), perftest (perftest_parameters.h) and gdsio.

    #       size      count   type  redop  root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
     #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]
    IoType: READ XferType: GPUD Threads: 1 ... Throughput: 25.1 GiB/sec, Avg_Latency: 38738.0 usecs ...

nccl-tests' GB is 10**9 bytes. perftest's MB is 2**20 bytes, and its Gb is 10**9 bits. None of them prints a time.
"""

import re

from iostall.importers.saved.cells import first_group, number, scaled, slug
from iostall.importers.saved.readings import Readings
from iostall.units import format_rate

_LAUNCHER = re.compile(r"^(?:\[[^]\s]*\]<std(?:out|err)>:|\[[\w.-]+\]:| *\d+: )", re.M)
_NCCL = {
    "time": ("nccl_time_seconds", 1e-6),
    "cputime": ("nccl_time_seconds", 1e-6),
    "algbw": ("nccl_algbw_bytes_per_second", 1e9),
    "busbw": ("nccl_busbw_bytes_per_second", 1e9),
    "#wrong": ("nccl_wrong_elements", 1),
}
_PERFTEST_COLUMN = re.compile(r"(?:BW |[\d.]+% )?[^\s[]+(?:\[[^]]*\]| average(?!\[))?")
_PERFTEST_UNITS = {
    **dict.fromkeys(["MB/sec", "MiB/sec"], ("bytes_per_second", float(1 << 20))),
    "Gb/sec": ("bytes_per_second", 1e9 / 8),
    "Mpps": ("per_second", 1e6),
    "usec": ("seconds", 1e-6),
}


def read_nccl(text: str, out: Readings) -> None:
    header: list[str] = []
    test = ""
    for line in _LAUNCHER.sub("", text).splitlines():
        cells = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "-", line).split()
        if "algbw" in cells and "size" in cells:
            header = cells[cells.index("size") :]
        elif found := re.search(r"Collective test starting: (\S+)", line):
            test = found[1]
        elif found := re.search(r"Avg bus bandwidth *: *(\S+)", line):
            out.add("result", "nccl_average_busbw_bytes_per_second", scaled(number(found[1]), 1e9), {})
        elif len(cells) > 6 and cells[0].isdecimal() and cells[1].isdecimal() and "algbw" in header[3:]:
            _add_nccl_row(out, header, cells, {"test": test} if test else {})
    _add_run(out, f"nccl-tests {test}".strip(), "nccl_busbw_bytes_per_second", "best bus bandwidth")


def _add_nccl_row(out: Readings, header: list[str], cells: list[str], test: dict[str, str]) -> None:
    # The columns before the figures may be blank, so the figures are counted from the right.
    columns = header[header.index("algbw") - 1 :]
    figures = cells[-len(columns) :]
    missing_cells = len(header) - len(cells)
    lacks_only_redop = missing_cells == 1 and "redop" in header and not cells[3].isalpha()
    if missing_cells and not lacks_only_redop:
        return
    seen: set[str] = set()
    for column, cell in zip(columns, figures, strict=True):
        name, scale = _NCCL.get(column, (f"nccl_{slug(column)}", 1))
        labels = {**test, "size_bytes": cells[0], "placement": "in-place" if column in seen else "out-of-place"}
        out.add("result", name, scaled(number(cell), scale), labels)
        seen.add(column)


def read_perftest(text: str, out: Readings) -> None:
    header: list[str] = []
    for line in text.splitlines():
        cells = line.split()
        if cells[:1] == ["#bytes"]:
            header = _PERFTEST_COLUMN.findall(line)
        elif len(cells) == len(header) > 2 and cells[0].isdecimal():
            for column, cell in zip(header[2:], cells[2:], strict=True):
                title, _, unit = column.rstrip("]").partition("[")
                suffix, scale = _PERFTEST_UNITS.get(unit, (slug(unit), 1))
                value = scaled(number(cell), scale)
                if value or title != "BW peak":  # a timed run does not measure its peak, and prints 0
                    out.add("result", slug(f"perftest {title} {suffix}"), value, {"size_bytes": cells[0]})
    title = first_group(r"(?m)^ *(\w[\w ]{,60}) Test *$", text)
    _add_run(out, f"perftest {title}".strip(), "perftest_bw_average_bytes_per_second", "best bandwidth")


def read_gdsio(text: str, out: Readings) -> None:
    pattern = (
        r"IoType: (\w+) XferType: (\w+) Threads: (\d+) .*?IOSize: ([\d-]+)\S* Throughput: ([\d.,]+) GiB/sec,? "
        r"Avg_Latency: ([\d.,]+) usecs(?: .*total_time ([\d.,]+) (u?)secs)?"
    )
    device = first_group(r" -d (\d+)", out.command)
    gpu = {"gpu": device} if device else {}
    for operation, transfer, threads, kib, rate, latency, total, micro in re.findall(pattern, text):
        labels = {"operation": operation.lower(), "transfer": transfer, "threads": threads, "request_kib": kib} | gpu
        bytes_per_second = (number(rate) or 0) * (1 << 30)
        out.add("result", "gdsio_bytes_per_second", bytes_per_second, labels)
        out.add("result", "gdsio_latency_seconds", scaled(number(latency), 1e-6), labels)
        seconds = (number(total) or 0) * (1e-6 if micro else 1)
        details = {"throughput": format_rate(bytes_per_second)}
        out.event("benchmark", f"gdsio {operation.lower()} {transfer}", out.now, seconds, details)


def _add_run(out: Readings, name: str, rate: str, title: str) -> None:
    rates = [series.values[-1] for series in out.series.values() if series.name == rate]
    out.event("benchmark", name, out.now, 0, {title: format_rate(max(rates))} if rates else {})
