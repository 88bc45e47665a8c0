"""The samplers' threads. Each has its own, because a read of /proc can wait for a process that is stuck."""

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
        self._writer, self._threads, self._host, self._window_seconds = writer, threads, host, window_seconds
        self._stop = threading.Event()
        self._running: list[threading.Thread] = []

    def start(self) -> None:
        """Only once a job has been started, or it would inherit the limit on open files."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # each thread's files are held open
        for name, loop in (("threads", self._sample_threads), ("host", self._sample_host)):
            thread = threading.Thread(target=self._run, args=(loop, name), daemon=True)
            thread.start()
            self._running.append(thread)

    def stop(self, patience_seconds: float) -> None:
        """Waits that long for each one's last sample."""
        self._stop.set()
        for thread in self._running:
            thread.join(patience_seconds)

    def _run(self, loop: Callable[[], None], name: str) -> None:
        try:
            loop()
        except Exception as error:
            self._writer.note("limit", text=f"the {name} sampler failed: {error!r}")
            warn(f"the {name} sampler failed, and the job goes on without it: {error!r}")

    def _sample_threads(self) -> None:
        self._threads.run(self._stop, self._window_seconds)

    def _sample_host(self) -> None:
        self.first_readings = self.readings = self._host.sample()
        while not self._stop.wait(self._window_seconds()):
            self.readings = self._host.sample()
        self._host.sample()
        self._host.close()
