"""A run of fio, from its JSON or from what it prints by default.

      read: IOPS=2160, BW=8632KiB/s (8839kB/s)(1000MiB/110948msec)
        clat percentiles (usec):
         | 50.00th=[   92], 99.00th=[  263]

Each job keeps its own figures, since percentiles cannot be averaged.
"""

import re
from typing import Any

from iostall.errors import FormatError
from iostall.formats import fio
from iostall.importers.saved.cells import documents, number, scaled
from iostall.importers.saved.readings import Labels, Readings
from iostall.units import figure, format_rate

_JOB = re.compile(r"^(\S.*): \(groupid=\d+, jobs=\d+\): err= ?(\d+).*?(?:pid=\d+: (.*))?$", re.M)
_DIRECTION = re.compile(r"^ +(read|write|trim) ?: (?:IOPS|io)=.*(?:\n {3,}.*)*", re.M)
_SECONDS = {"nsec": 1e-9, "usec": 1e-6, "msec": 1e-3}
_PERCENTILES = {50.0: "p50", 95.0: "p95", 99.0: "p99", 99.9: "p99_9"}


def read_json(text: str, out: Readings) -> None:
    found = list(documents(text, out.notes))
    if not found:
        raise FormatError(f"fio gave no result: {text.strip().splitlines()[0]}")
    result = found[-1]  # with --status-interval, the others are totals so far
    end = scaled(result.get("timestamp_ms"), 1e-3) or result.get("timestamp")
    jobs = [job for job in result.get("jobs") or result["client_stats"] if job["jobname"] != "All clients"]
    for job in jobs:
        name = str(job["jobname"])
        if job.get("error"):
            out.note(f"fio's job {name} ended with error {job['error']}")
        moved = {
            operation: job[operation]
            for operation in ("read", "write", "trim", "mixed")
            if job.get(operation, {}).get("io_bytes")
        }
        details = {}
        for operation, figures in moved.items():
            direction = fio.direction(job, operation)
            labels = {"job": name, "operation": operation}
            details[operation] = _add_rates(out, labels, direction.bytes_per_second, direction.iops)
            _add_latencies(out, labels, figures)
        seconds = max((figures["runtime"] for figures in moved.values()), default=0) / 1000
        start = scaled(job.get("job_start"), 1e-3) or None
        if end and not start:
            start = end - seconds
        if end and not job.get("job_start") and job.get("groupid") != jobs[-1].get("groupid"):
            out.note("this release of fio gives no job's start, so only the last group's jobs are on the timeline")
            start = None
        out.event("benchmark", f"fio {name}", start, seconds, details)


def read_text(text: str, out: Readings) -> None:
    pieces = _JOB.split(text)
    for name, error, ended, body in zip(pieces[1::4], pieces[2::4], pieces[3::4], pieces[4::4], strict=True):
        if int(error):
            out.note(f"fio's job {name} ended with error {error}")
        details = {}
        seconds = 0.0
        for block in _DIRECTION.finditer(body):
            labels = {"job": name, "operation": block[1]}
            iops = re.search(r"iops= ?(\d+(?:\.\d+)?)([kM]?)", block[0], re.I)
            rate = re.search(r"bw= ?(\d+(?:\.\d+)?)([KMGT]?)i?B/s.*?(\d+)msec", block[0], re.I)
            if not (iops and rate):
                continue
            bytes_per_second = float(rate[1]) * 1024 ** " KMGT".index(rate[2].upper() or " ")
            operations = float(iops[1]) * 1000 ** " KM".index(iops[2].upper() or " ")
            details[block[1]] = _add_rates(out, labels, bytes_per_second, operations)
            seconds = max(seconds, int(rate[3]) / 1000)
            _add_printed_latencies(out, labels, block[0])
        end = out.clock.moment(ended or "")
        out.event("benchmark", f"fio {name}", end - seconds if end else None, seconds, details)


def _add_rates(out: Readings, labels: Labels, bytes_per_second: float, iops: float) -> str:
    out.add("result", "fio_bytes_per_second", bytes_per_second, labels)
    out.add("result", "fio_iops", iops, labels)
    return f"{format_rate(bytes_per_second)}, {figure(iops)} IOPS"


def _add_latencies(out: Readings, labels: Labels, figures: dict[str, Any]) -> None:
    for name in ("slat", "clat", "lat"):
        in_nanoseconds = f"{name}_ns" in figures  # fio 2 reports microseconds
        table = figures[f"{name}_ns"] if in_nanoseconds else figures.get(name, {})
        scale = 1e-9 if in_nanoseconds else 1e-6
        if table.get("max"):
            values = {"mean": table["mean"], "max": table["max"]}
            for percent, value in table.get("percentile", {}).items():
                if statistic := _PERCENTILES.get(float(percent)):
                    values[statistic] = value
            for statistic in values:
                out.add("result", f"fio_{name}_{statistic}_seconds", scaled(values[statistic], scale), labels)


def _add_printed_latencies(out: Readings, labels: Labels, block: str) -> None:
    for name, unit, mean in re.findall(r" ([sc]?lat) \(([num]sec)\): .*avg= *([\d.]+)", block):
        out.add("result", f"fio_{name}_mean_seconds", scaled(number(mean), _SECONDS[unit]), labels)
    if table := re.search(r" (c?lat) percentiles \(([num]sec)\): *((?:\n +\|.*)*)", block):
        for share, value in re.findall(r"(\d+\.\d+)th=\[ *(\d+)\]", table[3]):
            if statistic := _PERCENTILES.get(float(share)):
                out.add("result", f"fio_{table[1]}_{statistic}_seconds", scaled(int(value), _SECONDS[table[2]]), labels)
