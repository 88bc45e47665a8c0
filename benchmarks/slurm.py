"""Whether `run`, `watch --job`, `matrix` and a resumed training work under a real Slurm, on the lab's two nodes.

    python -m benchmarks.slurm [watch] [resume] [limit] [epilog] [matrix]

It needs root, and Debian's slurm-wlm and munge.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import chosen, missed, show
from lab import Lab
from lab.slurm import Slurm
from tests.support.running import IOSTALL, JOBS, ROOT, report, wait_for

EXAMPLES = ROOT / "deploy/slurm"
STEPS = 120


def start(lab, settings=""):
    slurm = Slurm(lab, settings)
    slurm.environment |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    return slurm


def untraced(lab, slurm, how):
    """Submits an untraced job that works on node1 and only sleeps on node0."""
    script = (
        f'[ "$SLURM_NODEID" = 0 ] && exec sleep 600; exec {sys.executable} {JOBS}/untraced.py {how} {lab.shared}/data'
    )
    job = slurm.submit(
        "--nodes=2", "--ntasks-per-node=2", f"--wrap=srun --ntasks=2 --ntasks-per-node=1 sh -c '{script}'"
    )
    wait_for(lambda: "working" in log(job))
    return job


def log(job):
    path = Path(f"slurm-{job}.out")
    return path.read_text() if path.exists() else ""


def watched(slurm, job, seconds, *options):
    result = slurm.run(*IOSTALL, "watch", "--job", job, "--duration", seconds, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def blame(result):
    where = [f"{finding['mounts']} of {finding['hosts']}" for finding in result["findings"][:1]]
    return f"{' on '.join([result['verdict']['cause'], *where])}; {len(result['hosts'])} hosts seen"


def blames_node1(result, lab):
    found = [(finding["hosts"], finding["mounts"]) for finding in result["findings"][:1]]
    return found == [(["node1"], [str(lab.shared)])] and len(result["hosts"]) == 2


def watch():
    with Lab(latency_seconds=0.004) as lab:
        slurm = start(lab)
        (lab.export / "data").write_bytes(os.urandom(8 << 20))
        job = untraced(lab, slurm, "read")
        result = watched(slurm, job, 5, "-o", "watched")
        is_met = (
            blames_node1(result, lab)
            and result["verdict"]["storage"]
            and report("watched")["verdict"] == result["verdict"]
        )
        show("`watch --job`, slow reads on node1", blame(result), "that host and mount", is_met)
        with lab.hung_storage():
            result = watched(slurm, job, 8, "-o", lab.shared / "watched")
        is_met = blames_node1(result, lab) and result["verdict"]["cause"] == "storage.hung"
        show("The same while the mount hangs, with `-o` on it", blame(result), "a hang there", is_met)

        def steps():
            return slurm.run("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%j").stdout.split()

        watcher = lab.nodes[0].start(*IOSTALL, "watch", "--job", job, env=slurm.environment, stdout=subprocess.PIPE)
        watcher.stdout.readline()
        assert "iostall-watch" in steps()
        watcher.kill()
        started = time.monotonic()
        wait_for(lambda: "iostall-watch" not in steps())
        outcome = f"its step ends in {time.monotonic() - started:.1f} s, and the job is {slurm.state(job).lower()}"
        show("`watch --job` is killed", outcome, "the job runs on", slurm.state(job) == "RUNNING")
        slurm.run("scancel", job)

        result = watched(slurm, untraced(lab, slurm, "decode"), 5)
        show("`watch --job`, decoding", blame(result), "not storage", not result["verdict"]["storage"])


def train(lab, slurm, name, steps, *options):
    """Submits deploy/slurm's examples, unchanged. Each node has a local disk of its own."""
    local = f"{lab.folder}/{name}-$SLURMD_NODENAME"
    command = f"exec {sys.executable} {EXAMPLES}/train.py {lab.shared}/{name} {local} --steps {steps} --save-every 25"
    return slurm.submit(*options, EXAMPLES / "train.sbatch", "sh", "-c", command)


def finished(slurm, job):
    """Waits for the job. Returns the steps after which it started, and the sum of its final weights."""
    wait_for(lambda: slurm.state(job) in ("COMPLETED", "FAILED"), 300)
    assert slurm.state(job) == "COMPLETED", log(job)
    starts = [int(step) for step in re.findall(r"starting after step (\d+)", log(job))]
    return starts, re.findall("sum to (.*)", log(job))


def resume():
    with Lab() as lab:
        slurm = start(lab)
        job = train(lab, slurm, "whole", STEPS)
        _, weights = finished(slurm, job)
        result = report(f"iostall-{job}")
        seen = (len(result["ranks"]), len(result["hosts"]), result["steps"]["count"], result["run"]["slurm_job_id"])
        outcome = "{} ranks on {} hosts, {} steps, job {}".format(*seen)
        show("`srun iostall run`", outcome, f"2, 2, {STEPS}, {job}", seen == (2, 2, STEPS, job))

        def compare(what, job, starts):
            found = finished(slurm, job)
            outcome = f"starts after {found[0]}, and ends with {'equal' if found[1] == weights else 'other'} weights"
            show(what, outcome, f"{starts}, equal", found == (starts, weights))

        finished(slurm, train(lab, slurm, "ended", 40))
        compare("A job ends at step 40, and the next goes on", train(lab, slurm, "ended", STEPS), [40])

        job = train(lab, slurm, "signalled", STEPS)
        wait_for(lambda: "saved step 25" in log(job), 120)
        slurm.run("scancel", "--signal=USR1", job)
        (step,) = wait_for(lambda: re.findall(r"preempted after step (\d+)", log(job)))
        compare("SIGUSR1, and it requeues itself", job, [0, int(step)])
        attempts = report(f"iostall-{job}")["run"]["attempts"]
        show("Its recording", f"{attempts} attempts", "2", attempts == 2)


def limit():
    with Lab() as lab:
        slurm = start(lab)
        job = train(lab, slurm, "limited", 10**6, "--time=4")  # so Slurm signals it within its first minute
        pattern = r"preempted after step (\d+).*?starting after step (\d+)"
        saved, resumed = wait_for(lambda: re.findall(pattern, log(job), re.S), 200)[0]
        outcome = f"saves step {saved}, and starts after {resumed}"
        show("Slurm's own signal before the time limit", outcome, "the same step", saved == resumed)


def epilog():
    with Lab(1) as lab:
        script = lab.folder / "epilog"
        program = Path(sys.executable).with_name("iostall")
        script.write_text(f"#!/bin/sh\nIOSTALL={program} exec {EXAMPLES}/epilog.sh\n")
        script.chmod(0o755)
        slurm = start(lab, f"Epilog={script}")
        (lab.folder / "saved").mkdir()
        data = os.urandom(40 << 20)
        (lab.folder / "saved/weights").write_bytes(data)
        # The job kills its agent, as Slurm does where it tracks processes by cgroup.
        agent = "$(iostall checkpoint status --json | grep agent_pid | tr -dc 0-9)"
        push = f"iostall checkpoint push --no-wait {lab.folder}/saved {lab.shared}/flushed"
        job = slurm.submit(f"--wrap={push} && kill -9 {agent} && [ ! -e {lab.shared}/flushed ]")
        finished(slurm, job)
        copy = lab.export / "flushed/weights"
        is_met = copy.exists() and copy.read_bytes() == data
        show("A job ends before its flush", "flushed" if is_met else "not flushed", "the epilog flushes it", is_met)


def matrix():
    with Lab() as lab:
        slurm = start(lab)
        done = slurm.run("srun", "--nodes=2", *IOSTALL, "matrix", lab.shared, "--quick", "--json", "-o", "matrix")
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        links = sorted({link for constraint in result["constraints"] for link in constraint["links"]})
        outcome = f"{result['verdict']} on {', '.join(links)} in {result['cluster']['wall_seconds']:.0f} s"
        is_met = (result["verdict"], links, done.returncode) == ("fail", ["node0:eth0", "node1:eth0"], 1)
        show("`srun iostall matrix --quick` on one shared link", outcome, "fails, links named", is_met)


def main():
    cases = chosen((watch, resume, limit, epilog, matrix), __doc__)
    with tempfile.TemporaryDirectory(prefix="iostall-slurm-") as folder:
        os.chdir(folder)
        for case in cases:
            case()
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
