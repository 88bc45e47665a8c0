"""From a checkpoint storm to a verified fix, in the lab. It prints each command and what that says.

    scripts/story [FOLDER]

It needs root, and takes about ten minutes. Run nothing else meanwhile. What it records is kept in FOLDER.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import harmonic_mean

from benchmarks.table import missed, show
from iostall.pacing.policy import read_policy
from lab import Lab, unavailable
from tests.support.running import ROOT

POLICY = "tuned/policy.toml"
STAGE = "--stage $SHARED/data --stage-dir $LOCAL"
FIXED = "python train.py $SHARED/data $SHARED/run2 --local $LOCAL/ckpt"


class Story:
    def __init__(self, lab):
        self.lab = lab

    def tell(self, text):
        print(f"\n## {text}", flush=True)

    def run(self, command, *, everywhere=True, codes=(0,)):
        """Runs a shell command, and returns what the first node printed."""
        print(f"\n{'every node' if everywhere else 'node0'}$ {command}", flush=True)
        places = list(zip(self.lab.nodes, self.lab.rank_environments(), strict=True))
        if not everywhere:
            places = places[:1]
        started = []
        for node, environment in places:
            environment |= {"SHARED": str(self.lab.shared), "LOCAL": os.path.abspath(f"disk-{node.name}")}
            environment |= {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
            }
            with open(f"{node.name}.log", "a") as log:
                output = log if started else subprocess.PIPE
                options = {"env": environment, "stdout": output, "stderr": subprocess.STDOUT, "text": True}
                started.append(node.start("sh", "-c", command, **options))
        lines = []
        for line in started[0].stdout:
            print(line.replace(str(self.lab.shared), "$SHARED"), end="", flush=True)
            lines.append(line)
        exit_codes = [process.wait() for process in started]
        code = next(filter(None, exit_codes), 0)
        if code not in codes:
            sys.exit(f"story: the command exited with {code}")
        return "".join(lines)


def warm_speed(output):
    return harmonic_mean([float(speed) for speed in re.findall(r"epoch \d+: ([\d.]+) samples/s", output)[1:]])


def seconds_until_durable(run):
    """A checkpoint's name ends with the time of its save, and its .metadata is written last."""
    seconds = []
    for folder in sorted(run.glob("step-*")):
        saved_at = int(folder.name[-13:], 16) / 1e6
        seconds.append((folder / ".metadata").stat().st_mtime - saved_at)
    return seconds


def find(story):
    story.tell("Find: the job as it is")
    speed = warm_speed(story.run("iostall run -o before -- python train.py $SHARED/data $SHARED/run1"))
    story.run("iostall report before --all --html before.html", everywhere=False)
    story.tell("The path, on paper and as it is set up")
    links = "--nics 400Mbit/s --uplinks 400Mbit/s --storage-bandwidth 50MB/s"
    story.run(f"iostall plan --like before {links}", everywhere=False, codes=(0, 1))
    story.run("iostall audit --path $SHARED --ping", everywhere=False)
    return speed


def prove(story):
    story.tell("Prove: the same traffic, measured")
    story.run("iostall matrix $SHARED --like before --quick -o unpaced", codes=(1,))
    story.tell("The rate at which checkpoints do no harm")
    story.run("iostall matrix $SHARED --like before --quick --tune -o tuned", codes=(0, 1, 3))
    story.run(f"cat {POLICY}", everywhere=False)


def fix(story):
    story.tell("Fix: stage the data, and save to the local disk first")
    story.run(f"iostall stage fill $SHARED/data --dir $LOCAL --policy {POLICY}")
    speed = warm_speed(story.run(f"iostall run -o after {STAGE} --stage-immutable --policy {POLICY} -- {FIXED}"))
    story.run("iostall compare before after", everywhere=False)
    story.tell("The best that this job can do: local data, no checkpoints, no iostall")
    return speed, warm_speed(story.run(f"python train.py {shlex.quote(str(story.lab.export))}/data"))


def outage(story):
    story.tell("The storage's uplink is cut. The job restarts from the local disks")
    story.lab.switch.run("ip", "link", "set", "storage-0", "down")
    restart = f"iostall run -o restart {STAGE} --stage-unchecked --policy {POLICY} -- {FIXED}"
    output = story.run(restart)
    story.lab.switch.run("ip", "link", "set", "storage-0", "up")
    return output


def main():
    if reason := unavailable():
        sys.exit(f"story: {reason}")
    folder = sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="iostall-story-", dir="/var/tmp")
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    if os.listdir():
        sys.exit(f"story: {folder} is not empty")
    shutil.copy(ROOT / "examples/storm/train.py", ".")
    started = time.monotonic()
    with Lab() as lab:
        subprocess.run([sys.executable, "train.py", lab.export / "data", "--make"], check=True)
        story = Story(lab)
        before = find(story)
        prove(story)
        after, best = fix(story)
        durable = seconds_until_durable(lab.export / "run2")
        restarted = outage(story)
    for disk in Path().glob("disk-*"):
        shutil.rmtree(disk)
    objective = read_policy(Path(POLICY)).writes.recovery_objective_seconds
    story.tell(f"In {(time.monotonic() - started) / 60:.0f} minutes. The recordings are in {os.getcwd()}\n")
    print("| | Measured | Target |\n|---|---|---|")
    show("Warm epochs before the fix", f"{before:.0f} samples/s, {before / best:.1%} of {best:.0f}", "", True)
    show("And after it", f"{after:.0f} samples/s, {after / best:.1%}", "95%", after >= 0.95 * best)
    slowest = f"{len(durable)} of 4, within {max(durable):.1f} s"
    show("Checkpoints durable", slowest, f"{objective:.1f} s", len(durable) == 4 and max(durable) <= objective)
    step = re.search(r"starting at step (\d+)", restarted)[1]
    show("Restart without the uplink", f"from step {step}", "step 200", step == "200" and "epoch 8:" in restarted)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
