"""Warm epochs of the libraries that open files in C, staged from the lab's mount, beside a local copy.

    python -m benchmarks.readers [arrow] [images] [databases] [media] [models]

One script runs four times side by side: on a local copy, staged by default, staged with --stage-immutable, and on the
mount. They take turns, an epoch at a time. It needs root. Run nothing else meanwhile.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.table import chosen, missed, ratios, show
from lab import Lab
from tests.support.running import IOSTALL

ROUNDS = 9
STAGED = {"default": [], "immutable": ["--stage-immutable"]}
JOB = [sys.executable, Path(__file__).with_name("job.py")]
BARE_OPENS = """
import glob, os, sys, time
paths = glob.glob(f"{sys.argv[1]}/*")
started = time.monotonic()
for path in paths:
    os.close(os.open(path, os.O_RDONLY))
print((time.monotonic() - started) / len(paths))
"""


def arrow():
    return ["datasets, Arrow", "datasets, Parquet", "PyArrow, Parquet"]


def images():
    return ["OpenCV", "torchvision"] if find_spec("torchvision") else ["OpenCV"]


def databases():
    return ["LMDB", "SQLite"]


def media():
    return ["PyAV", "soundfile"]


def models():
    return ["FAISS", "Transformers"]


@contextlib.contextmanager
def started_jobs(lab):
    commands = {"local": [*JOB, "copy"], "no cache": [*JOB, lab.shared]}
    for way, options in STAGED.items():
        stage = ["--stage", lab.shared, "--stage-dir", "cache", *options]
        commands[way] = [*IOSTALL, "run", "-o", way, *stage, "--", *JOB, lab.shared]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open("jobs.log", "w"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        yield {way: stack.enter_context(lab.nodes[0].start(*command, **pipes)) for way, command in commands.items()}


def epoch(process, library):
    """Returns the seconds and the checksum."""
    print(library, file=process.stdin, flush=True)
    line = next((line for line in process.stdout if line.startswith("epoch ")), None)  # libraries print there too
    assert line, Path("jobs.log").read_text()
    return json.loads(line.removeprefix("epoch "))


def sent_bytes(lab):
    return int(lab.storage.run("cat", "/sys/class/net/eth0/statistics/tx_bytes"))


def race(lab, jobs, library, size_bytes):
    """The first epoch starts the workers, so it is not timed. Its bytes count, since it opens the mapped files."""
    seconds = defaultdict(list)
    sent = Counter()
    checksums = set()
    ways = deque(["local", *STAGED])
    for _ in range(1 + ROUNDS):
        ways.rotate()
        for way in ways:
            before = sent_bytes(lab)
            took, checksum = epoch(jobs[way], library)
            sent[way] += sent_bytes(lab) - before
            seconds[way].append(took)
            checksums.add(checksum)
    for _ in range(2):
        uncached_seconds, checksum = epoch(jobs["no cache"], library)
        checksums.add(checksum)
    assert len(checksums) == 1, f"{library} read other bytes"
    local = seconds["local"][1:]
    for way in STAGED:
        ratio, text = ratios(seconds[way][1:], local)
        share = sent[way] / ((1 + ROUNDS) * size_bytes)
        times = f"{median(seconds[way][1:]):.3f} s, local {median(local):.3f} s, no cache {uncached_seconds:.3f} s"
        measured = f"{text} of local: {times}; {share:.2%} of the bytes on the link"
        show(f"Warm epoch, {library}, {way}", measured, "1.05; 1%", ratio <= 1.05 and share < 0.01)


def show_bare_open(lab):
    """No check that sees a change as soon as the mount does can cost less."""
    seconds = float(lab.nodes[0].run(sys.executable, "-c", BARE_OPENS, lab.shared / "jpeg"))
    show("Opening and closing a file on the mount, without iostall", f"{seconds * 1e3:.2f} ms", "", True)


def main():
    libraries = [library for part in chosen((arrow, images, databases, media, models), __doc__) for library in part()]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Lab(1) as lab:
        os.chdir(folder)
        os.environ.update(OMP_NUM_THREADS="1", HF_HOME=f"{folder}/hf", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        from benchmarks.readers import data  # the libraries read those variables as they are imported

        with contextlib.redirect_stdout(sys.stderr):
            data.write_all(Path("copy"))
        wanted = {data.FOLDERS[library] for library in libraries}
        for name in wanted | {"jpeg"}:
            shutil.copytree(f"copy/{name}", lab.export / name)
        time.sleep(2.1)  # the lab's file system keeps times to the second
        lab.nodes[0].run(*IOSTALL, "stage", "fill", lab.shared, "--dir", "cache")  # beside a job it would be paced
        with started_jobs(lab) as jobs:
            for library in libraries:
                files = Path("copy", data.FOLDERS[library]).rglob("*")
                race(lab, jobs, library, sum(path.stat().st_size for path in files))
        show_bare_open(lab)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
