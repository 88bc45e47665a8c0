"""A real Prometheus scrapes `iostall watch`, and `iostall import` reads it back."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from iostall.errors import IostallError
from iostall.importers.importing import import_sources
from iostall.importers.options import Options
from tests.support.importing import named, noted, recorded, series
from tests.support.running import IOSTALL, iostall, wait_for


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def running(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def server():
    if not shutil.which("prometheus"):
        (pytest.fail if os.environ.get("IOSTALL_REQUIRE_LAB") else pytest.skip)("prometheus is not installed")
    exporter, address = free_address(), free_address()
    scrapes = {"job_name": "iostall", "scrape_interval": "1s", "static_configs": [{"targets": [exporter]}]}
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [scrapes]}))
    with (
        running(
            [
                "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                f"--web.listen-address={address}",
            ]
        ),
        running([*IOSTALL, "watch", "--listen", exporter]),
    ):
        yield f"http://{address}"


def ask(url, *queries, **options):
    return import_sources([url], None, Options(queries=list(queries), **options)).files[0]


def has_rates(url):
    with contextlib.suppress(IostallError):
        return any(one.count >= 2 for one in named(ask(url), "cpu_busy_fraction"))


def test_import_reads_back_what_prometheus_scraped(server):
    wait_for(lambda: has_rates(server))
    result = iostall("import", server.replace("://", "://kim:secret@"), "--since", "5min", "-o", "rec", "--json")
    assert result.returncode == 0, result.stderr
    values = {one["name"]: one for one in json.loads(result.stdout)["files"][0]["series"]}
    assert values["iostall_cpu_cores"]["mean"] == os.cpu_count()
    (busy,) = recorded("cpu_busy_fraction")
    assert len(busy) == values["cpu_busy_fraction"]["count"] >= 2
    assert all(0 <= level <= 1 for level in busy.values())
    assert "secret" not in result.stdout + "".join(path.read_text() for path in Path("rec").glob("*/*.json*"))

    period = {"since_unix_seconds": time.time() - 60, "interval_seconds": 1}
    file = ask(server, "target_queue_requests=3 * iostall_cpu_cores", 'absent_metric{a="}"}', **period)
    assert series(file, "target_queue_requests").mean == 3 * os.cpu_count()
    assert noted(file, "nothing for absent_metric")
    for url, query, words in [
        (server, "sum(", "refused the query"),
        (server, "target_queue_requests=iostall_cpu_idle_seconds_total", "is a counter"),
        (f"{server}/graph", "up", "give the server's address"),
    ]:
        with pytest.raises(IostallError, match=words):
            ask(url, query)


def test_a_server_that_is_not_there():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # it takes no connection, and nobody else can have its port
        with pytest.raises(IostallError, match=r"^http://127.0.0.1:\d+: cannot query it.*refused"):
            ask(f"http://kim:secret@127.0.0.1:{held.getsockname()[1]}")
