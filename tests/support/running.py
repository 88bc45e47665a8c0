"""Drives the real command line. Tests run in a folder of their own, and record to ``rec`` there."""

import json
import subprocess
import sys
import time
from pathlib import Path

from iostall.analysis.timeline import Timeline
from iostall.recording.reader import open_parts

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests/support/jobs"
IOSTALL = [sys.executable, "-m", "iostall"]
RUN = [*IOSTALL, "run", "-o", "rec", "--"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def iostall(*arguments, **options):
    return subprocess.run([*IOSTALL, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def start_on_every_node(lab, *arguments):
    places = zip(lab.nodes, lab.rank_environments(), strict=True)
    return [node.start(*IOSTALL, *arguments, env=environment, **PIPES) for node, environment in places]


def outcome(process, timeout=240):
    output = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def on_every_node(lab, *arguments, timeout=240):
    """Runs an iostall command on every node, and returns the results by rank."""
    return [outcome(process, timeout) for process in start_on_every_node(lab, *arguments)]


def python(code):
    return [sys.executable, "-c", code]


def job(name, *arguments, ranks=1):
    launcher = []
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return [sys.executable, *launcher, str(JOBS / f"{name}.py"), *map(str, arguments)]


def trace(command, output="rec", **options):
    """Runs a job that must succeed, and without a warning."""
    result = iostall("run", "-o", output, "--", *command, **options)
    assert result.returncode == 0, result.stderr
    assert "iostall: warning" not in result.stderr
    return result


def report(*arguments):
    result = iostall("report", "--json", *(arguments or ["rec"]))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def timelines(directory="rec"):
    """The timelines of the processes that stepped."""
    parts = open_parts([Path(directory)])[0]
    found = [Timeline(part, owner, part.extent[0]) for part in parts for owner in part.by_id("process")]
    return [timeline for timeline in found if timeline.count]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def descendants(pid):
    """The process ids of all descendants, by name."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            head, _, tail = path.read_text().rpartition(")")
        except OSError:
            continue
        if int(tail.split()[1]) == pid:
            found |= {head.partition("(")[2]: int(path.parent.name)} | descendants(int(path.parent.name))
    return found


def warnings(stderr):
    return [line for line in stderr.splitlines() if line.startswith("iostall: warning")]
