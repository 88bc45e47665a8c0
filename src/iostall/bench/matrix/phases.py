"""The phases: what runs in each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    training: bool = False
    reads: bool = False
    writes: bool = False
    metadata: bool = False

    @property
    def has_storage(self) -> bool:
        return self.reads or self.writes or self.metadata

    @property
    def is_mixed(self) -> bool:
        return self.training and self.has_storage

    def __str__(self) -> str:
        names = {
            "collectives": self.training,
            "reads": self.reads,
            "checkpoints": self.writes,
            "metadata": self.metadata,
        }
        return " + ".join(name for name, present in names.items() if present)


PHASES = {
    "A": Traffic(training=True),
    "B": Traffic(reads=True),
    "C": Traffic(writes=True),
    "D": Traffic(training=True, reads=True),
    "E": Traffic(training=True, writes=True),
    "F": Traffic(training=True, reads=True, writes=True),
    "G": Traffic(metadata=True),
    "H": Traffic(training=True, metadata=True),
}
ALONE = {"reads": "B", "writes": "C", "metadata": "G"}
MAIN, RAMP = "phases", "ramp"  # stages. Tuning adds search-N, free and confirm-N


def with_baselines(names: tuple[str, ...]) -> list[str]:
    """A mixed phase is judged against each of its parts alone."""
    needed = set(names)
    for traffic in (PHASES[name] for name in names if PHASES[name].is_mixed):
        needed |= {"A", *(alone for kind, alone in ALONE.items() if getattr(traffic, kind))}
    return sorted(needed)
