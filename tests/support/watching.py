"""Stand-ins for processes and for Slurm, as `iostall watch` sees them."""

import os
from pathlib import Path

from tests.support.hosts import PROC, install, write


def process(pid, parent, name="python", cmdline="", cgroup="0::/", may_inspect=True, group=None):
    status = f"Name:\t{name}\nTgid:\t{group or pid}\nUid:\t1000\t1000\n"
    stat = f"{pid} ({name}) S {parent}{' 0' * 20}"
    files = {"stat": stat, "status": status, "comm": name, "cmdline": cmdline, "cgroup": cgroup, f"task/{pid}/stat": ""}
    write(PROC / str(pid), files | {"ns/net": ""})
    if may_inspect:
        (PROC / str(pid) / "ns/mnt").symlink_to("mnt:[1]")


def stand_in_for_slurm(monkeypatch, srun):
    install(monkeypatch, "squeue", f"47 RUNNING {os.getuid()} me gpu[1-2]\n")
    install(monkeypatch, "scontrol", "gpu1\ngpu2\n")
    install(monkeypatch, "srun", "")
    Path("bin/srun").write_text(f'#!/bin/bash\necho "$* ${{SLURM_NTASKS-unset}}" > srun.arguments\n{srun}\n')
