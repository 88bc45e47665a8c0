"""The host sampler, on a made-up /proc."""

import os
import time
from pathlib import Path

import pytest

from iostall.collect.cpus import cpu_limits
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.recorder.manifest import describe_run
from iostall.recording.reader import Part
from iostall.recording.writer import PartWriter
from iostall.signals.counters import HostCounters
from tests.support.hosts import ALWAYS, write


def record(name, texts):
    """Samples a /proc that has only one file."""
    writer = PartWriter.create(Path("rec"), describe_run([], {}))
    sampler = HostSampler(writer, host_sources(Path("proc"), Path("sys")))
    for text in texts:
        write("proc", {name: text})
        sampler.sample()
    writer.flush()
    part = Part(writer.path)
    return part, HostCounters(part, time.time())


def disk(reads, read_ms=0):
    return f"8 0 sda {reads} 0 0 {read_ms} 0 0 0 0 0 0 0\n7 0 loop0{' 0' * 11}\n"


def test_missing_is_not_zero():
    part, _ = record("diskstats", [disk(1), "garbage", disk(2)])
    outcomes = [(source["name"], source["status"]) for source in part.records("source")]
    assert [status for name, status in outcomes if name == "disks"] == ["collected", "failed", "collected"]
    assert {status for name, status in outcomes if name != "disks"} == {"unavailable"}


@pytest.mark.parametrize(
    ("texts", "column", "total"),
    [
        ([disk(2**60), disk(2**60 + 3)], "reads", 3),
        ([disk(100), disk(110), disk(5), disk(7)], "reads", 12),  # reset
        ([disk(100), disk(110), "", disk(9000), disk(9001)], "reads", 11),  # gone and back
        ([disk(1, 2**32 - 10), disk(2, 20)], "read_ms", 30),  # wrapped
        ([disk(0), disk(0), disk(4)], "reads", 4),
        ([disk(9, 2**32 - 10), disk(1, 20), disk(2, 25)], "read_ms", 5),  # reset, which looks like a wrap
        ([disk(900), disk(0), disk(0), disk(901), disk(903)], "reads", 2),  # read as 0 for a while
    ],
)
def test_counters_never_spike(texts, column, total):
    assert record("diskstats", texts)[1].total("disks", column, ALWAYS) == total


def test_what_is_idle_costs_no_rows():
    part, counters = record("diskstats", [disk(5)] * 50 + [disk(6)])
    assert part.rows("disks")["reads"].tolist() == [5, 5, 6]
    assert [entity.name for entity in counters.entities("disks")] == ["sda"]


def test_nfs_mounts_are_sampled(samples):
    text = (samples / "mountstats/v4_tcp_and_v3_udp.txt").read_text()
    _, counters = record("self/mountstats", [text, text.replace("READ: 1298 1298", "READ: 1300 1305", 1)])
    read = next(e for e in counters.entities("nfs") if (e.name, e.about["operation"]) == ("/mnt/nfs/test", "READ"))
    assert (read.total("operations", ALWAYS), read.total("transmissions", ALWAYS)) == (2, 7)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/cpu.max": "150000 100000", "job/task/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "75000", "cpu,cpuacct/job/cpu.cfs_period_us": "50000"},
        ),
    ],
)
def test_cpu_quota(membership, files):
    write("proc", {f"{os.getpid()}/cgroup": membership})
    write("sys/fs/cgroup", files)
    assert cpu_limits(Path("proc"), Path("sys"), os.getpid())["quota"] == 1.5
