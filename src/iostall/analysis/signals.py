"""What every source becomes once it is read: signals and marks on one axis, in seconds after an origin."""

from dataclasses import dataclass, field

from iostall.analysis.arrays import Floats, Intervals


@dataclass(frozen=True, eq=False)
class Signal:
    """A level over each of some ordered, disjoint intervals. What no interval covers is a gap, never a zero."""

    name: str  # of recording.signal_names, or else a source's own
    host: str
    labels: dict[str, str]
    intervals: Intervals
    values: Floats  # finite
    source: str  # a table's name, or an imported file's


@dataclass(frozen=True)
class Mark:
    """Something that happened, such as a Slurm job or a run of fio."""

    kind: str  # job, benchmark or span
    name: str
    host: str
    start_seconds: float
    end_seconds: float
    details: dict[str, str] = field(default_factory=dict)
