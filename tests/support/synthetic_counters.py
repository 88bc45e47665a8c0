"""A job that stalls in one storm, and imported counters to go with it."""

from pathlib import Path

import numpy as np

from iostall.diagnose.diagnosis import diagnose
from iostall.recording import schema
from iostall.recording.schema import State
from tests.support.synthetic import START_NS, FakePart, table

REC = Path("rec")
SECONDS = 120
STORM = (np.arange(SECONDS) >= 40) & (np.arange(SECONDS) < 70)
MOUNTS = {
    "nfs": {"fstype": "nfs4", "source": "filer:/export", "device": "0:50", "remote": True},
    "lustre": {"fstype": "lustre", "source": "10.0.0.1@o2ib:/scratch", "device": "0:51", "remote": True},
    "nvme": {"fstype": "ext4", "source": "/dev/nvme0n1p1", "device": "259:1", "remote": False},
}


def job(mount="nfs", stalled=STORM, *, host="node0", rank=0, world=1, received=20e6, more=None):
    """Four steps a second, which spend 60% of the stalled seconds waiting for small reads."""
    part = FakePart(REC, host)
    wait = np.where(np.repeat(stalled, 4)[4:], 0.15, 0.0)
    on = (State.READ, part.define("mount", point="/data", **MOUNTS[mount]))
    part.rank(rank, world, wait=wait, compute=0.25 - wait, blocked=wait, on=on, request_bytes=4096)
    part.counters("interfaces", {"name": "eth0", "bytes_per_second": 100e6}, rx_bytes=received, tx_bytes=1e5)
    if more:
        more(part)
    part.finish()


def imported(*series, host="node0", clock=0.0, marks=()):
    """Each series is a name, its labels, and its level in each second."""
    about = {"file": f"{host}.csv", "format": "csv", "duration_ns": SECONDS * 10**9, "written_ns": 0}
    part = FakePart(REC, "imported", clock=clock, node=f"file of {host}", imported=about)
    part.note("table", name="levels", columns=schema.LEVELS)
    for name, labels, values in series:
        number = part.define("series", name=name, host=host, labels=labels)
        times = np.arange(SECONDS) * 10**9
        rows = table(schema.LEVELS, SECONDS, time_ns=START_NS + times, duration_ns=10**9, value=values, series=number)
        part.writer.add_packed("levels", rows.tobytes())
    for kind, name, start, seconds, details in marks:
        part.note("event", start, kind=kind, name=name, host="", duration_ns=int(seconds * 1e9), details=details)
    part.finish()


def result():
    return diagnose([REC]).report


def said(report):
    return "\n".join(report.findings[0].evidence)


def levels(when, *series):
    return [(name, labels, np.where(when, bad, good)) for name, labels, good, bad in series]
