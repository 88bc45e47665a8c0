"""Runs a vendor's tool for a source, apart from the job."""

import contextlib
import os
import shutil
import signal
import subprocess

_TIMEOUT_SECONDS = 20.0
_USUAL_FOLDERS = ("/usr/sbin", "/opt/rocm/bin", "/usr/local/cuda/gds/tools")  # often not on PATH

running: set[int] = set()  # so that the recorder does not take them for the job's processes


def find(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(_USUAL_FOLDERS))


def output_of(*command: str, timeout_seconds: float = _TIMEOUT_SECONDS) -> str:
    """Errors included. The exit code is not to be had: the recorder reaps every child, and may be first."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "LC_ALL": "C"},
        cwd="/",
        start_new_session=True,
    ) as process:
        running.add(process.pid)
        try:
            return process.communicate(timeout=timeout_seconds)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise TimeoutError(f"{os.path.basename(command[0])} gave no answer") from None
        finally:
            running.discard(process.pid)
