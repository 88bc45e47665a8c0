"""Verdicts and step counts for ordinary Trainer and Lightning scripts: healthy, on slow storage and short of CPU.

    python -m benchmarks.frameworks [trainer] [lightning]

The scripts read their data from the lab's mount, so it needs root. `trainer` downloads distilgpt2 (350 MB) and
needs 1 GB of temporary space. Run nothing else meanwhile.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks.table import chosen, missed, show
from lab import Lab
from tests.support.running import IOSTALL, outcome, python, report

HERE = Path(__file__).parent
LICENCES = Path("/usr/share/common-licenses")
CORE = str(min(os.sched_getaffinity(0)))


@dataclass(frozen=True)
class Case:
    name: str
    cause: str
    lab: dict = field(default_factory=dict)
    prefix: tuple[str, ...] = ()
    busy_neighbours: int = 0


TRAINER = [
    Case("healthy", "healthy"),
    Case("small files at 30 ms a request", "storage.metadata", lab={"latency_seconds": 0.03}),
    Case("a busy neighbour on every core", "host.cpu_starved", busy_neighbours=len(os.sched_getaffinity(0))),
]
LIGHTNING = [
    Case("healthy", "healthy"),
    Case("a 20 Mbit/s link", "storage.bandwidth", lab={"rate": "20mbit"}),
    Case("the loop and its workers on one core", "host.cpu_starved", prefix=("taskset", "-c", CORE)),
]


def write_documents(folder):
    """The training files make no whole number of steps, so an epoch's last step is a short one."""
    text = "".join(path.read_text() for path in sorted(LICENCES.iterdir()))
    pieces = (text[start : start + 4000] for start in range(0, len(text), 4000))
    for split, count in (("train", 26), ("validation", 4)):
        (folder / split).mkdir(parents=True)
        for number in range(count):
            (folder / split / f"{number:03d}.txt").write_text(next(pieces))


def write_photos(folder):
    """Noise with its class's tint, about 110 kB each. Here too an epoch's last step is a short one."""
    noise = np.random.default_rng(0)
    for split, count in (("train", 60), ("validation", 4)):
        for name, tint in zip(("red", "green", "blue"), np.eye(3, dtype=np.uint8) * 55, strict=True):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = noise.integers(0, 200, (375, 500, 3), np.uint8) + tint
                Image.fromarray(pixels).save(folder / split / name / f"{number:03d}.jpg")


@contextlib.contextmanager
def lab_for(case):
    """Yields a lab with the folder ``data`` on its mount. The busy neighbours end with the lab."""
    with Lab(1, **case.lab) as lab:
        shutil.copytree("data", lab.export / "data")
        for _ in range(case.busy_neighbours):
            lab.nodes[0].start(*python("while True: pass"))
        yield lab


def trace(lab, command, **environment):
    """Runs the command under iostall. Returns the framework's own count of steps, and the report."""
    for folder in ("rec", "output"):
        shutil.rmtree(folder, ignore_errors=True)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": os.environ | environment}
    result = outcome(lab.nodes[0].start(*IOSTALL, "run", "-o", "rec", "--", *command, **options))
    if result.returncode or "iostall: warning" in result.stderr:
        sys.exit(f"the job failed, or iostall warned: {command}\n{result.stderr}")
    return int(re.search(r"^global_step (\d+)$", result.stdout, re.MULTILINE)[1]), report()


def score(framework, cases, script, *arguments, **environment):
    """The first case is the healthy one. Its median step shows what the others lose by the clock."""
    step_seconds = []
    for case in cases:
        with lab_for(case) as lab:
            command = [*case.prefix, sys.executable, HERE / script, lab.shared / "data", "output", *arguments]
            own_steps, result = trace(lab, command, **environment)
        verdict = result["verdict"]
        steps = result["steps"]["count"]
        mount = str(lab.shared) if case.cause.startswith("storage.") else None
        place = " on the mount" if verdict["mount"] == str(lab.shared) else ""
        step_seconds.append(result["steps"]["p50_seconds"])
        by_clock = ""
        if case is not cases[0]:
            by_clock = f" ({1 - step_seconds[0] / step_seconds[-1]:.0%} by the clock)"
        show(
            f"{framework}, {case.name}",
            f"`{verdict['cause']}`{place}, {verdict['lost_fraction'] or 0:.0%} lost{by_clock}; {steps} steps",
            f"`{case.cause}`; its own {own_steps} steps",
            (verdict["cause"], verdict["mount"], steps) == (case.cause, mount, own_steps),
        )


def trainer():
    # The model is downloaded first, since the lab's nodes reach nothing outside the lab.
    model = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    write_documents(Path("data"))
    score("Trainer", TRAINER, "finetune.py", "--model", model)


def lightning():
    write_photos(Path("data"))
    score("Lightning", LIGHTNING, "classify.py", OMP_NUM_THREADS="1")  # as under torchrun: the workers need a core


def main():
    for part in chosen((trainer, lightning), __doc__):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            part()
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
