"""What the three runs say. Field names are the keys of `isolate --json`, and so are public."""

from dataclasses import dataclass

import numpy as np

from iostall.analysis.arrays import Floats
from iostall.analysis.bootstrap import resamples, rounds_for
from iostall.diagnose.comparison import Change, ratio_of

FEWEST_STEPS = 10
WARM_UP = 0.2  # of the steps. Workers fill their queues during start-up, which flatters the first ones
_WORTHWHILE = 1.05
UNGUARDED = (
    "writes and deletions by shell scripts, by other programs, by C libraries other than torch.save, safetensors and "
    "h5py, and over the network (object stores, experiment trackers) are not intercepted"
)


@dataclass(frozen=True)
class Arm:
    steps: int
    steps_per_second: float
    cause: str  # as `report` names it
    recording: str


@dataclass(frozen=True)
class Isolation:
    verdict: str  # storage, loader, both, neither or inconclusive: where a gain is to be had
    as_is: Arm
    local: Arm | None
    replayed: Arm | None
    storage_gain: Change | None  # steps a second, from as it is to local data
    loader_gain: Change | None  # and from there to batches from memory
    notes: list[str]
    unguarded: str = UNGUARDED


def settled(step_seconds: Floats, count: int) -> Floats:
    """The steps after the warm-up, up to a count that all runs share."""
    return step_seconds[int(WARM_UP * count) : count]


def gain(before: Floats | None, after: Floats | None) -> Change | None:
    if before is None or after is None:
        return None
    rounds = rounds_for(len(before))
    return ratio_of(_resampled_speeds(before, rounds), _resampled_speeds(after, rounds))


def _resampled_speeds(step_seconds: Floats, rounds: int) -> Floats:
    """Steps a second: first as measured, and then in each bootstrap resample."""
    speeds = [1 / step_seconds.mean()]
    for chosen in resamples(len(step_seconds), rounds, 0):
        speeds.append(1 / step_seconds[chosen].mean())
    return np.array(speeds)


def verdict_of(storage: Change | None, loader: Change | None) -> str:
    if storage is None:
        return "inconclusive"
    by_storage = is_worthwhile(storage)
    by_loader = loader is not None and is_worthwhile(loader)
    if by_storage and by_loader:
        return "both"
    if by_storage:
        return "storage"
    if by_loader:
        return "loader"
    return "neither" if loader else "inconclusive"


def is_worthwhile(change: Change) -> bool:
    return (change.ratio or 0) >= _WORTHWHILE and (change.ratio_low or 0) > 1
