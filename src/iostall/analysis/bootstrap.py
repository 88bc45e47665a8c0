"""Uncertainty of statistics over steps. Neighbouring steps are alike, so whole blocks of them are resampled."""

from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Indices

_MOST_ROUNDS, _FEWEST_ROUNDS, _BUDGET_STEPS = 1000, 100, 20_000_000


def rounds_for(steps: int) -> int:
    return int(np.clip(_BUDGET_STEPS // steps, _FEWEST_ROUNDS, _MOST_ROUNDS))


def resamples(steps: int, rounds: int, seed: int) -> Iterator[Indices]:
    """A circular block bootstrap. It is seeded, so the same recordings always give the same interval."""
    generator, length = np.random.default_rng(seed), max(1, round(steps**0.5))
    for _ in range(rounds):
        starts = generator.integers(steps, size=-(-steps // length))
        yield (starts[:, None] + np.arange(length)).ravel()[:steps] % steps
