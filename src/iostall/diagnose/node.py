"""What one host's counters say about the paths that a job used."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals, ratio
from iostall.analysis.samples import WRITING, Samples
from iostall.formats.diskstats import SECTOR_BYTES
from iostall.recording.reader import Part, Record
from iostall.recording.schema import Kind
from iostall.signals.counters import Entity, HostCounters
from iostall.signals.thresholds import CARRIER_BYTES_PER_SECOND

TICKS_PER_SECOND = 100
_CPU_STATES = ("user", "nice", "system", "irq", "softirq", "steal")


@dataclass(frozen=True)
class LinkLoad:
    """One direction of an interface."""

    interface: Entity
    bytes_per_second: float
    capacity: float | None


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

    def place(self, point: str, states: tuple[int, ...]) -> str:
        """A mount, its type, and a file there that was waited for: in a fetch or a save, if there is one."""
        found = [
            record
            for part in self.parts
            for record in part.records("path")
            if record["state"] in states and part.by_id("mount").get(record["target"], {}).get("point") == point
        ]
        found.sort(key=lambda record: record.get("activity") != Kind.NONE)
        example = f", such as {found[-1]['path'].removeprefix(point + '/')}" if found else ""
        return f"{point} ({self.mounts[point]['fstype']}){example}"

    def disk(self, point: str) -> Entity | None:
        mount = self.mounts[point]
        for disk in self.counters.entities("disks"):
            # Btrfs has device numbers of its own, but names its disk.
            if disk.about.get("device") == mount["device"] or f"/dev/{disk.name}" == mount["source"]:
                return disk
        return None

    @staticmethod
    def disk_bytes(disk: Entity, intervals: Intervals) -> Floats:
        return (disk.within("read_sectors", intervals) + disk.within("write_sectors", intervals)) * SECTOR_BYTES

    @cached_property
    def links(self) -> list[Entity]:
        return [link for link in self.counters.entities("interfaces") if not link.about.get("member")]

    def storage_link(self, intervals: Intervals, direction: str) -> LinkLoad | None:
        """Collectives send as much as they receive, so the most lopsided interface is the storage's."""
        other = "tx" if direction == "rx" else "rx"
        excess = {
            link: link.total(f"{direction}_bytes", intervals) - link.total(f"{other}_bytes", intervals)
            for link in self.links
        }
        link = max(excess, key=excess.__getitem__, default=None)
        if link is None or excess[link] <= 0:
            link = max(
                (link for link in self.links if link.name != "lo"),
                key=lambda link: link.total(f"{direction}_bytes", intervals),
                default=None,
            )
        if link is None:
            return None
        rate = ratio(link.total(f"{direction}_bytes", intervals), intervals.seconds.sum())
        if rate < CARRIER_BYTES_PER_SECOND:
            return None  # RDMA, or a file system that needs no network
        return LinkLoad(link, rate, link.about.get("bytes_per_second"))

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
