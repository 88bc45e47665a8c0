"""What iostall costs: for each step and fetch, for a short job, for the host, and for a report.

    python -m benchmarks.cost [steps] [wall] [host] [recorder] [report]

Each figure is measured beside the same work without iostall, in turns. Run nothing else meanwhile.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from iostall.collect.host.process_io import ProcessIo
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.collect.mounts import Mounts
from iostall.collect.processes import ProcessTree
from iostall.launch.manifest import describe_run
from iostall.recording.schema import State
from iostall.recording.writer import PartWriter
from tests.running import IOSTALL, descendants, python, wait_for
from tests.synthetic import FakePart

ROUNDS = 7
missed = []

# Prints the median microseconds of each kind of iteration.
LOOPS = """
import json, statistics, time, torch, torch.distributed as dist
from torch.utils.data._utils.fetch import _MapDatasetFetcher
torch.set_num_threads(1)
def timed(work, count=2000):
    def once():
        start = time.perf_counter()
        work(count)
        return (time.perf_counter() - start) / count * 1e6
    return statistics.median(once() for _ in range(9))
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], 0.1)
fetcher = _MapDatasetFetcher(range(10), True, len, False)
def fetch(count):
    for _ in range(count): fetcher.fetch([0])
def step(count):
    for _ in torch.utils.data.DataLoader(range(count), collate_fn=len):
        weight.sum().backward()
        optimizer.step()
results = {"fetch": timed(fetch), "step": timed(step)}
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)  # a real one's jitter would hide the cost
print(json.dumps(results | {"distributed": timed(step)}))
"""
SHORT_JOB = """
import time, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(torch.rand(400, 8), 4, num_workers=2):
    model(batch).sum().backward(), time.sleep(0.02), optimizer.step()
"""
MILLION_STEPS = """
import iostall, time
for step in iostall.iterate(range(1, 1_000_001)):
    iostall.step()
    if step % 100 == 0: time.sleep(0.002)
    if step % 100_000 == 0: print(flush=True), input()
"""


def show(what, measured, target, met, beside=""):
    print(f"| {what} | {measured} | {beside} | {target}{'' if met else ' (**missed**)'} |", flush=True)
    missed.extend([what] * (not met))


def traced(command, folder):
    return [*IOSTALL, "run", "-o", tempfile.mkdtemp(dir=folder), "--", *command]


def in_turns(measure, command, folder):
    return [(measure(command), measure(traced(command, folder))) for _ in range(ROUNDS)]


def added(pairs, unit, digits):
    """The median difference with its range, and the plain figure with the ratio."""
    differences, plain = ([after - before for before, after in pairs], statistics.median(before for before, _ in pairs))
    median = statistics.median(differences)
    text = f"{median:.{digits}f} {unit} ({min(differences):.{digits}f} to {max(differences):.{digits}f})"
    return median, text, f"{plain:.{digits}f} {unit} untraced, ratio {1 + median / plain:.2f}"


def steps(folder):
    pairs = in_turns(
        lambda c: json.loads(subprocess.run(c, capture_output=True, check=True).stdout), python(LOOPS), folder
    )
    for key, what in (
        ("fetch", "Added to a fetch"),
        ("step", "Added to a step, with its wait and its fetch"),
        ("distributed", "The same in a distributed job"),
    ):
        median, text, beside = added([(before[key], after[key]) for before, after in pairs], "µs", 1)
        show(what, text, "30 µs", median <= 30, beside)


def wall(folder):
    def seconds(command):
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - start

    median, text, beside = added(in_turns(seconds, python(SHORT_JOB), folder), "s", 2)
    show("Added to a short job, summary included", text, "1 s", median <= 1, beside)


def host(folder):
    """Samples are as far apart as in a job, so that caches are as cold."""
    proc, sysfs = Path("/proc"), Path("/sys")
    files = (
        "diskstats pressure/cpu pressure/io pressure/memory stat meminfo net/dev net/snmp net/netstat self/mountstats"
    )
    for processes in (5, 72):
        job = [subprocess.Popen(["sleep", "120"]) for _ in range(processes)]
        writer, tree = PartWriter.create(Path(folder), describe_run([], {})), ProcessTree(proc, os.getpid())
        tree.refresh()
        source = ProcessIo(proc, tree, lambda process: 1 + process.pid % 8, Mounts(writer, proc, sysfs), writer)
        sampler = HostSampler(writer, [*host_sources(proc, sysfs), source])
        ours, plain = [], []
        for _ in range(40):
            for work, times in (
                (sampler.sample, ours),
                (lambda: [(proc / name).read_text().split() for name in files.split()], plain),
            ):
                time.sleep(0.25)
                start = time.thread_time()
                work()
                times.append((time.thread_time() - start) * 1000)
        for process in job:
            process.kill()
            process.wait()
        mean, bare = statistics.mean(ours[1:]), statistics.mean(plain[1:])
        beside = f"{bare:.2f} ms to read and split ten /proc files, ratio {mean / bare:.2f}"
        show(f"CPU for a host sample, job of {processes} processes", f"{mean:.2f} ms", "1 ms", mean <= 1, beside)


def kibibytes(pid, name, file="smaps_rollup"):
    return int(Path(f"/proc/{pid}/{file}").read_text().partition(f"\n{name}:")[2].split()[0])


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])) / 100


def recorder(folder):
    command = traced(python(MILLION_STEPS), folder)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
    ) as run:
        resident, together = [], []
        while run.stdout.readline():
            helpers = descendants(run.pid)
            resident.append(kibibytes(helpers["iostall-record"], "Rss") / 1024 * 1.048576)
            pids = [run.pid, helpers["iostall-record"], helpers["iostall-copy"], helpers["cat"]]
            together.append(sum(kibibytes(pid, "Pss") for pid in pids) / 1024 * 1.048576)
            run.stdin.write(b"\n")
    result = json.loads(subprocess.run([*IOSTALL, "report", "--json", command[5]], capture_output=True).stdout)
    whole = result["steps"]["count"] == 10**6 and not any("dropped" in gap for gap in result["missing"])
    flat = max(resident) - resident[0] < 2
    text = f"{resident[0]:.1f} MB at 100,000 steps, {resident[-1]:.1f} MB at a million"
    show(
        "Recorder's resident memory",
        text,
        "60 MB, flat",
        whole and flat and max(resident) < 60,
        f"{max(together):.1f} MB for all of iostall's processes (PSS)",
    )

    longer = SHORT_JOB.replace("400", "4000")
    with subprocess.Popen(traced(python(longer), folder), stderr=subprocess.DEVNULL) as run:
        pid = wait_for(lambda: (found := descendants(run.pid)).get("pt_data_worker") and found["iostall-record"])
        before = cpu_seconds(pid)
        time.sleep(15)
        show(
            "Recorder's CPU beside a rank with two workers",
            f"{(cpu_seconds(pid) - before) / 15:.1%} of a core",
            "",
            True,
        )


def write_cluster(folder, ranks, count):
    """Eight ranks a host with four workers each, 100 ms steps, and rank 3 stalling on a mount now and then."""
    random = np.random.default_rng(0)
    stalls = 2.0 * (random.random(count) < 0.01)
    for first in range(0, ranks, 8):
        part = FakePart(folder, f"node{first // 8}", clock=random.normal(0, 0.05))
        mount = part.mount()
        for rank in range(first, first + 8):
            wait = random.uniform(0.001, 0.015, count) + stalls * (rank == 3)
            owner = part.rank(
                rank,
                ranks,
                wait=wait,
                collective=0.02 + stalls - wait,
                compute=0.08,
                cpu=0.1,
                blocked=0.05 + wait,
                on=(State.READ, mount),
                request_bytes=300_000,
            )
            part.slow_requests(owner, mount, part.fetch_start[::10], 0.03)
            part.counters(
                "processes",
                {"name": "rank", "group": "rank", "owner": owner},
                rchar=2e7,
                wchar=1,
                read_bytes=2e7,
                write_bytes=0,
                cpu_ticks=200,
            )
        part.counters("interfaces", {"name": "eth0", "bytes_per_second": 12.5e9}, rx_bytes=2e8, tx_bytes=1e6)
        part.counters("cpu", {"name": "all", "cpus": 64}, user_ticks=1700, idle_ticks=4700)
        part.counters("tcp", {"name": "all"}, in_segments=1e5, out_segments=1e4, retransmits=1)
        part.finish()


def report(folder):
    # A fresh interpreter, because a child's peak memory starts from its parent's.
    measure = (
        "import os, subprocess, sys; subprocess.run(sys.argv[1:]); "
        "print(__import__('resource').getrusage(-1).ru_maxrss, file=sys.stderr)"
    )
    base = None
    for ranks, count in ((512, 10_000), (512, 100_000), (5120, 10_000)):
        with tempfile.TemporaryDirectory(dir=folder) as recording:
            write_cluster(Path(recording), ranks, count)
            os.sync()
            files, start = list(Path(recording).glob("*/*")), time.perf_counter()
            size = sum(len(path.read_bytes()) for path in files)
            reading, start = time.perf_counter() - start, time.perf_counter()
            run = subprocess.run(
                [*python(measure), *IOSTALL, "report", "--json", recording], capture_output=True, check=True
            )
            seconds, peak, result = (time.perf_counter() - start, int(run.stderr) * 1024 / 1e6, json.loads(run.stdout))
        assert (result["verdict"]["rank"], result["steps"]["count"], len(result["ranks"])) == (3, count, ranks)
        limit, target = (15, "15 s") if base is None else (11 * base, "linear")
        times = "" if base is None else f" ({seconds / base:.1f} times)"
        base = base or seconds
        beside = f"{reading:.1f} s to read its {size / 1e9:.1f} GB"
        show(
            f"`report`, {ranks:,} ranks of {count:,} steps",
            f"{seconds:.1f} s{times}, {peak:.0f} MB",
            f"{target}, 2 GB",
            seconds <= limit and peak < 2000,
            beside,
        )


def main():
    parts = {part.__name__: part for part in (steps, wall, host, recorder, report)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no benchmark is called {unknown.pop()}\n{__doc__}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    print("| | Measured | Beside | Target |\n|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
