"""Sorts parts into attempts: the parts that ran together, once, as one job.

Running at the same time is no evidence, since unrelated jobs do that too. Parts join by their ranks, by the
scheduler's ids, or by a benchmark's id.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from iostall.formats.redact import program_of
from iostall.recording.reader import Part

# What must be equal in the parts of one attempt. A requeued Slurm job keeps its id and counts up its restarts.
_IDENTITY = ("slurm_job_id", "slurm_restart_count")
WATCH = "iostall watch"  # used in place of the program's name, which a watch does not know


@dataclass
class Attempt:
    parts: list[Part] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)

    @property
    def world_size(self) -> int:
        return max((record.get("world_size", 0) for part in self.parts for record in part.records("rank")), default=0)

    @cached_property
    def programs(self) -> set[str]:
        programs = {program_of(part.manifest["command"]) for part in self.parts if "watched" not in part.manifest}
        return programs or {WATCH}

    @property
    def extent(self) -> tuple[float, float]:
        """The first part's extent, since the other parts' clocks may be far from its clock."""
        return self.parts[0].extent


class _Group:
    """Parts that are known to belong together, and what they say about their launch."""

    def __init__(self, part: Part) -> None:
        self.parts = [part]
        self.first = part
        self.start, self.end = part.extent
        self.hosts = {part.host}
        records = part.records("rank")
        self.world_sizes = {record["world_size"] for record in records if record.get("world_size", 0) > 1}
        self.ranks = {record["rank"] for record in records if record.get("world_size", 0) > 1}
        self.tasks = {record["rank"] for record in records if not record.get("world_size")}  # by srun or mpirun
        self.masters = {str(record["master"]) for record in records if record.get("master")}
        self.is_traced = bool(part.records("process"))
        self.program = program_of(part.manifest["command"])

    @property
    def master_ports(self) -> set[str]:
        return {master.rpartition(":")[2] for master in self.masters}

    def add(self, other: "_Group") -> None:
        self.parts += other.parts
        self.start = min(self.start, other.start)
        self.end = max(self.end, other.end)
        self.hosts |= other.hosts
        self.world_sizes |= other.world_sizes
        self.ranks |= other.ranks
        self.tasks |= other.tasks
        self.masters |= other.masters
        self.is_traced |= other.is_traced

    def shares(self, other: "_Group", *keys: str) -> bool:
        return all(self.first.manifest["job"].get(key) == other.first.manifest["job"].get(key) for key in keys)

    def overlaps(self, other: "_Group") -> bool:
        return self.start <= other.end and other.start <= self.end


def group_attempts(parts: list[Part]) -> list[Attempt]:
    """The attempts, oldest first. Imported parts belong to no attempt."""
    benchmarks: dict[str, _Group] = {}
    ranked: list[_Group] = []
    rankless: list[_Group] = []
    watches: list[_Group] = []
    for part in sorted((part for part in parts if not part.imported), key=lambda part: part.extent[0]):
        group = _Group(part)
        if "bench" in part.manifest:
            known = benchmarks.setdefault(str(part.manifest["bench"]), group)
            if known is not group:
                known.add(group)
        elif "watched" in part.manifest:
            watches.append(group)
        elif group.ranks:
            ranked.append(group)
        else:
            rankless.append(group)

    # The surest evidence goes first, so that two jobs that start together do not swap their nodes.
    groups = _join([], ranked, _is_same_launch)
    groups = _join([], groups, _completes)
    groups = _join(groups, rankless, _is_fellow_task)
    groups = _join(groups, watches, _is_watched_by)
    ordered = sorted([*groups, *benchmarks.values()], key=lambda group: group.start)
    return [Attempt(sorted(group.parts, key=lambda part: part.extent[0]), group.ranks) for group in ordered]


def _join(groups: list[_Group], newcomers: list[_Group], fits: Callable[[_Group, _Group], bool]) -> list[_Group]:
    """Each newcomer joins a group that it fits, or else starts a new group."""
    groups = list(groups)
    for newcomer in newcomers:
        fitting = [group for group in groups if group.shares(newcomer, *_IDENTITY) and fits(group, newcomer)]
        if overlapping := [group for group in fitting if group.overlaps(newcomer)]:
            min(overlapping, key=lambda group: abs(group.start - newcomer.start)).add(newcomer)
        elif fitting:
            fitting[0].add(newcomer)
        else:
            groups.append(newcomer)
    return groups


def _is_same_launch(group: _Group, other: _Group) -> bool:
    has_same_master = bool(group.masters & other.masters) or not (group.masters or other.masters)
    return has_same_master and group.program == other.program and group.overlaps(other) and _completes(group, other)


def _completes(group: _Group, other: _Group) -> bool:
    """Whether ``other`` adds ranks of the same job. Ranks may run different programs, in several job steps."""
    if group.ranks & other.ranks or not group.world_sizes & other.world_sizes:
        return False
    # Nodes may know their master by different names, but not by different ports.
    if group.master_ports and other.master_ports and not group.master_ports & other.master_ports:
        return False
    # Clocks can be far apart, so ranks on other hosts join even where the times do not meet.
    return group.overlaps(other) or (group.program == other.program and not group.hosts & other.hosts)


def _is_fellow_task(group: _Group, other: _Group) -> bool:
    """``other`` is in no process group. Slurm steps without ranks are separate programs in one allocation."""
    if not group.overlaps(other) or not group.shares(other, "slurm_step_id") or group.tasks & other.tasks:
        return False
    are_numbered = bool(group.tasks and other.tasks)
    is_same_program = group.program == other.program
    if "slurm_step_id" in other.first.manifest["job"]:
        return are_numbered or is_same_program
    # An untraced part has no task number: the program is not Python, or its node failed early.
    is_untraced = not (group.is_traced and other.is_traced)
    return is_same_program and (are_numbered or (is_untraced and not group.hosts & other.hosts))


def _is_watched_by(group: _Group, watch: _Group) -> bool:
    return group.overlaps(watch) and group.shares(watch, "slurm_step_id")
