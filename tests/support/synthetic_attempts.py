"""Recordings of one attempt of a job."""

from pathlib import Path

import numpy as np

from iostall.recording.schema import State
from tests.support.synthetic import FakePart


def record(folder, host="node0", *, slow=False, script="train.py", rank=0, world=1, master="", **manifest):
    """A slow job loses two thirds of its time. A world of 0 is a task that only its launcher has numbered."""
    part = FakePart(Path(folder), host, command=["python", script], **manifest)
    wait = np.full(50, 0.2 if slow else 0.0)
    owner = part.rank(rank, world, wait=wait, blocked=4 * wait, on=(State.READ, part.mount()), request_bytes=4096)
    part.note("rank", owner=owner, rank=rank, world_size=world, master=master)
    return part.finish()
