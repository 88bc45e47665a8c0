"""The figures that the matrix takes from a host's signals."""

from pathlib import Path

import numpy as np

from iostall.analysis.arrays import Intervals
from iostall.bench.matrix.hosts import HostReadings, count_host, host_figures
from iostall.recording.reader import Part
from tests.support.synthetic import FakePart


def test_a_drop_that_the_driver_and_the_kernel_both_count_is_one_drop():
    fake = FakePart(Path("rec"))
    fake.seconds = 2
    fake.counters("interfaces", {"name": "eth0"}, rx_bytes=1e6, tx_bytes=0, rx_drops=5, tx_drops=0)
    fake.counters("nics", {"name": "eth0", "counter": "discards", "direction": "rx"}, value=5)
    fake.counters("nics", {"name": "eth0", "counter": "pause_us", "direction": "rx", "priority": 3}, value=250_000)
    part = Part(fake.finish())
    period = Intervals(np.array([0.0]), np.array([2.0]))
    totals = count_host({"node": 0, "host": "node0"}, HostReadings(part, part.extent[0]), period)
    (host,) = host_figures([totals])
    assert (host.drops, host.pause_seconds, host.pause_frames) == (10, 0.5, None)
