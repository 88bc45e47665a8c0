"""Finds a benchmark in a recording."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from iostall.errors import RecordingError
from iostall.recording.attempts import group_attempts
from iostall.recording.jobs import check_one_job, choose_attempt, split_attempt
from iostall.recording.reader import Part, Record, manifests, open_parts


@dataclass(frozen=True)
class Recorded:
    """The parts of one `matrix` or `probe`, by rank. The first holds the leader's records too."""

    parts: list[Part]

    def last(self, record_type: str) -> Record:
        return next(reversed(self.parts[0].records(record_type)), {})

    @property
    def kind(self) -> str:
        return str(self.last("bench")["kind"])


def member(part: Part) -> Record:
    return part.records("member")[0]


def find_benchmark(directories: list[Path]) -> Recorded | None:
    """The latest thing recorded there, if that is a benchmark and not a job."""
    recorded = [manifest for manifest in manifests(directories) if "imported" not in manifest]
    run = max(recorded, key=lambda manifest: manifest["wall_ns"], default={}).get("bench")
    if run is None:
        return None
    parts = open_parts(directories)[0]
    check_one_job(group_attempts(parts))
    return _benchmark([part for part in parts if part.manifest.get("bench") == run])


def find_chosen_benchmark(argument: Path) -> Recorded | None:
    """Like ``find_benchmark``, but DIR@N names what was recorded there as attempt N."""
    directory, number = split_attempt(argument)
    if number is None:
        return find_benchmark([directory])
    parts = choose_attempt(argument).attempt.parts
    return _benchmark(parts) if "bench" in parts[0].manifest else None


def _benchmark(parts: list[Part]) -> Recorded:
    own = sorted((part for part in parts if part.records("member")), key=lambda part: member(part)["rank"])
    if not own or not own[0].records("bench"):
        raise RecordingError(
            f"{parts[0].path.parent} lacks the part of rank 0, or its journal, which holds the benchmark's trials"
        )
    return Recorded(own)


def earlier_attempts_notice(benchmark: Recorded, directories: list[Path]) -> str | None:
    """A notice for the user, if more than this benchmark was recorded there."""
    run = benchmark.parts[0].manifest["bench"]
    if all("imported" in manifest or manifest.get("bench") == run for manifest in manifests(directories)):
        return None
    folders = shlex.join(map(str, directories))
    return (
        f"this is the latest {benchmark.kind}; see what was recorded before with: iostall report {folders} --attempt 1"
    )
