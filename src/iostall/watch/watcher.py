"""Samples a node and the threads of a target, as the recorder of `iostall run` does, but from outside."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iostall.collect.host.process_io import ProcessIo
from iostall.collect.host.reader import Reading
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.collect.mounts import Mounts
from iostall.collect.processes import ProcessTree
from iostall.collect.threads.sampler import ThreadSampler
from iostall.recorder.manifest import describe_run
from iostall.recorder.sampling import Sampling
from iostall.recording.writer import PartWriter
from iostall.watch.targets import Target

Files = dict[str, list[bytes]]  # what a PartWriter's ``take`` gives
PROC = Path("/proc")
SYS = Path("/sys")
TICK_SECONDS = 1.0
_HUNG_SECONDS = 5.0
# Sampling windows are short at first, so that a short watch has enough of them. Later ones still fit in a tick.
_FINE_SECONDS = 0.25
_FINE_FOR_SECONDS = 120
_COARSE_SECONDS = 0.8
_LAST_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Tick:
    files: Files  # what was appended to the part since the previous tick
    readings: list[Reading]  # the latest of each source; the first tick also has the initial readings, before those
    cpu_ns: dict[int, int]  # by pid, for each of the target's processes, without its children's time
    sampled_seconds: float  # the time that the new rows of the threads table cover


class Watcher:
    """Samples into memory, and hands the data over in ticks. It writes no file."""

    def __init__(self, target: Target) -> None:
        self.manifest: dict[str, Any] = describe_run(["iostall", "watch", *target.options], {})
        self.manifest |= {"job": target.job, "watched": target.name}
        self._target = target
        self._writer = PartWriter(Path())
        self._started = time.monotonic()
        self._tree = ProcessTree(PROC, None, target.adopts)
        self._tree.ignore([os.getpid()])
        mounts = Mounts(self._writer, PROC, SYS)
        self._threads = ThreadSampler(
            self._writer, self._tree, None, mounts, PROC, hung_seconds=_HUNG_SECONDS, on_hang=lambda hang: None
        )
        self._sampled_ns = self._threads.window_start_ns
        processes = ProcessIo(PROC, self._tree, lambda process: 0, mounts, self._writer)
        host = HostSampler(self._writer, [*host_sources(PROC, SYS), processes])
        self._sampling = Sampling(self._writer, self._threads, host, self._window_seconds)
        self._writer.declare("ticks", (("time_ns", "i8"),))
        for text in target.limits:
            self._writer.note("limit", text=text)

    def follow(self, duration_seconds: float, stop: threading.Event) -> Iterator[Tick]:
        """Yields a tick every second, until the time is up, the target has ended or ``stop`` is set."""
        self._sampling.start()
        deadline = time.monotonic() + duration_seconds
        has_seen_any = False
        try:
            while not stop.wait(min(TICK_SECONDS, max(0, deadline - time.monotonic()))):
                has_seen_any |= bool(self._tree.job)
                if time.monotonic() >= deadline or self._target.has_ended():
                    break
                yield self._take()
        finally:
            self._sampling.stop(_LAST_SAMPLE_SECONDS)
        if not (has_seen_any or self._tree.job or self._target.limits):
            self._writer.note("limit", text=f"no process of {self._target.name} was seen")
        self._writer.note("end")
        yield self._take()

    def _take(self) -> Tick:
        self._writer.add("ticks", time.monotonic_ns())
        before_ns = self._sampled_ns
        self._sampled_ns = self._threads.window_start_ns
        first, self._sampling.first_readings = self._sampling.first_readings, []
        readings = [*first, *self._sampling.readings]
        return Tick(self._writer.take(), readings, dict(self._cpu_times()), (self._sampled_ns - before_ns) / 1e9)

    def _cpu_times(self) -> Iterator[tuple[int, int]]:
        for pid in list(self._tree.job):
            with contextlib.suppress(OSError):  # it has ended
                yield pid, time.clock_gettime_ns(~pid << 3 | 2)  # as clock_getcpuclockid makes it

    def _window_seconds(self) -> float:
        return _FINE_SECONDS if time.monotonic() - self._started < _FINE_FOR_SECONDS else _COARSE_SECONDS
