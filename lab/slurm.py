"""A real Slurm on the nodes of a lab, from Debian's slurm-wlm and munge.

Its key, settings and state lie in the lab's folder, and its daemons run in the lab's namespaces. So they listen on
the lab's network alone, and end with the lab.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lab.cluster import Lab
from lab.host import Host, LabError

_PATH = f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}:/usr/sbin"  # job scripts call `iostall` by name
_START_SECONDS = 40
_SETTINGS = """\
ClusterName=lab
SlurmctldHost=node0
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
# The machine's cgroups are left alone.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=5
NodeName=node[0-{last}] CPUs=2
PartitionName=lab Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Commands run on the first node, which is also the controller. ``settings`` are more lines for slurm.conf."""

    def __init__(self, lab: Lab, settings: str = "") -> None:
        missing = [name for name in ("munged", "slurmctld", "slurmd", "srun") if not shutil.which(name, path=_PATH)]
        if missing:
            raise LabError(f"Slurm needs {', '.join(missing)}: apt-get install slurm-wlm munge")
        self._head = lab.nodes[0]
        self.folder = lab.folder / "slurm"
        (self.folder / "state").mkdir(parents=True)
        common = _SETTINGS.format(folder=self.folder, last=len(lab.nodes) - 1)
        (self.folder / "slurm.conf").write_text(f"{common}{settings}\n")
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would ask systemd for a scope
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        self.environment |= {"PATH": _PATH, "SLURM_CONF": str(self.folder / "slurm.conf")}

        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
        self._serve(self._head, "munged", "--foreground", f"--socket={self.folder}/munge.socket", *files)
        self._serve(self._head, "slurmctld", "-D")
        for node in lab.nodes:
            # Like a real node, it sees only its own processes. The shell reaps their orphans.
            apart = ("unshare", "--pid", "--fork", "--mount-proc")
            self._serve(node, *apart, "sh", "-c", f"slurmd -D -N {node.name} & wait")
        deadline = time.monotonic() + _START_SECONDS
        while self.run("sinfo", "--noheader", "--format=%t %D").stdout.split() != ["idle", str(len(lab.nodes))]:
            if time.monotonic() > deadline:
                raise LabError(f"Slurm did not come up:\n{(self.folder / 'daemons.log').read_text()[-2000:]}")
            time.sleep(0.3)

    def run(self, *words: object, timeout: float = 300, **options: Any) -> subprocess.CompletedProcess[str]:
        command = self._head.command(*words)
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=timeout, **options)

    def submit(self, *arguments: object) -> str:
        """Submits a batch job, and returns its id."""
        result = self.run("sbatch", "--parsable", *arguments)
        if result.returncode:
            raise LabError(f"sbatch failed: {result.stderr.strip()}")
        return result.stdout.strip()

    def state(self, job: str) -> str:
        """The job's state, such as PENDING, RUNNING or COMPLETED."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").stdout.strip()

    def _serve(self, host: Host, *words: object) -> None:
        with open(self.folder / "daemons.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            host.start(*words, env=self.environment, start_new_session=True, **streams)
