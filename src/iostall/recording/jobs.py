"""Tells the restarts of a job from other jobs, and picks the attempt that a command is about.

Equal commands prove nothing: what differs between two jobs is mostly hidden. No hash of the hidden words is stored
either, since it would let a short password be guessed.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iostall.errors import IostallError
from iostall.recording.attempts import WATCH, Attempt, group_attempts
from iostall.recording.reader import Part, open_parts
from iostall.units import format_moment, plural

RESTART = "restart"  # Slurm started the same job again
RERUN = "rerun"  # nothing shows whether it is the same job
OTHER_JOB = "other_job"

_MOST_LISTED = 8


def relation(attempt: Attempt, other: Attempt) -> str:
    if WATCH in attempt.programs | other.programs:
        return RERUN
    if not attempt.programs & other.programs:
        return OTHER_JOB
    first = attempt.parts[0].manifest["job"]
    second = other.parts[0].manifest["job"]
    is_same_allocation = first.get("slurm_job_id") and first["slurm_job_id"] == second.get("slurm_job_id")
    if is_same_allocation and first.get("slurm_restart_count") != second.get("slurm_restart_count"):
        return RESTART
    ran_together = attempt.extent[0] < other.extent[1] and other.extent[0] < attempt.extent[1]
    return OTHER_JOB if ran_together else RERUN


def check_one_job(attempts: Sequence[Attempt]) -> None:
    """Several folders are one recording only if an attempt has parts in them, or they hold restarts of one job."""
    jobs: list[tuple[set[Path], list[Attempt]]] = []
    for attempt in attempts:
        folders = {folder for part in attempt.parts for folder in part.folders}
        members = [attempt]
        for job in list(jobs):
            job_folders, job_attempts = job
            if folders & job_folders or any(relation(attempt, other) == RESTART for other in job_attempts):
                jobs.remove(job)
                folders |= job_folders
                members += job_attempts
        jobs.append((folders, members))
    if len(jobs) > 1:
        names = [shlex.join(sorted(map(str, folders))) for folders, _ in jobs]
        advice = ", ".join(f"`iostall report {name}`" for name in names[:_MOST_LISTED])
        if len(jobs) == 2 and all(len(folders) == 1 for folders, _ in jobs):
            advice += f", or `iostall compare {' '.join(names)}`"
        raise IostallError(
            f"these recordings hold {len(jobs)} separate jobs: they are neither nodes of one launch nor restarts of "
            f"one Slurm job. Run {advice}"
        )


def choose_number(attempts: Sequence[Attempt], named: int | None) -> int:
    """The number of the named attempt, or else of the latest. Attempts count from 1."""
    number = len(attempts) if named is None else named
    if not 1 <= number <= len(attempts):
        raise IostallError(f"there is no attempt {number}: the recording has {plural(len(attempts), 'attempt')}")
    return number


def split_attempt(argument: Path) -> tuple[Path, int | None]:
    """DIR@N names attempt N of a recording, unless a folder has that very name."""
    match = re.fullmatch(r"(.+)@([0-9]{1,9})", str(argument))
    if match and not argument.exists():
        return Path(match[1]), int(match[2])
    return argument, None


@dataclass(frozen=True)
class Choice:
    """One attempt of a recording."""

    directory: Path
    attempts: list[Attempt]
    number: int
    is_named: bool
    problems: list[str]  # why parts were left out
    imported: list[Part]

    @property
    def attempt(self) -> Attempt:
        return self.attempts[self.number - 1]

    @property
    def notice(self) -> str | None:
        """A notice for the user, if the latest of several attempts was chosen by default."""
        if self.is_named or len(self.attempts) == 1:
            return None
        return (
            f"{self.directory} holds {len(self.attempts)} attempts, and the latest is used; "
            f"write {shlex.quote(f'{self.directory}@1')} for the first"
        )


def choose_attempt(argument: Path) -> Choice:
    """Picks an attempt for a command that can use only one. Among different jobs, the user must name it."""
    directory, named = split_attempt(argument)
    parts, problems = open_parts([directory])
    attempts = group_attempts(parts)
    if not attempts:
        raise IostallError(f"{directory} holds only imported files, and no job")
    if named is None and any(relation(attempts[-1], other) == OTHER_JOB for other in attempts[:-1]):
        choices = [
            f"{shlex.quote(f'{directory}@{number}')} ({_describe(attempt)})"
            for number, attempt in enumerate(attempts, 1)
        ]
        raise IostallError(
            f"{directory} holds different jobs; in its place, write {' or '.join(choices[-_MOST_LISTED:])}"
        )
    imported = [part for part in parts if part.imported]
    return Choice(directory, attempts, choose_number(attempts, named), named is not None, problems, imported)


def _describe(attempt: Attempt) -> str:
    return f"{', '.join(sorted(attempt.programs))}, started {format_moment(attempt.extent[0])}"
