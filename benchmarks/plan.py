"""Whether `iostall plan` predicts the drain times of real writes in the lab, and how long it takes for a large day.

    python -m benchmarks.plan [drains] [day]

`drains` needs root. A prediction sees only the rates that the links were shaped to, and nothing that was measured.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.table import chosen, missed, show
from lab import Lab
from tests.support.running import iostall

TOLERANCE = 0.15
DAY_LIMIT_SECONDS = 5
# It waits for its moment, then writes and syncs, and prints when it was done.
WRITER = """
import os, sys, time
path, megabytes = sys.argv[1], int(sys.argv[2])
piece = os.urandom(10**6)
print(flush=True)
time.sleep(max(0, float(input()) - time.monotonic()))
with open(path, "wb") as file:
    for _ in range(megabytes):
        file.write(piece)
    file.flush()
    os.fsync(file.fileno())
print(time.monotonic())
"""


@dataclass(frozen=True)
class Job:
    nodes: int
    megabytes_per_node: int
    start_seconds: float = 0


@dataclass(frozen=True)
class Topology:
    name: str
    nic_megabits: int
    uplink_megabits: int
    jobs: tuple[Job, ...]


TOPOLOGIES = (
    Topology("NIC-bound", 80, 400, (Job(2, 50),)),
    Topology("Uplink-bound", 400, 200, (Job(4, 30),)),
    # The limit moves from the first job's NIC to the uplink when the second begins, and back when it ends.
    Topology("Unequal, overlapping jobs", 120, 200, (Job(1, 80), Job(3, 20, start_seconds=1.5))),
)


def planned(folder, text):
    (folder / "plan.toml").write_text(text)
    result = iostall("plan", folder / "plan.toml", "--json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def predict(folder, topology):
    text = f'network.nics = "{topology.nic_megabits}Mbit/s"\nstorage.uplinks = "{topology.uplink_megabits}Mbit/s"\n'
    for job in topology.jobs:
        text += f'[[job]]\nnodes = {job.nodes}\nsize_per_node = "{job.megabytes_per_node}MB"\n'
        text += f'start = "{job.start_seconds}s"\ninterval = "1h"\n'
    return [job["mean_pause_seconds"] for job in planned(folder, text)["jobs"]]


def measure(lab, jobs):
    """For each job, from its start until its last node has synced."""
    nodes = iter(lab.nodes)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def start(node, job):
        return node.start(sys.executable, "-c", WRITER, lab.shared / node.name, job.megabytes_per_node, **pipes)

    writers = [(job, start(next(nodes), job)) for job in jobs for _ in range(job.nodes)]
    for _, writer in writers:
        writer.stdout.readline()
    origin = time.monotonic() + 0.2
    seconds = {}
    for job, writer in writers:
        print(origin + job.start_seconds, file=writer.stdin, flush=True)
    for job, writer in writers:
        took = float(writer.communicate(timeout=120)[0]) - origin - job.start_seconds
        seconds[job] = max(took, seconds.get(job, 0))
    written = sum(path.stat().st_size for path in lab.export.iterdir())
    assert written == sum(job.nodes * job.megabytes_per_node * 10**6 for job in jobs)
    return list(seconds.values())


def drains(folder):
    for topology in TOPOLOGIES:
        predictions = predict(folder, topology)
        nodes = sum(job.nodes for job in topology.jobs)
        with Lab(nodes, rate=f"{topology.nic_megabits}mbit", uplink_rate=f"{topology.uplink_megabits}mbit") as lab:
            measurements = measure(lab, topology.jobs)
        for job, predicted, measured in zip(topology.jobs, predictions, measurements, strict=True):
            links = f"{topology.nic_megabits} Mbit/s NICs, {topology.uplink_megabits} Mbit/s uplink"
            error = predicted / measured - 1
            show(
                f"{topology.name}: {job.nodes} x {job.megabytes_per_node} MB, {links}",
                f"{measured:.2f} s, predicted {predicted:.2f} s ({error:+.1%})",
                f"within {TOLERANCE:.0%}",
                abs(error) <= TOLERANCE,
            )


def large_cluster(storage_gigabytes):
    """4,096 nodes in 50 unlike jobs, which straddle leaves and read while they train."""
    generator = random.Random(1)
    edges = [0, *sorted(generator.sample(range(1, 4096), 49)), 4096]
    text = f"""
        cluster = {{nodes = 4096, node_mtbf = "200 days"}}
        network = {{nics = "2 x 200Gbit/s", leaves = 128, leaf_uplinks = "2 x 200Gbit/s", other_traffic = "20%"}}
        storage = {{uplinks = "16 x 400Gbit/s", bandwidth = "{storage_gigabytes}GB/s"}}
        dataset = {{read_rate_per_gpu = "3MB/s", size = "40TB"}}
        local = {{size = "7.68TB"}}
    """
    for first, end in itertools.pairwise(edges):
        text += f'[[job]]\nnodes = {end - first}\nsize_per_node = "{generator.randint(10, 60)}GB"\n'
        text += f'interval = "{generator.randint(600, 1200)}s"\nstart = "{generator.randint(0, 599)}s"\n'
    return text


def day(folder):
    for storage_gigabytes in (600, 320, 270):
        started = time.monotonic()
        plan = planned(folder, large_cluster(storage_gigabytes))
        seconds = time.monotonic() - started
        load = plan["links"][-1]["utilisation"]
        show(
            f"A day of 4,096 nodes and 50 jobs, the storage {load:.0%} full: the command, with every option's day",
            f"{seconds:.1f} s",
            f"{DAY_LIMIT_SECONDS} s",
            seconds <= DAY_LIMIT_SECONDS and plan["simulated_seconds"] == 86400,
        )


def main():
    parts = chosen((drains, day), __doc__)
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part(Path(folder))
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
