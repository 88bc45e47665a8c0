"""Sorts parts into attempts: the parts that ran together, once, as one job."""

from dataclasses import dataclass, field

from iostall.recording.reader import Part

# What must be equal in the parts of one attempt. A requeued Slurm job keeps its id and counts up its restarts.
_IDENTITY = ("slurm_job_id", "slurm_restart_count")


@dataclass
class Attempt:
    parts: list[Part] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)

    @property
    def world_size(self) -> int:
        return max(_world_size(part) for part in self.parts)


def group_attempts(parts: list[Part]) -> list[Attempt]:
    """Oldest first. Imported parts belong to none."""
    attempts: list[Attempt] = []
    for part in sorted((part for part in parts if not part.imported), key=lambda part: part.extent[0]):
        ranks = {record["rank"] for record in part.records("rank") if record.get("world_size", 0) > 1}
        possible = [attempt for attempt in attempts if not ranks & attempt.ranks and _same_job(attempt, part)]
        # Clocks can be far apart, so ranks that complete a job join it even where the times do not meet.
        fitting = [attempt for attempt in possible if any(_overlap(part, other) for other in attempt.parts)] or [
            attempt
            for attempt in possible
            if ranks
            and attempt.world_size == _world_size(part)
            and all(other.host != part.host for other in attempt.parts)
        ]
        if not fitting:
            attempts.append(Attempt())
        attempt = fitting[0] if fitting else attempts[-1]
        attempt.parts.append(part)
        attempt.ranks |= ranks
    return attempts


def _same_job(attempt: Attempt, part: Part) -> bool:
    job, other = part.manifest["job"], attempt.parts[0].manifest["job"]
    # Ranks may come from several job steps. Steps without ranks are separate programs in one allocation.
    keys = _IDENTITY if _world_size(part) > 1 else (*_IDENTITY, "slurm_step_id")
    return all(job.get(key) == other.get(key) for key in keys)


def _overlap(one: Part, other: Part) -> bool:
    return one.extent[0] <= other.extent[1] and other.extent[0] <= one.extent[1]


def _world_size(part: Part) -> int:
    return max((record.get("world_size", 0) for record in part.records("rank")), default=0)
