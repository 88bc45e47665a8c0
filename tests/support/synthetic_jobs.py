"""Recordings of small jobs, and their diagnosis."""

from pathlib import Path

import numpy as np

from iostall.diagnose.diagnosis import diagnose
from iostall.recording.schema import State
from tests.support.synthetic import FakePart

STEPS = 200
REC = Path("rec")


def steady(seconds):
    return np.full(STEPS, seconds)


def diagnosis(*parts):
    for part in parts:
        part.finish()
    return diagnose([REC]).report


def cluster(*, skew=0.0, directories=(REC, REC), **job):
    """Four ranks on two hosts. Rank 3 waits for storage, and the others for rank 3."""
    parts = [
        FakePart(directory, f"node{number}", clock=skew * number, **job) for number, directory in enumerate(directories)
    ]
    for rank in range(4):
        part = parts[rank // 2]
        late = 0.1 if rank == 3 else 0.0
        part.rank(
            rank,
            4,
            wait=steady(late),
            collective=0.12 - late,
            cpu=0.4 - 4 * late,
            blocked=4 * late,
            on=(State.READ, part.mount()),
            request_bytes=4096,
        )
    return parts
