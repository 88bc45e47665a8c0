"""Sources that hang, fail, are slow or come and go, and the signals that are left of them."""

import threading
import time
from pathlib import Path

import pytest

from iostall.collect.host.disks import Disks
from iostall.collect.host.nics import Nics
from iostall.collect.host.reader import HostReader
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.collect.host.source import Source, measures
from iostall.diagnose import gaps
from iostall.recorder.manifest import describe_run
from iostall.recording.reader import Part
from iostall.recording.writer import PartWriter
from iostall.signals.live import live_signals
from tests.support import synthetic
from tests.support.hosts import PROC, SYS, Recording, values, write


class Ticking(Source):
    """Counts 1,000 a second, and hangs while its gate is shut."""

    columns = ("out_segments",)

    def __init__(self, table, period_seconds=0.0):
        self.table, self.period_seconds, self.calls = table, period_seconds, 0
        self.gates = {"read": threading.Event(), "describe": threading.Event()}
        for gate in self.gates.values():
            gate.set()

    def read(self):
        self.calls += 1
        count = time.monotonic_ns() // 10**6
        self.gates["read"].wait()
        return {"all": (count,)}

    def describe(self, key):
        self.gates["describe"].wait()
        return {"name": key}


def until(sample, condition):
    deadline = time.monotonic() + 60
    while not condition(readings := {reading.source.table: reading for reading in sample()}):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return readings


def has(table, status):
    return lambda readings: table in readings and readings[table].status == status


@pytest.mark.parametrize("period_seconds", [0, 0.01])
def test_a_source_that_hangs_leaves_a_gap_and_stops_no_other(period_seconds):
    hanging, other = sources = [Ticking("tcp", period_seconds), Ticking("other")]
    writer = PartWriter.create(Path("rec"), describe_run([], {}))
    sampler = HostSampler(writer, sources, HostReader(sources, late_seconds=0.05, deadline_seconds=0.2))
    until(sampler.sample, lambda _: hanging.calls > 3)
    hanging.gates["read"].clear()
    assert until(sampler.sample, has("tcp", "failed"))["tcp"].reason == "no answer within 200 ms"
    calls, others, hung = hanging.calls, other.calls, time.time()
    until(sampler.sample, lambda _: other.calls > others + 3)
    assert hanging.calls <= calls + 1  # threads do not pile up behind it
    hanging.gates["read"].set()
    until(sampler.sample, lambda _: hanging.calls > calls + 4)
    sampler.close()
    writer.flush()
    (signal,) = live_signals(Part(writer.path), hung)
    assert signal.intervals.start.min() < 0 < signal.intervals.end.max()
    assert not ((signal.intervals.start < 0) & (signal.intervals.end > 0)).any()
    assert signal.values.max() < 3000


def test_a_description_that_hangs_stops_no_other():
    hanging, other = Ticking("hanging"), Ticking("other")
    hanging.gates["describe"].clear()
    reader = HostReader([hanging, other], late_seconds=0.05, deadline_seconds=0.1)
    until(reader.read, lambda readings: has("hanging", "failed")(readings) and has("other", "collected")(readings))
    hanging.gates["describe"].set()
    assert until(reader.read, has("hanging", "collected"))["hanging"].about == {"all": {"name": "all"}}


def test_a_slow_source_keeps_its_own_beat():
    slow, quick = Ticking("slow", 3600), Ticking("quick")
    reader = HostReader([slow, quick], late_seconds=60)
    assert len({reader.read()[0] for _ in range(5)}) == 1
    assert (slow.calls, quick.calls) == (1, 5)


def test_what_a_host_lacks_is_no_gap():
    write(PROC, {"self/mountstats": "device rootfs mounted on / with fstype rootfs\n"})
    every = host_sources(PROC, SYS)
    sources = every[[source.table for source in every].index("nics") :]
    writer = PartWriter.create(Path("rec"), describe_run([], {}))
    HostSampler(writer, sources, HostReader(sources, late_seconds=60)).sample()
    writer.flush()
    part = Part(writer.path)
    assert [record["name"] for record in part.records("absent")] == [source.table for source in sources]
    assert not [gap for gap in gaps.of_parts([part], on_storage=True) if "counters" in gap]


def test_measures_are_in_base_units():
    found = {one.name: one[1:] for one in measures(Disks(PROC, SYS), {}, (4, None, 2, 1500, 0, 0, 0, 0, 7, 0, 0))}
    assert [found.get(name) for name in ("read_bytes", "read_seconds", "in_flight", "reads_merged")] == [
        (1024, False),
        (1.5, False),
        (7, True),
        None,
    ]
    assert list(measures(Nics(SYS), {"counter": "pause_us"}, (2_000_000, 1))) == [("pause_seconds", 2, False)]


def disk(reads, read_ms):
    return {"diskstats": f"259 0 nvme0n1 {reads} 0 {8 * reads} {read_ms} 0 0 0 0 0 {read_ms // 4} {read_ms}\n"}


def test_disk_signals_have_gaps_for_resets_and_absences():
    write(SYS, {"dev/block/259:0/queue/rotational": 0})
    recording = Recording(Disks(PROC, SYS))
    for files in (disk(500, 0), disk(600, 400), disk(5, 0), disk(5, 0), {"diskstats": ""}, disk(10**6, 0)):
        recording.sample(PROC, files)
    signals = recording.sample(PROC, disk(10**6 + 10, 20)).signals()
    (reads,) = (signal for signal in signals if signal.name == "disk_reads_per_second")
    assert reads.labels == {"device": "nvme0n1", "medium": "flash"}
    assert (reads.intervals.start.round().tolist(), reads.values.tolist()) == ([1, 3, 6], [100, 0, 10])
    assert values(signals, "disk_read_bytes_per_second") == [409600, 0, 40960]
    assert values(signals, "disk_read_await_seconds") == [0.004, 0.002]
    assert values(signals, "disk_write_await_seconds") is None


def test_tables_without_optional_labels_give_signals():
    part = synthetic.FakePart(Path("rec"))
    part.seconds = 2
    part.counters("nics", {"name": "eth0", "counter": "pause_us"}, value=100_000, statistics=0)
    part.counters("nfs", {"name": "/data", "operation": "READ"}, operations=10, rtt_ms=50)
    signals = live_signals(Part(part.finish()), 0)
    assert values(signals, "link_paused_fraction", interface="eth0") == [0.1, 0.1]
    assert values(signals, "nfs_round_trip_seconds", mount="/data", operation="read") == [0.005, 0.005]
