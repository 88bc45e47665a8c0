"""fio's `--output-format=json`, of versions 2 and 3 (https://fio.readthedocs.io/en/latest/fio_doc.html).

Lines of errors may come before the JSON, or in its place. Version 2 counts in KiB and microseconds.
"""

import json
import os
from dataclasses import dataclass
from typing import Any

from iostall.errors import FormatError

_LATENCIES = (("lat_ns", 1e-9), ("clat_ns", 1e-9), ("lat", 1e-6), ("clat", 1e-6))


@dataclass(frozen=True)
class Direction:
    """The reads or the writes of one job."""

    job: str
    operation: str
    bytes_per_second: float
    iops: float
    p50_seconds: float | None
    p99_seconds: float | None


def parse(text: str) -> list[Direction]:
    """The reads and writes of each job, where they moved any data. A job that failed is an error."""
    lines = text.removeprefix("\ufeff").splitlines()
    start = next((number for number, line in enumerate(lines) if line.startswith("{")), len(lines))
    first_error = next((line.strip() for line in lines[:start] if line.strip()), "")
    if start == len(lines):
        raise FormatError(f"fio gave no result: {first_error or 'its output is empty'}")
    try:
        jobs = json.JSONDecoder().raw_decode("\n".join(lines[start:]))[0]["jobs"]
        for job in jobs:
            if job["error"]:
                raise FormatError(f"fio's job {job['jobname']} failed: {first_error or os.strerror(job['error'])}")
        return [direction(job, name) for job in jobs for name in ("read", "write") if job[name]["io_bytes"]]
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"fio's result is cut off or not of a known version: {error!r}") from None


def direction(job: dict[str, Any], operation: str) -> Direction:
    figures = job[operation]
    percentiles = _latency_percentiles(figures)
    p50 = percentiles.get("50.000000")
    p99 = percentiles.get("99.000000")
    rate = figures.get("bw_bytes", figures["bw"] * 1024)
    return Direction(job["jobname"], operation, float(rate), float(figures["iops"]), p50, p99)


def _latency_percentiles(figures: dict[str, Any]) -> dict[str, float]:
    """In seconds, from the first kind of latency for which fio reports percentiles."""
    for key, scale in _LATENCIES:
        if percentiles := figures.get(key, {}).get("percentile"):
            return {percent: latency * scale for percent, latency in percentiles.items()}
    return {}
