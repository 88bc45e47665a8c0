"""A distribution of times in words, for the terminal and the page."""

from iostall.diagnose.report import Serving, Waits
from iostall.units import format_duration


def describe_quantiles(times: Serving | Waits) -> str:
    quantiles = {
        "p50": times.p50_seconds,
        "p95": times.p95_seconds,
        "p99": times.p99_seconds,
        "longest": times.max_seconds,
    }
    return ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in quantiles.items())
