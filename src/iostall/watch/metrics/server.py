"""Serves the metrics over HTTP. Only the latest reading of anything is kept, so nothing grows."""

import re
import socket
import socketserver
import threading
from collections.abc import Iterable
from pathlib import Path

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from iostall import __version__
from iostall.collect.host.reader import HostReader
from iostall.collect.host.sampler import host_sources
from iostall.errors import IostallError
from iostall.watch.metrics.agents import read_agents
from iostall.watch.metrics.hosts import host_samples
from iostall.watch.metrics.poller import Poller
from iostall.watch.metrics.samples import Family, Sample, as_metrics
from iostall.watch.metrics.spools import TracedJobs

_FRESH_SECONDS = 1.0
_CLIENT_SECONDS = 10.0
_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]/]*)):)?(?P<port>[0-9]{1,5})")

BUILD = Family("build_info", "Always 1, with iostall's release")


class Exporter(Collector):
    def __init__(self, proc: Path, sys: Path) -> None:
        self._host = HostReader(host_sources(proc, sys))
        self._pollers = [
            Poller("jobs", TracedJobs(proc).read, rest_seconds=0, good_for_seconds=30),
            Poller("checkpoints", read_agents, rest_seconds=10, good_for_seconds=180),
        ]
        self._lock = threading.Lock()  # scrapes take turns
        self._watched: list[Sample] = []

    def keep_fresh(self, stop: threading.Event) -> None:
        """Reads the host every second. A scrape does not wait for a slow source, and takes its previous reading."""
        self._host.read()
        while not stop.wait(_FRESH_SECONDS):
            self._host.read()

    def show_watched(self, samples: Iterable[Sample]) -> None:
        self._watched = list(samples)

    def collect(self) -> list[Metric]:
        samples = [BUILD.of(1, version=__version__), *self._watched]
        with self._lock:
            for poller in self._pollers:
                poller.wake()
            samples += (sample for reading in self._host.read() for sample in host_samples(reading))
            samples += (sample for poller in self._pollers for sample in poller.samples())
        return as_metrics(samples)


class MetricsServer:
    """Binds its port at once, and starts no thread before ``start``."""

    def __init__(self, address: str, proc: Path, sys: Path) -> None:
        self.exporter = Exporter(proc, sys)
        registry = CollectorRegistry()
        registry.register(self.exporter)
        ProcessCollector(registry=registry)
        self._server = _listen(address, registry)
        host, port = self._server.socket.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{port}/metrics"
        self._stop: threading.Event | None = None

    def start(self) -> None:
        self._stop = threading.Event()
        threading.Thread(target=self.exporter.keep_fresh, args=(self._stop,), daemon=True).start()
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        if self._stop:
            self._stop.set()
            self._server.shutdown()
        self._server.server_close()


def parse_address(text: str) -> tuple[str, int]:
    """The host defaults to loopback, because the metrics name users and paths and there is no authentication."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"]) > 65535:
        raise IostallError(f"--listen {text!r} is not an address; write it like 9747, 0.0.0.0:9747 or [::1]:9747")
    return match["ipv6"] or match["host"] or "127.0.0.1", int(match["port"])


def _listen(text: str, registry: CollectorRegistry) -> socketserver.TCPServer:
    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = True
        daemon_threads = True

        def handle_error(self, *_: object) -> None:
            """Prints no traceback when a client disconnects."""

    handler = MetricsHandler.factory(registry)
    handler.timeout = _CLIENT_SECONDS  # type: ignore[attr-defined]
    try:
        found = socket.getaddrinfo(*parse_address(text), type=socket.SOCK_STREAM)
        Server.address_family, *_, address = min(found, key=lambda entry: entry[0])
        return Server(address, handler)  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        raise IostallError(f"cannot listen on {text}: {getattr(error, 'strerror', None) or error}") from None
