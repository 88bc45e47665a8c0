"""One storage client: a thread for each request in flight, and a watchdog that never touches the storage."""

import math
import mmap
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns

import numpy as np

from iostall.pacing.pacer import Pacer
from iostall.recording.schema import BUCKETS_PER_OCTAVE, LOAD_WINDOW_NS, Operation
from iostall.system.channel import Channel, Message, StoppedError
from iostall.system.durable import ALIGNMENT_BYTES
from iostall.system.procfs import read_optional
from iostall.units import format_duration

_WATCH_SECONDS = 0.05


def aligned(size_bytes: float) -> int:
    return max(1, math.ceil(size_bytes / ALIGNMENT_BYTES)) * ALIGNMENT_BYTES


@dataclass(frozen=True, kw_only=True)
class ClientLimits:
    """The limits of one client."""

    start_ns: int  # of the trial
    seconds: float | None  # else until it is done or told to stop
    bytes_per_second: float | None
    requests_per_second: float | None
    abort_seconds: float | None
    timeout_seconds: float


class Lane:
    """One thread's buffer and tally."""

    def __init__(self, client: "Client", request_bytes: int) -> None:
        self.client, self.random = client, random.Random()
        self.buffer = memoryview(mmap.mmap(-1, aligned(request_bytes), mmap.MAP_PRIVATE))
        self.tally: dict[tuple[int, int, int], list[int]] = {}  # by window, operation and bucket: count and bytes
        self.path, self.operation = "", 0  # of the request in flight
        self.since_ns = self.last_ns = self.cached_bytes = 0
        self._start_ns = client.terms.start_ns
        self._abort_ns = (client.terms.abort_seconds or math.inf) * 1e9
        self._words: np.ndarray[tuple[int, ...], np.dtype[np.uint64]] | None = None

    def fresh_data(self, size_bytes: int) -> memoryview:
        """Random bytes, shifted by a new key each time, so that storage can neither compress nor deduplicate them."""
        if self._words is None:
            self._words = np.frombuffer(self.buffer, np.uint64)
            self._words[:] = np.random.SFC64().random_raw(len(self._words))
        self._words[: -(-size_bytes // 8)] += np.uint64(self.random.getrandbits(64))
        return self.buffer[:size_bytes]

    def may_go(self, size_bytes: int) -> bool:
        """Waits for its turn. False once the client is to stop."""
        client = self.client
        if client.pacer.is_limited and client.stopping.wait(client.pacer.delay_seconds(size_bytes)):
            return False
        return not client.stopping.is_set()

    def begin(self, operation: int, path: str) -> None:
        self.path, self.operation = path, operation
        self.since_ns = monotonic_ns()

    def end(self, size_bytes: int = 0) -> None:
        self.last_ns = now = monotonic_ns()
        took_ns, self.since_ns = now - self.since_ns, 0
        key = (
            (now - self._start_ns) // LOAD_WINDOW_NS,
            self.operation,
            int(math.log2(took_ns + 1) * BUCKETS_PER_OCTAVE),
        )
        if entry := self.tally.get(key):
            entry[0] += 1
            entry[1] += size_bytes
        else:
            self.tally[key] = [1, size_bytes]
        if took_ns > self._abort_ns:
            self.check(took_ns / 1e9)

    def check(self, seconds: float) -> None:
        terms = self.client.terms
        # A sync waits for all that went before it, so it is no measure of latency.
        if terms.abort_seconds and seconds > terms.abort_seconds and self.operation != Operation.SYNC:
            limit = format_duration(terms.abort_seconds)
            raise StoppedError(f"a request for {self.path} took more than {limit} (safety.abort_latency)", "latency")
        if seconds > terms.timeout_seconds:
            raise StoppedError(
                f"a request for {self.path} has hung for {format_duration(terms.timeout_seconds)} (safety.timeout)"
            )


class Client:
    def __init__(self, channel: Channel, terms: ClientLimits) -> None:
        self.terms, self._channel = terms, channel
        self.pacer = Pacer(terms.bytes_per_second, terms.requests_per_second)
        self.stopping = threading.Event()

    def run(self, bodies: list[Callable[[Lane], None]], request_bytes: int) -> Message:
        lanes, errors = [Lane(self, request_bytes) for _ in bodies], list[Exception]()

        def work(body: Callable[[Lane], None], lane: Lane) -> None:
            try:
                body(lane)
            except Exception as error:
                if isinstance(error, OSError):
                    error.filename = error.filename or lane.path
                errors.append(error)

        threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in zip(bodies, lanes, strict=True)]
        started_ns, cpu_seconds, fetched = monotonic_ns(), time.process_time(), _device_read_bytes()
        end_ns = started_ns + (self.terms.seconds or math.inf) * 1e9
        for thread in threads:
            thread.start()
        while threads := [thread for thread in threads if thread.is_alive()]:
            threads[0].join(
                _WATCH_SECONDS if self.stopping.is_set() else min(_WATCH_SECONDS, max(0, end_ns - monotonic_ns()) / 1e9)
            )
            if errors:
                break
            if self._channel.receive() or monotonic_ns() >= end_ns:
                self.stopping.set()
            for lane in lanes:
                if since_ns := lane.since_ns:
                    lane.check((monotonic_ns() - since_ns) / 1e9)
        if errors:
            raise errors[0]
        after = _device_read_bytes()
        return {
            "rows": [[*key, *entry] for lane in lanes for key, entry in lane.tally.items()],
            "seconds": (max([started_ns, *(lane.last_ns for lane in lanes)]) - started_ns) / 1e9,
            "cpu_seconds": time.process_time() - cpu_seconds,
            "cached_bytes": sum(lane.cached_bytes for lane in lanes),
            "device_bytes": None if fetched is None or after is None else after - fetched,
        }


def _device_read_bytes() -> int | None:
    words = read_optional("/proc/self/io").split()
    return int(words[words.index("read_bytes:") + 1]) if "read_bytes:" in words else None
