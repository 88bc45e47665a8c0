"""A small recording, for tests that copy or damage one."""

from pathlib import Path

import numpy as np

from iostall.recording.schema import State
from tests.support.synthetic import FakePart


def make_part(directory=Path("rec")):
    part = FakePart(directory)
    part.rank(wait=np.full(50, 0.1), blocked=0.8, on=(State.READ, part.mount()), request_bytes=4096)
    part.counters("interfaces", {"name": "eth0"}, rx_bytes=1e6, tx_bytes=1e3)
    return part.finish()


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
