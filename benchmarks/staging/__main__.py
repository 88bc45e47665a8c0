"""Staging in the lab, beside no cache, a local copy and fsspec's simplecache.

    python -m benchmarks.staging [safety] [epochs] [latency] [hits] [stalls] [capacity] [isolate] [million]

`safety` compares the default, which checks every open, with an immutable source. `epochs`, `latency`, `hits` and
`million` time an immutable one, which the tables call `stage`; `stalls` calls the default `checked`.
It needs root, and for `million` 5 GB and three million inodes. Run nothing else meanwhile.
"""

import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import h5py
import numpy as np
from PIL import Image

from benchmarks.table import chosen, missed, ratios, show
from iostall import Stage
from lab import Lab
from tests.support.running import IOSTALL, outcome, report

SAMPLES = 320
SAMPLE_BYTES = 286_000
KINDS = {"files": "286 KB files", "rows": "HDF5 rows"}
HERE = Path(__file__).parent


def make_data(folder):
    noise = np.random.default_rng(0)
    for kind in KINDS:
        (folder / kind).mkdir(parents=True)
    for number in range(SAMPLES):
        file = io.BytesIO()
        Image.fromarray(noise.integers(0, 255, (560, 560, 3), np.uint8)).save(file, "JPEG", quality=90)
        (folder / f"files/{number:05d}.jpg").write_bytes(file.getvalue().ljust(SAMPLE_BYTES, b"\0"))
    with h5py.File(folder / "rows/rows.h5", "w") as file:
        file["rows"] = noise.integers(0, 255, (SAMPLES, SAMPLE_BYTES), np.uint8)


def make_lab(nodes=1, **settings):
    lab = Lab(nodes, **settings)
    shutil.copytree("copy", lab.export, dirs_exist_ok=True)
    time.sleep(2.1)  # the lab's file system keeps times to the second
    return lab


def job(data, *options):
    return [sys.executable, HERE / "job.py", data, *options]


def staged(lab, *options, cache="cache"):
    shutil.rmtree(f"{cache}.rec", ignore_errors=True)
    stage = ["--stage", lab.shared, "--stage-dir", cache, "--stage-keep", "job"]
    return [*IOSTALL, "run", "-o", f"{cache}.rec", *stage, *options, "--"]


def start(node, command, **options):
    return node.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def result_of(process):
    result = outcome(process, 600)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def train(lab, way, kind, *options):
    shutil.rmtree("simplecache", ignore_errors=True)
    data = f"copy/{kind}" if way == "local" else lab.shared / kind
    if way == "simplecache":
        options += ("--simplecache", "simplecache")
    launcher = []
    if way == "stage":
        launcher = staged(lab, "--stage-immutable")
    if way == "checked":
        launcher = staged(lab)
    return result_of(start(lab.nodes[0], [*launcher, *job(data, *options)]))


def race(lab, kind, epochs_by_way, rounds=3):
    """For each way of reading, returns each round's seconds for the first epoch, and its median for the later ones."""
    cold = defaultdict(list)
    warm = defaultdict(list)
    for _ in range(rounds):
        for way, count in epochs_by_way.items():
            first, *later = (epoch["seconds"] for epoch in train(lab, way, kind, "--epochs", count))
            cold[way].append(first)
            if later:
                warm[way].append(median(later))
    return cold, warm


def listed(times, unit=1, suffix="s"):
    return ", ".join(f"{way} {median(each) * unit:.3g} {suffix}" for way, each in times.items() if each)


def safety():
    labs = {"400 Mbit/s": {}, "2 ms a request": {"rate": "10gbit", "latency_seconds": 0.002}}
    for link, settings in labs.items():
        with make_lab(**settings) as lab:
            for kind, name in KINDS.items():
                cold, warm = race(lab, kind, {"checked": 3, "stage": 3, "local": 3, "no cache": 2})
                for epoch, times in (("Warm", warm), ("Cold", cold)):
                    names = {"checked": "default", "stage": "immutable"}
                    _, text = ratios(times["checked"], times["stage"])
                    seconds = listed({names.get(way, way): each for way, each in times.items()})
                    show(f"{epoch} epoch by default at {link}, {name}", f"{text} of immutable: {seconds}", "", True)


def epochs():
    with make_lab() as lab:
        for kind, name in KINDS.items():
            cold, warm = race(lab, kind, {"no cache": 1, "stage": 4, "local": 4, "simplecache": 4}, rounds=9)
            ratio, text = ratios(warm["stage"], warm["local"])
            show(f"Warm epoch, {name}", f"{text} of local: {listed(warm)}", "1.1", ratio <= 1.1)
            ratio, text = ratios(cold["stage"], cold["no cache"])
            show(f"Cold epoch on a full link, {name}", f"{text} of no cache: {listed(cold)}", "1", ratio <= 1)


def latency():
    with make_lab(rate="10gbit", latency_seconds=0.01) as lab:
        for kind, name in KINDS.items():
            cold, _ = race(lab, kind, {"no cache": 1, "stage": 1, "simplecache": 1})
            ratio, text = ratios(cold["no cache"], cold["stage"])
            show(f"Cold epoch at 10 ms a request, {name}", f"{text} times as fast: {listed(cold)}", "2", ratio >= 2)


def hits():
    with make_lab() as lab:
        command = [
            *staged(lab, "--stage-immutable"),
            sys.executable,
            HERE / "hits.py",
            lab.shared,
            "copy",
            "simplecache-hits",
        ]
        seconds = result_of(start(lab.nodes[0], command))
    for kind, name in KINDS.items():
        times = {way: seconds[f"{kind} {way}"] for way in ("stage", "simplecache", "local")}
        ratio, text = ratios(times["stage"], times["simplecache"])
        show(f"Warm hit, {name}", f"{text} of simplecache: {listed(times, 1e6, 'µs')}", "under 1", ratio < 1)


def stalls():
    def stall():
        while not done.wait(0.7):
            with lab.hung_storage():
                done.wait(2)

    with make_lab() as lab:
        for kind, name in KINDS.items():
            done = threading.Event()
            waits = {}
            staller = threading.Thread(target=stall)
            staller.start()
            for way in ("no cache", "checked", "stage"):
                later = train(lab, way, kind, "--epochs", 2, "--batch", 16, "--compute", 0.1)[1:]
                waits[way] = np.concatenate([epoch["waits"] for epoch in later])
            done.set()
            staller.join()
            text = "; ".join(
                f"{way}: {np.mean(w > 1):.0%} over 1 s, longest {w.max():.2f} s" for way, w in waits.items()
            )
            show(f"Second epoch on a stalling source, {name}", text, "none over 1 s", waits["stage"].max() <= 1)


def sent_bytes(lab):
    return int(lab.storage.run("cat", "/sys/class/net/eth0/statistics/tx_bytes"))


def capacity():
    total = SAMPLES * SAMPLE_BYTES
    with make_lab(2) as lab:
        for kind, name in KINDS.items():
            half = staged(lab, "--stage-size", total // 2)
            counts = []
            for count in (1, 3):
                shutil.rmtree("cache.rec", ignore_errors=True)
                result_of(start(lab.nodes[0], [*half, *job(lab.shared / kind, "--epochs", count)]))
                counts.append(report("cache.rec")["staging"]["hit_bytes"])
            share = (counts[1] - counts[0]) / (2 * total)
            show(f"Half the data fits, {name}", f"{share:.1%} hits in epochs 2 and 3", "45%", share >= 0.45)

            before = sent_bytes(lab)
            key = {"IOSTALL_PEER_KEY": os.urandom(16).hex()}
            options = ["--stage-size", int(0.6 * total), "--stage-peers", "node0:7600,node1:7600"]
            command = job(lab.shared / kind, "--epochs", 3)
            ranks = [
                start(node, [*staged(lab, *options, cache=node.name), *command], env=environment | key)
                for node, environment in zip(lab.nodes, lab.rank_environments(), strict=True)
            ]
            for rank in ranks:
                result_of(rank)
            times = (sent_bytes(lab) - before) / total
            show(f"Two peers of 60%, {name}", f"the server sent {times:.2f} times the data", "1.1", times <= 1.1)


def isolate():
    jobs = {"storage-bound": ["--compute", 0.03], "decode-bound": ["--decodes", 6]}
    for (name, options), settings in zip(jobs.items(), ({"latency_seconds": 0.004}, {"rate": "10gbit"}), strict=True):
        options = [*options, "--batch", 4]
        speeds = defaultdict(list)
        verdicts = set()
        with make_lab(**settings) as lab:
            command = [*IOSTALL, "isolate", "--data", lab.shared, "--stage-dir", "cache", "--json", "--"]
            for _ in range(3):
                result = result_of(start(lab.nodes[0], [*command, *job(lab.shared / "files", *options, "--epochs", 2)]))
                real = train(lab, "local", "files", *options, "--epochs", 3)
                speeds["as it is"].append(result["as_is"]["steps_per_second"])
                speeds["predicted"].append(result["local"]["steps_per_second"])
                speeds["reached"].append(median(len(epoch["waits"]) / epoch["seconds"] for epoch in real))
                verdicts.add(result["verdict"])
        ratio, text = ratios(speeds["predicted"], speeds["reached"])
        text = f"{text} of the real speed: {listed(speeds, suffix='steps/s')}; verdict {' or '.join(sorted(verdicts))}"
        show(f"`isolate`, {name}", text, "10%", abs(ratio - 1) <= 0.1)


def many_files(count):
    """Makes and stages that many files. Most are hard links, which cost the source no space; the cache copies each."""
    names = [f"{number // 1000}/{number}.bin" for number in range(count)]
    source = f"source-{count}"
    if not os.path.exists(source):
        for number, name in enumerate(names):
            if number % 1000 == 0:
                os.makedirs(f"{source}/{number // 1000}")
                first = f"{source}/{name}"
                Path(first).write_bytes(os.urandom(1000))
            else:
                os.link(first, f"{source}/{name}")
        with Stage(source, f"cache-{count}", "10GB", immutable=True) as stage:
            for name in names:
                stage.path(name)
    return names


def million():
    names = {n: many_files(n) for n in (1_000_000, 1000)}
    starts = defaultdict(list)
    costs = defaultdict(list)
    for _ in range(9):
        for count in names:
            sample = [os.path.abspath(f"source-{count}/{name}") for name in random.sample(names[count], 1000)]
            started = time.perf_counter()
            with Stage(f"source-{count}", f"cache-{count}", "10GB", immutable=True) as stage:
                starts[f"{count:,}"].append(time.perf_counter() - started)
                time.sleep(0.5)  # the filler starts
                for _ in range(2):  # the first pass checks each against the source
                    started = time.perf_counter()
                    for path in sample:
                        with stage.open(path) as file:
                            file.read()
                costs[f"{count:,}"].append((time.perf_counter() - started) / len(sample))
    for what, times, unit in (("Start-up", starts, (1e3, "ms")), ("A hit", costs, (1e6, "µs"))):
        ratio, text = ratios(*times.values())
        show(f"{what} at a million files", f"{text} of a thousand: {listed(times, *unit)}", "about 1", ratio <= 1.5)


def main():
    parts = chosen((safety, epochs, latency, hits, stalls, capacity, isolate, million), __doc__)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chdir(os.environ.get("IOSTALL_KEEP", folder))
        if not os.path.exists("copy"):
            make_data(Path("copy"))
        for part in parts:
            part()
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
