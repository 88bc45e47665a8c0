"""Whether the matrix gives the right verdicts in the lab, and how its load compares with fio's.

    python -m benchmarks.matrix [shared] [tuned] [ramp] [throughput] [engine] [null]

It needs root. Run nothing else meanwhile. IOSTALL_KEEP names a folder to keep the recordings in.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.table import chosen, missed, show
from iostall.formats import fio
from iostall.units import format_rate, parse_rate
from lab import Lab
from tests.support.running import IOSTALL, iostall, on_every_node

NULL_RUNS = int(os.environ.get("IOSTALL_NULL_RUNS", 20))
ROUNDS = 9
SHAPED_BYTES_PER_SECOND = 50e6


def matrix(lab, output, *options):
    result = on_every_node(lab, "matrix", lab.shared, "--quick", "--json", "-o", output, *options, timeout=600)[0]
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def phase(result, name):
    figures = result["phases"][name]
    low, high = figures["intervals"]["training_degradation"]
    slower = f"{figures['training_degradation']:.1%} slower ({low:.1%} to {high:.1%})"
    return f"{name} {figures['verdict']}: {slower}, p95 up {figures['step_p95_increase']:.1%}"


def shared(folder):
    with Lab() as lab:
        result = matrix(lab, folder / "shared")
    links = sorted(link for constraint in result["constraints"] for link in constraint["links"])
    is_met = {result["phases"][name]["verdict"] for name in "EF"} == {"fail"} and links == ["node0:eth0", "node1:eth0"]
    show(
        "One shared link",
        f"{phase(result, 'E')}; {phase(result, 'F')}; {', '.join(links)}",
        "both fail, link named",
        is_met,
    )
    seconds = result["cluster"]["wall_seconds"]
    show("That `--quick` run", f"{seconds:.0f} s", "180 s", seconds <= 180)


def tuned(folder):
    with Lab() as lab:
        result = matrix(lab, folder / "tune", "--tune")
        policy = folder / "tune/policy.toml"
        rate = parse_rate(result["tuning"]["policy"]["writes"]["continuous_rate"])
        doubled = re.sub(r"(?m)^continuous_rate.*", f'continuous_rate = "{2 * rate:.0f}B/s"', policy.read_text())
        (folder / "doubled.toml").write_text(doubled)
        for what, file, times in (("The tuned policy", policy, 1), ("Twice its rate", folder / "doubled.toml", 2)):
            result = matrix(lab, folder / f"paced-{times}", "--policy", file, "--phases", "E")
            is_met = (result["phases"]["E"]["verdict"] == "pass") == (times == 1)
            show(
                f"{what}, {format_rate(times * rate)}",
                phase(result, "E"),
                "passes" if times == 1 else "does not",
                is_met,
            )


def ramp(folder):
    with Lab(4, rate="100mbit", uplink_rate="200mbit") as lab:
        result = matrix(lab, folder / "ramp", "--ramp", "2,3,4")
    iostall("handoff", folder / "ramp", "-o", folder / "ramp.tar.gz", "--force", check=True)
    with tarfile.open(folder / "ramp.tar.gz") as archive:
        breach = re.search(r"Breach: (.*)", archive.extractfile("iostall-handoff/SUMMARY.md").read().decode())
    verdicts = {group["nodes"]: group["verdict"] for group in result["ramp"]}
    measured = ", ".join(f"{nodes} {verdict}" for nodes, verdict in verdicts.items())
    measured += f"; {breach[1] if breach else None}"
    is_met = verdicts == {1: "pass", 2: "pass", 3: "fail"} and bool(breach)
    show("Ramp of 100 Mbit/s nodes behind 200 Mbit/s, and its handoff", measured, "stops at 3", is_met)


def throughput(folder):
    with Lab() as lab:
        phases = matrix(lab, folder / "throughput", "--phases", "B,C")["phases"]
        for way, ours in (("write", phases["C"]["writes"]), ("read", phases["B"]["reads"])):
            job = f"--name=peer --rw={way} --bs=1m --size=64m --direct=1 --thread --group_reporting --end_fsync=1"
            command = ["fio", *job.split(), "--numjobs=8", f"--directory={lab.shared}", "--output-format=json"]
            theirs = fio.parse(lab.nodes[0].run(*command))[0].bytes_per_second
            ratios = [ours["bytes_per_second"] / other for other in (theirs, SHAPED_BYTES_PER_SECOND)]
            measured = (
                f"{format_rate(ours['bytes_per_second'])}: {ratios[0]:.2f} of fio, {ratios[1]:.2f} of the shaped rate"
            )
            show(f"Throughput, {way}s", measured, "within 10%", all(0.9 <= ratio <= 1.1 for ratio in ratios))


def engine(folder):
    """Runs the two engines in turns, since a disk's speed drifts. Each gets files of its own, made in the same way."""
    rates = {}
    for number in range(ROUNDS):
        for name in ("built-in", "fio") if number % 2 else ("fio", "built-in"):
            options = [
                "--engine",
                name,
                "--sizes",
                "4KiB,128KiB,1MiB",
                "--depths",
                "1,8,32",
                "--size",
                "1GiB",
                "--json",
            ]
            output = folder / f"{name}-{number}"
            run = subprocess.run([*IOSTALL, "probe", folder, *options, "-o", output], capture_output=True, check=True)
            for point in json.loads(run.stdout)["points"]:
                rates.setdefault((point["request_bytes"], point["depth"]), {}).setdefault(name, []).append(point)
    for (size, depth), points in rates.items():
        ours = [point["bytes_per_second"] for point in points["built-in"]]
        theirs = [point["bytes_per_second"] for point in points["fio"]]
        low, median, high = statistics.quantiles([own / peer for own, peer in zip(ours, theirs, strict=True)])
        flagged = sum(point["engine_limited"] for point in points["built-in"])
        measured = f"{median:.2f} ({low:.2f} to {high:.2f}) of fio's {format_rate(statistics.median(theirs))}"
        if flagged:
            measured += f"; called the limit in {flagged} of {ROUNDS}"
        is_large = size >= 128 << 10
        target = "0.90" if is_large else ""
        show(f"Local disk, {size >> 10} KiB at depth {depth}", measured, target, median >= 0.9 or not is_large)


def null(folder):
    verdicts = Counter()
    seconds = []
    for number in range(NULL_RUNS):
        with Lab(second_rail=True) as lab:
            result = matrix(lab, folder / f"null-{number}")
        verdicts[result["verdict"]] += 1
        seconds.append(result["cluster"]["wall_seconds"])
        stolen = result["phases"]["A"]["hosts"][0]["cpu_stolen_fraction"]
        print(
            f"run {number + 1}: {result['verdict']}, {result['summary']}, {seconds[-1]:.0f} s, {stolen:.1%} stolen",
            file=sys.stderr,
        )
    measured = ", ".join(f"{verdicts[name]} {name}" for name in ("pass", "inconclusive", "fail"))
    is_met = verdicts["pass"] >= 0.9 * NULL_RUNS and verdicts["fail"] <= 1
    show(f"Storage on a second rail, {NULL_RUNS} runs of all phases", measured, "18 pass, at most 1 fails", is_met)
    show("Those `--quick` runs", f"{min(seconds):.0f} to {max(seconds):.0f} s", "180 s", max(seconds) <= 180)


def main():
    parts = chosen((shared, tuned, ramp, throughput, engine, null), __doc__)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp is often in memory
        for part in parts:
            part(Path(os.environ.get("IOSTALL_KEEP", folder)))
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
