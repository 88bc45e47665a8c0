"""A job stalls on a slow mount; the command that its report ends with cures that; `compare` shows the gain."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from iostall.pacing.agent_client import state_folder
from lab.cluster import Lab
from lab.host import LabError

EXAMPLES = Path(__file__).parents[1] / "examples"


def prepare_tokens(lab: Lab) -> list[str]:
    """Writes the job's data to the storage, and returns its command."""
    (lab.export / "data").mkdir()
    (lab.export / "data/train.bin").write_bytes(os.urandom(20_000_000))
    return ["python", str(EXAMPLES / "tokens.py"), str(lab.shared / "data/train.bin"), str(lab.shared / "output")]


def prepare_trainer(lab: Lab) -> list[str]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if subprocess.run(["python", EXAMPLES / "finetune/prepare.py", lab.export]).returncode:
        raise LabError("the model and the dataset could not be made")
    folders = [str(lab.shared / name) for name in ("model", "data", "output")]
    return ["python", str(EXAMPLES / "finetune/finetune.py"), *folders]


def step(lab: Lab, title: str, command: list[str]) -> None:
    print(f"\n{title}\n$ {shlex.join(command)}\n", flush=True)
    if lab.nodes[0].start(*command).wait():
        raise LabError("that command failed")


def demo(recordings: Path, prepare: Callable[[Lab], list[str]]) -> None:
    with Lab(1, rate="100mbit", latency_seconds=0.002) as lab:
        job = prepare(lab)
        before = str(recordings / "rec")
        title = "1. Train with the data and the checkpoints on a mount of 100 Mbit/s"
        step(lab, title, ["iostall", "run", "-o", before, "--", *job])
        report = subprocess.run(["iostall", "report", before, "--json"], capture_output=True, check=True)
        command = json.loads(report.stdout)["next_command"]
        if command is None:
            raise LabError("the report gives no command to run next")
        step(lab, "2. Paste the command that the report ends with", command)
        step(lab, "3. Compare the two runs", ["iostall", "compare", before, command[command.index("-o") + 1]])
    print("\nNow try your own job: iostall run -- python train.py")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="keep the two recordings in this folder")
    parser.add_argument("--trainer", action="store_true", help="run the tutorial's fine-tune, and not a plain loop")
    parser.add_argument("--check", action="store_true", help="only try whether this machine can make the mount")
    options = parser.parse_args()
    try:
        if options.check:
            Lab(1).close()
            return 0
        with tempfile.TemporaryDirectory(prefix="iostall-demo-", dir="/var/tmp") as scratch:
            # The agent and its files belong to this demo, and not to the user's other jobs.
            os.environ |= {"IOSTALL_STAGE_DIR": scratch, "IOSTALL_AGENT": f"demo{os.getpid()}", "OMP_NUM_THREADS": "1"}
            try:
                demo(options.output or Path(scratch), prepare_trainer if options.trainer else prepare_tokens)
            finally:
                if state := state_folder():
                    shutil.rmtree(state)
    except LabError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


sys.exit(main())
