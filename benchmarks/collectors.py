"""What the host's sources cost beside node_exporter, and whether the disk figures agree with iostat's.

    python -m benchmarks.collectors [cost] [iostat]

It needs prometheus-node-exporter, fio and iostat. Run nothing else meanwhile. TMPDIR must be on a block device.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

from benchmarks.table import chosen, missed, show
from iostall.analysis.arrays import Intervals
from iostall.collect.host.disks import Disks
from iostall.collect.host.interfaces import Interfaces
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.recorder.manifest import describe_run
from iostall.recording.reader import open_parts
from iostall.recording.writer import PartWriter
from iostall.signals.live import live_signals
from tests.support.hosts import write
from tests.support.running import IOSTALL

INTERFACES = 500
DISKS = 200
SAMPLES = 60
LOAD_SECONDS = 10
AGREEMENT = 0.05
# iostat's column, the signal, the factor to the column's unit, and the signal that a mean is weighted by
FIGURES = [
    ("r/s", "disk_reads_per_second", 1, None),
    ("w/s", "disk_writes_per_second", 1, None),
    ("rkB/s", "disk_read_bytes_per_second", 1 / 1024, None),
    ("wkB/s", "disk_write_bytes_per_second", 1 / 1024, None),
    ("r_await", "disk_read_await_seconds", 1000, "disk_reads_per_second"),
    ("w_await", "disk_write_await_seconds", 1000, "disk_writes_per_second"),
    ("aqu-sz", "disk_queue_requests", 1, None),
    ("util", "disk_busy_fraction", 100, None),
]


def advance(proc, sample):
    """Every counter of every device changes, so that nothing is saved on what is idle."""
    count = f" {10**9 + 977 * sample}"
    links = "".join(f"eth{number}:{count * 16}\n" for number in range(INTERFACES))
    disks = "".join(f"259 {number} nvme{number}n1{count * 17}\n" for number in range(DISKS))
    write(proc, {"net/dev": f"Inter-| Receive | Transmit\n face |bytes|bytes\n{links}", "diskstats": disks})


def cpu_seconds(work, pid=0):
    """The CPU time that all threads of a process use while ``work`` runs."""
    clock = ~pid << 3 | 2  # the id of the process's CPU clock, as clock_getcpuclockid makes it
    before = time.clock_gettime(clock)
    work()
    return time.clock_gettime(clock) - before


def sampling(folder, sources):
    writer = PartWriter.create(folder / "rec", describe_run([], {}))
    sampler = HostSampler(writer, sources)

    def sample():
        sampler.sample()
        writer.flush()

    return sample


def scraping(port):
    """Waits for the exporter, and returns a function that scrapes it uncompressed, which costs the exporter less."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as answer:
            return answer.read()

    for _ in range(100):
        try:
            text = scrape()
            break
        except OSError:
            time.sleep(0.1)
    counts = [text.count(b"\nnode_%s_bytes_total{" % name) for name in (b"network_receive", b"disk_read")]
    assert counts == [INTERFACES, DISKS], counts
    return scrape


def cost(folder):
    proc = folder / "proc"
    sysfs = folder / "sys"
    advance(proc, 0)
    sysfs.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = (
        f"--web.listen-address=127.0.0.1:{port} --web.disable-exporter-metrics --path.procfs={proc} "
        f"--path.sysfs={sysfs} --path.udev.data={folder}/none --collector.disable-defaults --collector.diskstats "
        "--collector.netdev --no-collector.netdev.netlink"
    )
    with subprocess.Popen(["prometheus-node-exporter", *options.split()], stderr=subprocess.DEVNULL) as exporter:
        try:
            scrape = scraping(port)
            sample = sampling(folder, [Disks(proc, sysfs), Interfaces(proc, sysfs)])
            ours = []
            theirs = []
            for number in range(1, SAMPLES + 1):
                advance(proc, number)
                ours.append(cpu_seconds(sample))
                theirs.append(cpu_seconds(scrape, exporter.pid))
        finally:
            exporter.terminate()
    mine = statistics.mean(ours)
    peer = statistics.mean(theirs)
    measured = f"{mine * 1e3:.1f} ms against {peer * 1e3:.1f} ms: {mine / peer:.2f} times"
    show(f"CPU for a sample of {INTERFACES} interfaces and {DISKS} disks", measured, "below node_exporter", mine < peer)
    sample = sampling(folder, host_sources(Path("/proc"), Path("/sys")))
    sample()

    def sample_repeatedly():
        for _ in range(20):
            time.sleep(0.25)
            sample()

    seconds = cpu_seconds(sample_repeatedly) / 20
    show("CPU for a sample of every source on this host", f"{seconds * 1e3:.2f} ms", "none", True)


def iostat(folder):
    load = f"fio --name=load --filename={folder}/data --size=256M --rw=randrw --bs=256k --direct=1 --ioengine=libaio"
    subprocess.run([*load.split(), "--create_only=1"], check=True, capture_output=True)
    script = (
        f"{load} --iodepth=32 --time_based --runtime={LOAD_SECONDS + 3} > /dev/null & sleep 2; "
        f"date +%s.%N > start; LC_ALL=C iostat -xyk -p ALL -o JSON {LOAD_SECONDS} 1 > iostat.json; wait"
    )
    subprocess.run(
        [*IOSTALL, "run", "-o", "run", "--", "sh", "-c", script], cwd=folder, check=True, capture_output=True
    )
    disks = json.loads((folder / "iostat.json").read_text())["sysstat"]["hosts"][0]["statistics"][0]["disk"]
    theirs = max(disks, key=lambda disk: disk["rkB/s"])
    (part,), _ = open_parts([folder / "run"])
    signals = live_signals(part, float((folder / "start").read_text()))
    ours = {signal.name: signal for signal in signals if signal.labels.get("device") == theirs["disk_device"]}
    edges = np.linspace(0, LOAD_SECONDS, 1001)
    window = Intervals(edges[:-1], edges[1:])
    for column, name, factor, weight in FIGURES:
        weights = ours[weight].over(window) if weight else None
        mean = factor * np.average(np.nan_to_num(ours[name].over(window)), weights=weights)
        error = mean / theirs[column] - 1
        measured = f"{mean:,.2f} against {theirs[column]:,.2f}: {error:+.2%}"
        show(f"`{column}` under fio", measured, f"within {AGREEMENT:.0%} of iostat", abs(error) <= AGREEMENT)


def main():
    for part in chosen((cost, iostat), __doc__):
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
            part(Path(folder))
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
