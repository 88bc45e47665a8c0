"""Uncertainty of statistics over steps. Neighbouring steps are alike, so whole blocks of them are resampled."""

import functools
from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Indices

_MOST_ROUNDS = 1000
_FEWEST_ROUNDS = 100
_BUDGET_STEPS = 20_000_000


def rounds_for(steps: int) -> int:
    return int(np.clip(_BUDGET_STEPS // steps, _FEWEST_ROUNDS, _MOST_ROUNDS))


def resamples(steps: int, rounds: int, seed: int) -> Iterator[Indices]:
    """A circular block bootstrap. It is seeded, so the same recordings always give the same interval."""
    generator = np.random.default_rng(seed)
    return (_blocks(generator, steps) for _ in range(rounds))


@functools.lru_cache(maxsize=16)  # every figure of a phase uses the same resamples
def grouped_resamples(sizes: tuple[int, ...], rounds: int, seed: int) -> list[Indices]:
    """Resample concatenated groups: draw whole groups, then blocks in each, so that drift between groups counts."""
    generator = np.random.default_rng(seed)
    starts = np.cumsum([0, *sizes])
    draws = (generator.integers(len(sizes), size=len(sizes)) for _ in range(rounds))
    return [np.concatenate([starts[group] + _blocks(generator, sizes[group]) for group in groups]) for groups in draws]


def _blocks(generator: np.random.Generator, steps: int) -> Indices:
    length = max(1, round(steps**0.5))
    starts = generator.integers(steps, size=-(-steps // length))
    return (starts[:, None] + np.arange(length)).ravel()[:steps] % steps
