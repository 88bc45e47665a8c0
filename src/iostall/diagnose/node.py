"""What one host's counters say about the paths that a job used."""

import re
from functools import cached_property

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, ratio, summed
from iostall.analysis.samples import WRITING, Samples
from iostall.diagnose.links import Link, LinkLoad, Transport, find_links, find_storage_load
from iostall.formats.diskstats import SECTOR_BYTES
from iostall.recording.reader import Part, Record
from iostall.recording.schema import Kind
from iostall.signals.counters import Entity, HostCounters

TICKS_PER_SECOND = 100
_CPU_STATES = ("user", "nice", "system", "irq", "softirq", "steal")
_LUSTRE_NETWORK = re.compile(r"(?:^|@)(tcp|o2ib|kfi)\d*:/")  # a recording keeps the source from its last @ on


class Node:
    """With one `iostall run` for each task, a node has several parts. They share its counters."""

    def __init__(self, parts: list[Part], origin: float) -> None:
        self.parts = parts
        self.host = parts[0].host
        self.samples: list[Samples] = []  # of all the node's processes; the survey fills this in
        self._counters = {part: HostCounters(part, origin) for part in parts}
        self._sums: dict[object, Curve] = {}
        self._main = max(parts, key=lambda part: part.extent[1] - part.extent[0])
        self.counters = self._counters[self._main]

    @cached_property
    def mounts(self) -> dict[str, Record]:
        """Another container may have another mount at the same point. The one that the job waited on wins."""
        found = {mount["point"]: mount for part in self.parts for mount in part.records("mount")}
        for part in self.parts:
            waited_on = {record["target"] for record in part.records("path")}
            found |= {mount["point"]: mount for mount in part.records("mount") if mount["id"] in waited_on}
        return found

    def place(self, point: str, states: tuple[int, ...], path: str | None = None) -> str:
        """A mount, its type, and a file that was waited for there: ``path``, or else one of a fetch or a save."""
        found = [
            record
            for part in self.parts
            for record in part.records("path")
            if record["state"] in states and part.by_id("mount").get(record["target"], {}).get("point") == point
        ]
        found.sort(key=lambda record: record.get("activity") != Kind.NONE)
        if path is None and found:
            path = found[-1]["path"]
        example = f", such as {path.removeprefix(point + '/')}" if path else ""
        return f"{point} ({self.mounts[point]['fstype']}){example}"

    def disk_names(self, point: str) -> list[str]:
        """A mount's block device and all that it is built on, each before those below it."""
        mount = self.mounts[point]
        if mount.get("disks"):
            return list(mount["disks"])
        numbered = [
            disk.name for disk in self.counters.entities("disks") if disk.about.get("device") == mount["device"]
        ]
        if not numbered and mount["source"].startswith("/dev/"):
            return [mount["source"].removeprefix("/dev/")]
        return numbered[:1]

    def disks(self, point: str) -> list[Entity]:
        """Those of ``disk_names`` that keep statistics."""
        by_name = {disk.name: disk for disk in self.counters.entities("disks")}
        return [by_name[name] for name in self.disk_names(point) if name in by_name]

    def disk_bytes(self, point: str, intervals: Intervals) -> Floats:
        """What the disks at the bottom of a mount moved, also for the other volumes and partitions on them."""
        disks = self.disks(point)
        lowest = [disk for disk in disks if not disk.about.get("stacked")] or disks[:1]
        sectors = (disk.within(column, intervals) for disk in lowest for column in ("read_sectors", "write_sectors"))
        return summed(sectors, len(intervals)) * SECTOR_BYTES

    @cached_property
    def links(self) -> list[Link]:
        return find_links(self.counters)

    def transport(self, point: str) -> Transport | None:
        """Only NFS and Lustre say which they use."""
        for nfs in self.counters.entities("nfs"):
            if nfs.name == point and nfs.about.get("transport"):
                return Transport.RDMA if nfs.about["transport"] == "rdma" else Transport.IP
        mount = self.mounts[point]
        if mount["fstype"] == "lustre" and (network := _LUSTRE_NETWORK.search(mount["source"])):
            return Transport.IP if network[1] == "tcp" else Transport.RDMA
        return None

    def storage_link(self, point: str, intervals: Intervals, direction: str) -> LinkLoad | None:
        return find_storage_load(self.links, self.transport(point), direction, intervals)

    def by_ranks(self, column: str, intervals: Intervals) -> Floats:
        """A counter of the traced processes and of everything that they started."""
        if column not in self._sums:
            processes = (entity for counters in self._counters.values() for entity in counters.entities("processes"))
            ranks = (process for process in processes if process.about.get("group") == "rank")
            self._sums[column] = Curve.sum_of(process.curve(column) for process in ranks)
        return self._sums[column].within(intervals)

    def blocked_on(self, point: str, *, saving: bool = False) -> Curve:
        """Thread-seconds of all the node's processes. With ``saving``, only of writes beside the loop or in a save."""
        if (point, saving) not in self._sums:
            curves = []
            for samples in self.samples:
                chosen = samples.on_mount(point)
                if saving:
                    chosen &= samples.in_state(*WRITING) & (samples.helper | (samples.activity == Kind.CHECKPOINT))
                curves.append(samples.curve(chosen))
            self._sums[point, saving] = Curve.sum_of(curves)
        return self._sums[point, saving]

    @cached_property
    def other_processes(self) -> list[Entity]:
        """Busy processes outside the job. A sibling task's ranks and workers look like those, and are left out."""
        processes = [process for process in self.counters.entities("processes") if process.about.get("group") != "rank"]
        processes = [process for process in processes if process.name != "iostall-fill"]  # it reads for the job
        names = {process.get("name") for part in self.parts for process in part.records("process")} | {"pt_data_worker"}
        ranks = {process["pid"] for part in self.parts for process in part.records("process")}
        return [
            process
            for process in processes
            if process.about.get("pid") not in ranks and (len(self.parts) == 1 or process.name not in names)
        ]

    def users_of(self, point: str) -> list[Entity]:
        """The processes outside the job that have held files on a mount open."""
        mounts = self._main.by_id("mount")
        device = self.mounts[point]["device"]
        pids = {
            use["pid"] for use in self._main.records("uses") if mounts.get(use["target"], {}).get("device") == device
        }
        return [process for process in self.other_processes if process.about.get("pid") in pids]

    @cached_property
    def cpus(self) -> int | None:
        return next((cpu.about.get("cpus") for cpu in self.counters.entities("cpu")), None)

    def busy_cores(self, intervals: Intervals) -> float:
        ticks = sum(self.counters.total("cpu", f"{state}_ticks", intervals) for state in _CPU_STATES)
        return ratio(ticks / TICKS_PER_SECOND, intervals.seconds.sum())

    def job_cores(self, intervals: Intervals) -> float:
        return ratio(float(np.sum(self.by_ranks("cpu_ticks", intervals))) / TICKS_PER_SECOND, intervals.seconds.sum())


def busiest(processes: list[Entity], columns: tuple[str, ...], intervals: Intervals) -> str:
    """Name the busiest processes, to end a sentence: ``: rsync (pid 95), ...``. Parents inherit children's counts."""
    amounts = {process: sum(process.total(column, intervals) for column in columns) for process in processes}
    top = sorted(amounts, key=lambda process: -amounts[process])[:2]
    top = [process for process in top if amounts[process] > amounts[top[0]] / 4]
    names = [f"{process.name} (pid {process.about.get('pid')})" for process in top]
    return f": {', '.join(names)}, finished children included" if names else ""
