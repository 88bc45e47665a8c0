"""Describes a run before it starts. The scheduler's ids are all that is kept of the environment."""

import os
import time
from collections.abc import Mapping
from typing import Any

from iostall import __version__
from iostall.formats import mountinfo
from iostall.formats.redact import redact_command
from iostall.system.procfs import KernelFile, read_optional

_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")


def describe_run(command: list[str], environment: Mapping[str, str]) -> dict[str, Any]:
    system = os.uname()
    network = os.stat("/proc/self/ns/net").st_ino if os.path.exists("/proc/self/ns/net") else 0
    mounts = mountinfo.parse(KernelFile("/proc/self/mountinfo").text())
    return {
        "written_by": __version__,
        "host": system.nodename,
        # Parts with the same value here share their counters, as tasks on one node do.
        "node": f"{read_optional('/proc/sys/kernel/random/boot_id') or system.nodename}/{network}",
        "kernel": system.release,
        "monotonic_ns": time.monotonic_ns(),
        "wall_ns": time.time_ns(),
        "command": redact_command(command, [mount.point for mount in mounts]),
        "job": {name.lower(): environment[name] for name in _JOB_VARIABLES if name in environment},
    }


def default_output(environment: Mapping[str, str]) -> str:
    """Under Slurm the name holds the job's id, so that all tasks and attempts of a job use the same directory."""
    job = environment.get("SLURM_JOB_ID", "")
    return f"iostall-{job}" if job.isdecimal() else time.strftime("iostall-%Y%m%d-%H%M%S")
