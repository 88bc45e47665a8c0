"""Uncertainty of statistics over steps. Neighbouring steps are alike, so whole blocks of them are resampled."""

import functools
from collections.abc import Iterator

import numpy as np

from iostall.analysis.arrays import Indices

_MOST_ROUNDS, _FEWEST_ROUNDS, _BUDGET_STEPS = 1000, 100, 20_000_000


def rounds_for(steps: int) -> int:
    return int(np.clip(_BUDGET_STEPS // steps, _FEWEST_ROUNDS, _MOST_ROUNDS))


def resamples(steps: int, rounds: int, seed: int) -> Iterator[Indices]:
    """A circular block bootstrap. It is seeded, so the same recordings always give the same interval."""
    generator = np.random.default_rng(seed)
    return (_blocks(generator, steps) for _ in range(rounds))


@functools.lru_cache(maxsize=16)  # each figure of a phase asks for the same ones
def grouped_resamples(sizes: tuple[int, ...], rounds: int, seed: int) -> list[Indices]:
    """Of groups laid end to end: first whole groups are drawn, then blocks in each. So drift between them counts."""
    generator, starts = np.random.default_rng(seed), np.cumsum([0, *sizes])
    draws = (generator.integers(len(sizes), size=len(sizes)) for _ in range(rounds))
    return [np.concatenate([starts[group] + _blocks(generator, sizes[group]) for group in groups]) for groups in draws]


def _blocks(generator: np.random.Generator, steps: int) -> Indices:
    length = max(1, round(steps**0.5))
    starts = generator.integers(steps, size=-(-steps // length))
    return (starts[:, None] + np.arange(length)).ravel()[:steps] % steps
