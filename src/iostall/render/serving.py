"""A server's requests in words, for the terminal and the page."""

from iostall.diagnose.report import Serving
from iostall.render.quantiles import describe_quantiles
from iostall.units import format_share, plural

_NOTICEABLE_FRACTION = 0.01
_MOST_MOUNTS = 3


def describe_latency(serving: Serving) -> str:
    failed = f"; {serving.failed:,} failed" if serving.failed else ""
    return f"{serving.requests:,}, {describe_quantiles(serving)}{failed}"


def describe_tail(serving: Serving) -> str:
    mounts = [mount for mount in serving.mounts[:_MOST_MOUNTS] if mount.slow_fraction >= _NOTICEABLE_FRACTION]
    shares = ", ".join(f"{format_share(mount.slow_fraction)} on {mount.mount}" for mount in mounts)
    slow = plural(serving.slow_requests, "request")
    return f"{slow} from the p95 up; of their time, {shares or 'under 1% on any mount'}"
