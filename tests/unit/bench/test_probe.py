"""`iostall probe`, and its reading of fio."""

import json

import pytest

from iostall.bench.probe.evaluation import find_knee
from iostall.bench.probe.result import Point
from iostall.bench.requests import is_engine_limited
from iostall.errors import FormatError
from iostall.formats import fio


@pytest.mark.parametrize(
    ("rates", "depth"),
    [
        ([1, 2, 4, 8, 15, 28, 30, 30], 32),
        ([9, 10, 10, 11, 9, 10, 10, 10], 2),
        ([1, 2, 4, 8, 10, 9, 5, 3], 16),
        ([1, 2, 4, 8, 16, 32, 64, 128], None),
    ],
)
def test_the_knee(rates, depth):
    points = [Point("read", 4096, 1 << step, rate, 1, 1, 1, 0, False) for step, rate in enumerate(rates)]
    assert find_knee(points).depth == depth


def test_busy_clients_are_called_the_limit():
    busy, idle = ({"seconds": 1.0, "cpu_seconds": [share, share]} for share in (0.65, 0.2))
    assert (is_engine_limited([busy], 64), is_engine_limited([idle], 2), is_engine_limited([idle] * 4, 2)) == (
        True,
        False,
        True,
    )


def test_fio_errors_and_torn_output():
    side = {"io_bytes": 8, "bw": 2, "iops": 1, "clat_ns": {"percentile": {"50.000000": 3000}}}
    text = json.dumps({"jobs": [{"jobname": "a", "error": 0, "read": side, "write": {"io_bytes": 0}}]})
    assert fio.parse(f"note: queue depth is capped\r\n{text}") == [fio.Direction("a", "read", 2048, 1, 3e-6, None)]
    for wrong, message in (
        (text.replace('"error": 0', '"error": 28'), "No space"),
        (text[:50], "cut off"),
        ("", "empty"),
    ):
        with pytest.raises(FormatError, match=message):
            fio.parse(wrong)


def test_real_fio_output(samples):
    old = fio.parse((samples / "fio/fio2.1.4.json").read_text())[0]
    assert (old.operation, old.bytes_per_second, old.p99_seconds) == ("write", 68118 * 1024, pytest.approx(0.823296))
    new = fio.parse((samples / "fio/fio3.16_randrw_nvme.json").read_text())[0]
    assert (new.bytes_per_second, new.p50_seconds) == (348743777, pytest.approx(0.001417216))
    with pytest.raises(FormatError, match="err=84"):
        fio.parse((samples / "fio/errors_only.txt").read_text())
