"""How much CPU a process may use: its affinity, and the quota of its control group (version 1 or 2)."""

import os
from pathlib import Path

from iostall.system.procfs import read_optional


def cpu_limits(proc: Path, sys: Path, pid: int) -> dict[str, float | None]:
    quotas = []
    for line in read_optional(proc / str(pid) / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = sys / "fs/cgroup" / controllers / str(level).lstrip("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(read_optional(folder / name) for name in files).split()
            if len(numbers) == 2 and all(map(str.isdecimal, numbers)):  # no limit reads "max" or -1
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return {"allowed": len(os.sched_getaffinity(pid)), "quota": min(quotas, default=None)}
