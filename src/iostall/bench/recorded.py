"""Finds a benchmark in a recording."""

from dataclasses import dataclass
from pathlib import Path

from iostall.errors import RecordingError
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
    own = sorted(
        (p for p in parts if p.manifest.get("bench") == run and p.records("member")), key=lambda p: member(p)["rank"]
    )
    if not own or not own[0].records("bench"):
        raise RecordingError(
            f"{parts[0].path.parent} lacks the part of rank 0, or its journal, which holds the benchmark's trials"
        )
    return Recorded(own)
