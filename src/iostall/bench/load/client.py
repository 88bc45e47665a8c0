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


class Worker:
    """One thread of a client, with its buffer and its latency histogram."""

    def __init__(self, client: "Client", request_bytes: int) -> None:
        self.client = client
        self.random = random.Random()
        self.buffer = memoryview(mmap.mmap(-1, aligned(request_bytes), mmap.MAP_PRIVATE))
        # The count and the bytes of the requests, by window, operation and latency bucket.
        self.histogram: dict[tuple[int, int, int], list[int]] = {}
        self.path = ""  # of the request in flight
        self.operation = 0
        self.since_ns = 0  # when the request in flight began, or 0 if there is none
        self.last_ns = 0  # when the last request ended
        self.cached_bytes = 0
        self._start_ns = client.limits.start_ns
        self._abort_ns = (client.limits.abort_seconds or math.inf) * 1e9
        self._words: np.ndarray[tuple[int, ...], np.dtype[np.uint64]] | None = None

    def fresh_data(self, size_bytes: int) -> memoryview:
        """Random bytes, shifted by a new key each time, so that storage can neither compress nor deduplicate them."""
        if self._words is None:
            self._words = np.frombuffer(self.buffer, np.uint64)
            self._words[:] = np.random.SFC64().random_raw(len(self._words))
        self._words[: -(-size_bytes // 8)] += np.uint64(self.random.getrandbits(64))
        return self.buffer[:size_bytes]

    def wait_for_turn(self, size_bytes: int) -> bool:
        """Wait until the rate limits allow a request. Returns False once the client is to stop."""
        client = self.client
        if client.pacer.is_limited and client.stopping.wait(client.pacer.delay_seconds(size_bytes)):
            return False
        return not client.stopping.is_set()

    def begin(self, operation: int, path: str) -> None:
        self.path = path
        self.operation = operation
        self.since_ns = monotonic_ns()

    def end(self, size_bytes: int = 0) -> None:
        now = monotonic_ns()
        self.last_ns = now
        took_ns = now - self.since_ns
        self.since_ns = 0
        key = (
            (now - self._start_ns) // LOAD_WINDOW_NS,
            self.operation,
            int(math.log2(took_ns + 1) * BUCKETS_PER_OCTAVE),
        )
        if entry := self.histogram.get(key):
            entry[0] += 1
            entry[1] += size_bytes
        else:
            self.histogram[key] = [1, size_bytes]
        if took_ns > self._abort_ns:
            self.check(took_ns / 1e9)

    def check(self, seconds: float) -> None:
        limits = self.client.limits
        # A sync waits for all that went before it, so it is no measure of latency.
        if limits.abort_seconds and seconds > limits.abort_seconds and self.operation != Operation.SYNC:
            limit = format_duration(limits.abort_seconds)
            raise StoppedError(f"a request for {self.path} took more than {limit} (safety.abort_latency)", "latency")
        if seconds > limits.timeout_seconds:
            raise StoppedError(
                f"a request for {self.path} has hung for {format_duration(limits.timeout_seconds)} (safety.timeout)"
            )


class Client:
    def __init__(self, channel: Channel, limits: ClientLimits) -> None:
        self.limits = limits
        self._channel = channel
        self.pacer = Pacer(limits.bytes_per_second, limits.requests_per_second)
        self.stopping = threading.Event()

    def run(self, routines: list[Callable[[Worker], None]], request_bytes: int) -> Message:
        workers = [Worker(self, request_bytes) for _ in routines]
        errors: list[Exception] = []

        def work(routine: Callable[[Worker], None], worker: Worker) -> None:
            try:
                routine(worker)
            except Exception as error:
                if isinstance(error, OSError):
                    error.filename = error.filename or worker.path
                errors.append(error)

        threads = [
            threading.Thread(target=work, args=pair, daemon=True) for pair in zip(routines, workers, strict=True)
        ]
        started_ns = monotonic_ns()
        cpu_seconds = time.process_time()
        device_bytes_before = _device_read_bytes()
        end_ns = started_ns + (self.limits.seconds or math.inf) * 1e9
        for thread in threads:
            thread.start()
        while threads := [thread for thread in threads if thread.is_alive()]:
            wait_seconds = _WATCH_SECONDS
            if not self.stopping.is_set():
                wait_seconds = min(wait_seconds, max(0, end_ns - monotonic_ns()) / 1e9)
            threads[0].join(wait_seconds)
            if errors:
                break
            if self._channel.receive() or monotonic_ns() >= end_ns:
                self.stopping.set()
            for worker in workers:
                if since_ns := worker.since_ns:
                    worker.check((monotonic_ns() - since_ns) / 1e9)
        if errors:
            raise errors[0]
        device_bytes_after = _device_read_bytes()
        device_bytes = None
        if device_bytes_before is not None and device_bytes_after is not None:
            device_bytes = device_bytes_after - device_bytes_before
        return {
            "rows": [[*key, *entry] for worker in workers for key, entry in worker.histogram.items()],
            "seconds": (max([started_ns, *(worker.last_ns for worker in workers)]) - started_ns) / 1e9,
            "cpu_seconds": time.process_time() - cpu_seconds,
            "cached_bytes": sum(worker.cached_bytes for worker in workers),
            "device_bytes": device_bytes,
        }


def _device_read_bytes() -> int | None:
    words = read_optional("/proc/self/io").split()
    return int(words[words.index("read_bytes:") + 1]) if "read_bytes:" in words else None
