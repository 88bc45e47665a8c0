"""Runs real jobs with planted causes and scores the diagnosis. It needs the lab, and so root.

    python -m benchmarks.accuracy [-k TEXT] [--keep DIR]

The diagnosis sees only the recording. The truth is the job's own clock, against an untraced run without the fault.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from benchmarks.accuracy import troubles
from benchmarks.accuracy.cases import CASES
from lab import Lab

JOB = Path(__file__).with_name("job.py")
IOSTALL = [sys.executable, "-m", "iostall"]
STORAGE = ("storage.", "fabric.", "checkpoint.write")


@dataclass
class Run:
    """What a trouble may change."""

    job: dict
    prefix: list


def write_dataset(folder):
    random = np.random.default_rng(0)
    for name, count, size in (("large", 32, 1 << 20), ("medium", 256, 100_000), ("small", 256, 2000)):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            (folder / name / str(number)).write_bytes(random.bytes(size))
    (folder / "arrays").mkdir()
    for number in range(8):
        np.save(folder / f"arrays/{number}.npy", random.random(500_000))
    big = np.frombuffer(random.bytes(256 << 20), np.uint8)
    big.tofile(folder / "big")
    with h5py.File(folder / "big.h5", "w") as file:
        file["rows"] = big.reshape(-1, 4096)
    os.sync()


def run(setup, dataset, recording):
    """The job's own seconds, and the shared mount if there was one."""
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(Lab(**setup.lab)) if setup.lab else None
        output = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        settings, stepping = Run(dict(setup.job), list(setup.prefix)), threading.Event()
        if lab:
            shutil.copytree(dataset, lab.export, copy_function=os.link, dirs_exist_ok=True)
        for key, local in (("data", dataset), ("output", output)):
            if key in settings.job:
                settings.job[key] = str(lab.shared if settings.job[key] == "shared" else local)
        if setup.trouble:
            stack.enter_context(getattr(troubles, setup.trouble)(lab, stepping, settings))
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={setup.ranks}"] * (
            setup.ranks > 1
        )
        command = [*settings.prefix, sys.executable, *launcher, str(JOB), json.dumps(settings.job)]
        if recording:
            command = [*IOSTALL, "run", "-o", str(recording), "--", *command]
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        options = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
        if lab:
            jobs = [
                node.start(*command, env=env, **options)
                for node, env in zip(lab.nodes, lab.rank_environments(), strict=True)
            ]
        else:
            jobs = [subprocess.Popen(command, **options)]
        jobs[0].stdout.readline()
        stepping.set()
        text = "".join(job.communicate(timeout=180)[0] for job in jobs)
        if any(job.returncode for job in jobs):
            log.seek(0)
            raise SystemExit(f"the job failed: {command}\n{log.read()}")
        return json.loads(text[text.index("{") : text.index("}") + 1])["seconds"], str(lab.shared) if lab else None


def measure(case, dataset, folder, sound_seconds):
    """What is already in the folder is kept, so that a changed rule can be scored on the same recordings."""
    if not (folder / "truth.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        seconds, mount = run(case.faulty, dataset, folder)
        if case.sound and repr(case.sound) not in sound_seconds:
            sound_seconds[repr(case.sound)] = run(case.sound, dataset, None)[0]
        lost = 1 - sound_seconds[repr(case.sound)] / seconds if case.sound else 0
        (folder / "truth.json").write_text(json.dumps({"lost": lost, "mount": mount}))
    report = json.loads(
        subprocess.run([*IOSTALL, "report", "--json", folder], stdout=subprocess.PIPE, check=True).stdout
    )
    return json.loads((folder / "truth.json").read_text()), report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the jobs whose name or cause holds this text")
    parser.add_argument("--keep", type=Path, help="keep the recordings here, and reuse those that are there")
    options = parser.parse_args()
    cases = [case for case in CASES if options.k in f"{case.name} {case.cause}"]
    right = close = falsely_blamed = 0
    print("| Job | Planted | Named | Lost, true | Lost, reported |\n|---|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        write_dataset(dataset := Path(scratch) / "dataset")
        sound_seconds = {}
        for case in cases:
            folder = (options.keep or Path(scratch)) / "".join(c if c.isalnum() else "-" for c in case.name)
            truth, report = measure(case, dataset, folder, sound_seconds)
            verdict, causes = report["verdict"], [finding["cause"] for finding in report["findings"]]
            on_storage = case.cause.startswith(STORAGE)
            wrong = [
                what
                for what, holds in (
                    ("cause", verdict["cause"] == case.cause),
                    ("second cause", case.also in (None, *causes)),
                    ("mount", not on_storage or verdict["mount"] == truth["mount"]),
                    ("rank", case.rank in (None, verdict["rank"])),
                )
                if not holds
            ]
            lost = verdict["lost_fraction"] or 0
            is_close = abs(lost - truth["lost"]) <= 0.05
            right, close = right + (not wrong), close + is_close
            falsely_blamed += not on_storage and verdict["storage"] is True
            planted = case.cause + (f", {case.also}" if case.also else "")
            named = ", ".join(causes[:2]) if case.also else verdict["cause"]
            named += f" (**wrong {wrong[0]}**)" if wrong else ""
            print(
                f"| {case.name} | {planted} | {named} | {truth['lost']:.1%} | "
                f"{lost:.1%}{'' if is_close else ' (**off**)'} |",
                flush=True,
            )
    print(f"\nRight first cause, mount and rank: {right} of {len(cases)}")
    print(f"Blamed on storage without a storage problem: {falsely_blamed}")
    print(f"Lost time within 5 points of the truth: {close} of {len(cases)}")
    return int(right < 0.95 * len(cases) or falsely_blamed > 0 or close < len(cases))


sys.exit(main())
