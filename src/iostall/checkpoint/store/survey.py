"""What shared storage holds, found by another process: one that has touched a hung mount may never be able to exit."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from iostall.checkpoint.store import shared
from iostall.checkpoint.store.manifest import MANIFEST, METADATA, is_name
from iostall.errors import CheckpointError
from iostall.programs import environment_for_iostall
from iostall.units import format_duration


@dataclass(frozen=True)
class Survey:
    problem: str | None = None  # why nothing is known
    mount: str | None = None  # set if the folder exists
    complete: list[str] = field(default_factory=list)  # or damaged: all that were once committed
    foreign: list[str] = field(default_factory=list)  # DCP checkpoints that iostall did not write
    is_pushed: bool = False  # the folder is itself a checkpoint
    is_hung: bool = False


def survey(destination: Path, last_mount: str | None, timeout_seconds: float = 30.0) -> Survey:
    command = [sys.executable, "-m", "iostall.checkpoint.store.survey", str(destination), last_mount or ""]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, env=environment_for_iostall(), cwd="/", **pipes)  # type: ignore[call-overload]
    try:
        last = process.communicate(timeout=timeout_seconds)[0].decode(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        process.kill()  # and no wait
        return Survey(f"{destination} has not answered for {format_duration(timeout_seconds)}", is_hung=True)
    return Survey(f"cannot look at {destination}: {last}") if process.returncode else Survey(**json.loads(last))


def look(destination: Path, last_mount: str | None) -> Survey:
    try:
        mount, exists = shared.locate(destination, last_mount)
        if not exists:
            return Survey()
        entries = os.listdir(destination)
        pointed = (
            (destination / shared.POINTER).read_text(errors="replace").strip() if shared.POINTER in entries else ""
        )
        complete, foreign = [pointed] * is_name(pointed), []
        for name in shared.names_in(destination):
            if name != pointed and (destination / name).is_dir() and METADATA in _listing(destination / name):
                complete.append(name)
        if not complete:
            foreign = [name for name in (".", *entries) if (destination / name / METADATA).is_file()]
        return Survey(None, mount, complete, foreign, MANIFEST in entries)
    except CheckpointError as error:
        return Survey(str(error))
    except OSError as error:
        return Survey(f"cannot read {error.filename or destination}: {error.strerror}")


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:  # retention was quicker
        return []


if __name__ == "__main__":
    print(json.dumps(asdict(look(Path(sys.argv[1]), sys.argv[2] or None))))
