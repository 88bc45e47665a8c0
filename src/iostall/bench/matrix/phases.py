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
# The stages of a run. Tuning adds search-N, free-N and confirm-N.
MAIN = "phases"
RAMP = "ramp"


def with_baselines(names: tuple[str, ...]) -> list[str]:
    """The named phases and their baselines. A mixed phase is judged against each of its parts alone."""
    needed = set(names)
    for name in names:
        traffic = PHASES[name]
        if traffic.is_mixed:
            needed.add("A")
            needed.update(alone for kind, alone in ALONE.items() if getattr(traffic, kind))
    return sorted(needed)
