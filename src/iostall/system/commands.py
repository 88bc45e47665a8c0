"""Finds and runs the vendors' tools whose output the collectors read."""

import os
import shutil

from iostall.system.deadline import run_command

_TIMEOUT_SECONDS = 20.0
_USUAL_FOLDERS = ("/usr/sbin", "/opt/rocm/bin", "/usr/local/cuda/gds/tools")  # often not on PATH


def find(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(_USUAL_FOLDERS))


def output_of(*command: str, timeout_seconds: float = _TIMEOUT_SECONDS) -> str:
    """The tool's stdout and stderr together. Its exit code is unreliable, because the recorder may reap it first."""
    finished = run_command(
        command,
        timeout_seconds=timeout_seconds,
        environment={**os.environ, "LC_ALL": "C"},
        merge_stderr=True,
        new_session=True,
    )
    return finished.stdout.decode(errors="replace")
