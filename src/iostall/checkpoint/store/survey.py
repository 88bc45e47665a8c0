"""What shared storage holds, found by another process: one that has touched a hung mount may never be able to exit."""

import base64
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from iostall.checkpoint.store import shared
from iostall.checkpoint.store.claims import Claim, read_claims
from iostall.checkpoint.store.manifest import MANIFEST, METADATA, Manifest
from iostall.checkpoint.store.shared import SeenMount
from iostall.errors import CheckpointError
from iostall.system.programs import environment_for_iostall
from iostall.units import format_duration


@dataclass(frozen=True)
class Survey:
    problem: str | None = None  # why nothing is known
    mount: SeenMount | None = None  # set if the folder exists
    complete: list[str] = field(default_factory=list)  # or damaged: all that were once committed
    foreign: list[str] = field(default_factory=list)  # DCP checkpoints that iostall did not write
    is_pushed: bool = False  # the folder is itself a checkpoint
    is_hung: bool = False
    has_entries: bool = False
    is_missing: bool = False  # the problem is that its mount, or the folder above it, is not there
    is_removed: bool = False  # and that folder was removed from a mount that answers
    pointed: str | None = None  # the checkpoint that was published last
    claims: list[Claim] = field(default_factory=list)
    manifest: Manifest | None = None  # of a folder that is itself a checkpoint


def survey(destination: Path, last_mount: SeenMount | None, timeout_seconds: float = 30.0) -> Survey:
    process = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import answer; answer()"],
        env=environment_for_iostall(),
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output = process.communicate(pickle.dumps((destination, last_mount)), timeout_seconds)[0]
    except subprocess.TimeoutExpired:
        process.kill()  # and no wait
        return Survey(f"{destination} has not answered for {format_duration(timeout_seconds)}", is_hung=True)
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        return Survey(f"cannot look at {destination}: {last_line}")
    found: Survey = pickle.loads(base64.b64decode(last_line))
    return found


def answer() -> None:
    """The other process's side of ``survey``."""
    print(base64.b64encode(pickle.dumps(look(*pickle.load(sys.stdin.buffer)))).decode())


def look(destination: Path, last_mount: SeenMount | None) -> Survey:
    try:
        mount, exists = shared.locate(destination, last_mount)
        if not exists:
            return Survey()
        entries = os.listdir(destination)
        pointed = shared.pointed_name(destination)
        complete = []
        if pointed and (destination / pointed).is_dir():  # a cached listing may not show it yet
            complete.append(pointed)
        for name in shared.names_in(destination):
            if name != pointed and (destination / name).is_dir() and METADATA in _listing(destination / name):
                complete.append(name)
        foreign = [] if complete else [name for name in (".", *entries) if (destination / name / METADATA).is_file()]
        return Survey(
            mount=mount,
            complete=complete,
            foreign=foreign,
            is_pushed=MANIFEST in entries,
            has_entries=bool(entries),
            pointed=pointed,
            claims=read_claims(destination),
            manifest=shared.manifest_in(destination),
        )
    except shared.MissingMountError as error:
        return Survey(str(error), is_missing=True, is_removed=isinstance(error, shared.MissingParentError))
    except CheckpointError as error:
        return Survey(str(error))
    except OSError as error:
        return Survey(f"cannot read {error.filename or destination}: {error.strerror}")


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:  # retention was quicker
        return []
