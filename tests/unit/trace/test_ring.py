"""Both ends of the shared memory between a job and the recorder."""

import tempfile
import threading
from pathlib import Path

import pytest

from iostall.collect.events import EventCollector
from iostall.recording.schema import Kind
from iostall.recording.writer import PartWriter
from iostall.trace.ring import ROW, Ring


@pytest.fixture
def connect(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        collector = EventCollector(
            Path(folder, "socket"), PartWriter(tmp_path), pytest.fail, Path("/proc"), Path("/sys")
        )

        def connect(capacity):
            ring = Ring(f"{folder}/socket", capacity, {"pid": 1, "worker_of": None})
            collector.drain()
            return ring, *collector.traced.values()

        yield connect


def emit(ring, numbers):
    for number in numbers:
        ring.emit(Kind.STEP, 1, number, 0)


def take(reader):
    return [row[0] for row in ROW.iter_unpack(b"".join(reader.take_events()))]


def test_events_arrive_once_and_in_order_across_laps(connect):
    ring, reader = connect(100)
    for start in range(0, 700, 70):
        emit(ring, range(start, start + 70))
        assert take(reader) == list(range(start, start + 70))
    assert (take(reader), reader.dropped) == ([], 0)


def test_what_is_overwritten_is_counted(connect):
    ring, reader = connect(100)
    emit(ring, range(1234))
    assert take(reader) + take(reader) == list(range(1134, 1234))
    assert reader.dropped == 1134


def test_an_interrupted_writer_does_not_block_later_events(connect):
    ring, reader = connect(100)
    next(ring._sequence)
    emit(ring, [5, 6])
    assert (take(reader), take(reader), reader.dropped) == ([], [5, 6], 1)


def test_many_threads(connect):
    ring, reader = connect(65536)
    threads = [threading.Thread(target=emit, args=(ring, range(start, 40_000, 4))) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(take(reader)) == list(range(40_000))
