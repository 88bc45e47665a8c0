"""Watches what this node receives, a thousand times a second, while a flush might use the gaps.

Collectives receive as much as they send, and a flush hardly receives. So these counters show the job's bursts as
they are on the wire, however far its host runs ahead of the GPU, and in any framework.
"""

import threading
import time
from pathlib import Path
from typing import Any

from iostall.collect.procfs import KernelFile
from iostall.pacing.gaps import Gaps

_SAMPLE_SECONDS, _LINGER_SECONDS = 0.001, 2.0
_BUSY = 0.1  # of the link's speed. The acknowledgements of a flush stay far below
_UNKNOWN_LINK_BYTES_PER_SECOND = 125e6


class Wire:
    def __init__(self, links: list[dict[str, Any]], sys: Path = Path("/sys")) -> None:
        self._gaps, self._wanted = Gaps(), 0.0
        self._counters = [_counter(sys, link) for link in links]
        self._thread: threading.Thread | None = None

    def gaps(self) -> Gaps:
        """Sampling goes on for as long as someone keeps asking."""
        self._wanted = time.monotonic()
        if self._counters and not (self._thread and self._thread.is_alive()):
            self._gaps.resume()
            self._thread = threading.Thread(target=self._watch, name="wire", daemon=True)
            self._thread.start()
        return self._gaps

    def _watch(self) -> None:
        try:
            then, before = time.monotonic(), self._read()
            while then - self._wanted < _LINGER_SECONDS:
                time.sleep(_SAMPLE_SECONDS)
                now, after = time.monotonic(), self._read()
                if max(one - other for one, other in zip(after, before, strict=True)) > _BUSY * (now - then):
                    self._gaps.saw_traffic(now)
                then, before = now, after
        except (OSError, ValueError):  # a link has gone: no gaps from here on
            self._counters = []

    def _read(self) -> list[float]:
        """In seconds of each link's capacity."""
        return [int(file.head(32)) * seconds for file, seconds in self._counters]


def _counter(sys: Path, link: dict[str, Any]) -> tuple[KernelFile, float]:
    device, _, port = link["name"].partition("/")
    seconds_per_byte = 1 / (link["bytes_per_second"] or _UNKNOWN_LINK_BYTES_PER_SECOND)
    if port:  # RDMA counts words
        return KernelFile(sys / f"class/infiniband/{device}/ports/{port}/counters/port_rcv_data"), 4 * seconds_per_byte
    return KernelFile(sys / f"class/net/{device}/statistics/rx_bytes"), seconds_per_byte
