"""The host sampler beside a real job."""

import time
from pathlib import Path

import pytest

from iostall.collect.host.sampler import host_sources
from iostall.recording.reader import open_parts
from iostall.signals.counters import HostCounters
from tests.support.hosts import ALWAYS
from tests.support.running import python, trace


def test_a_live_run_has_every_source_and_the_jobs_own_io():
    trace(
        python(
            "import iostall, time\niostall.step(); time.sleep(1.5)\nopen('/dev/zero', 'rb').read(50_000_000); "
            "time.sleep(1.5)"
        )
    )
    (part,), _ = open_parts([Path("rec")])
    statuses = {source["name"]: source["status"] for source in part.records("source")}
    assert statuses.keys() >= {"disks", "pressure", "cpu", "memory", "interfaces", "tcp", "processes"}
    every = {source.table for source in host_sources(Path("/proc"), Path("/sys"))}
    assert statuses.keys() | {absent["name"] for absent in part.records("absent")} == every | {"processes"}
    assert "failed" not in statuses.values()
    (rank,) = (e for e in HostCounters(part, time.time()).entities("processes") if e.about["group"] == "rank")
    assert rank.total("rchar", ALWAYS) == pytest.approx(50e6, rel=0.02)
