"""Runs each sampler on its own thread, because a read of /proc can block on a process that is stuck."""

import resource
import threading
from collections.abc import Callable

from iostall.collect.host.reader import Reading
from iostall.collect.host.sampler import HostSampler
from iostall.collect.threads.sampler import ThreadSampler
from iostall.recording.writer import PartWriter
from iostall.system.children import warn


class Sampling:
    def __init__(
        self, writer: PartWriter, threads: ThreadSampler, host: HostSampler, window_seconds: Callable[[], float]
    ) -> None:
        self.first_readings: list[Reading] = []
        self.readings: list[Reading] = []  # the latest of each source
        self._writer = writer
        self._threads = threads
        self._host = host
        self._window_seconds = window_seconds
        self._stop = threading.Event()
        self._running: list[threading.Thread] = []

    def start(self) -> None:
        """Call it only after the job has started, or the job would inherit the raised limit on open files."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # each thread's files are held open
        for name, loop in (("threads", self._sample_threads), ("host", self._sample_host)):
            thread = threading.Thread(target=self._run, args=(loop, name), daemon=True)
            thread.start()
            self._running.append(thread)

    def stop(self, timeout_seconds: float) -> None:
        """Waits up to the timeout for each sampler's last sample."""
        self._stop.set()
        for thread in self._running:
            thread.join(timeout_seconds)

    def _run(self, loop: Callable[[], None], name: str) -> None:
        try:
            loop()
        except Exception as error:
            self._writer.note("limit", text=f"the {name} sampler failed: {error!r}")
            warn(f"the {name} sampler failed, and the job goes on without it: {error!r}")

    def _sample_threads(self) -> None:
        self._threads.run(self._stop, self._window_seconds)

    def _sample_host(self) -> None:
        readings = self._host.sample()
        self.first_readings = readings
        self.readings = readings
        while not self._stop.wait(self._window_seconds()):
            self.readings = self._host.sample()
        self._host.sample()
        self._host.close()
