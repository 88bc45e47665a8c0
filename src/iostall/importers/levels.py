"""Turns readings into levels over intervals: counters into rates, and reports' numbers into times."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from iostall.importers.saved.readings import Kind, Labels, Series, Term

Floats = NDArray[np.float64]

_Part = tuple[Series, Term, Floats]  # with the starts, ends and amounts of the counter's increases

_LONE_SECONDS = 1.0  # how long a level holds if nothing says so
_GAP_STEPS = 2.5  # readings that are further apart than this many usual steps have a gap between them
_STEPS_TO_KNOW = 5  # so many steps show what is usual


@dataclass(frozen=True, eq=False)
class Levels:
    kind: Kind
    name: str
    labels: Labels
    host: str
    values: Floats
    starts: Floats | None = None  # Unix seconds, for those that go on the timeline
    ends: Floats | None = None


@dataclass(frozen=True)
class Pace:
    """The times of reports that have none of their own."""

    start_unix_seconds: float | None
    interval_seconds: float | None


def own_levels(series: Series, pace: Pace) -> Levels:
    """The series as it was read. Only levels go on the timeline: a counter's reading is a total since some reset."""
    values = np.array(series.values, float)
    ends = _times(series, pace) if series.kind == "level" else None
    if ends is None or not _is_placed(series, pace):
        return Levels(series.kind, series.name, series.labels, series.host, values[~np.isnan(values)])
    ends, kept = np.unique(ends, return_index=True)
    steps = np.diff(ends)
    usual = float(np.median(steps)) if len(steps) and series.dated else pace.interval_seconds or _LONE_SECONDS
    lengths = np.append(usual, np.where(steps > _GAP_STEPS * usual, usual, steps))
    stated = np.array(series.seconds)[kept]
    starts = np.maximum(ends - np.where(stated > 0, stated, lengths), np.append(0, ends[:-1]))
    known = ~np.isnan(values[kept])
    return Levels("level", series.name, series.labels, series.host, values[kept][known], starts[known], ends[known])


def rates(counters: list[Series], pace: Pace) -> list[Levels]:
    """Each signal that the counters have terms in, and the rates of the others under their own names."""
    increases = [(series, found) for series in counters if (found := _increases(series, pace))]
    # After a reset some counters may already have passed their old readings, so one that fell speaks for its thing.
    resets: dict[object, list[float]] = defaultdict(list)
    for series, (_, ends, amounts) in increases:
        if series.terms:
            resets[_thing(series)] += ends[amounts < 0].tolist()
    signals: dict[object, dict[str, list[_Part]]] = defaultdict(lambda: defaultdict(list))
    for series, table in ((series, np.array(found)) for series, found in increases):
        sound = (table[2] >= 0) & ~np.isin(table[1], resets.get(_thing(series), []))
        own = Term(f"{series.name.removesuffix('_total')}_per_second", series.labels)
        for term in series.terms or (own,):
            key = (term.signal, series.host, series.dated, frozenset(term.labels.items()))
            signals[key][term.source].append((series, term, table[:, sound]))
    return [levels for sources in signals.values() for levels in _largest(list(sources.values()), pace)]


def _thing(series: Series) -> tuple[object, ...]:
    return series.host, *series.labels.items()


def _is_placed(series: Series, pace: Pace) -> bool:
    return series.dated or pace.start_unix_seconds is not None


def _times(series: Series, pace: Pace) -> Floats | None:
    times = np.array(series.times)
    if series.dated:
        return times
    if pace.interval_seconds is None and times[-1] > 0:
        return None
    paced: Floats = (pace.start_unix_seconds or 0) + times * (pace.interval_seconds or 0)
    return paced


def _increases(series: Series, pace: Pace) -> tuple[Floats, Floats, Floats] | None:
    """Starts, ends and amounts. An amount is negative where the counter was reset."""
    if len(series.values) < 2 or (times := _times(series, pace)) is None:
        return None
    times, kept = np.unique(times, return_index=True)
    amounts = [later - earlier for earlier, later in pairwise(series.values[index] for index in kept.tolist())]
    if width := series.wraps_at:
        amounts = [amount + width if -width < amount < -width // 2 else amount for amount in amounts]
    steps = np.diff(times)
    seen = steps <= (_GAP_STEPS * np.median(steps) if len(steps) >= _STEPS_TO_KNOW else np.inf)
    return times[:-1][seen], times[1:][seen], np.array(amounts, float)[seen]


def _largest(sources: list[list[_Part]], pace: Pace) -> Iterator[Levels]:
    """Of the sources that were read at the same times, as a driver's and the kernel's count of drops are."""
    series, term, _ = sources[0][0]
    by_times: dict[bytes, tuple[Floats, Floats, Floats]] = {}
    for starts, ends, values in map(_combined, sources):
        other = by_times.get(ends.tobytes())
        by_times[ends.tobytes()] = starts, ends, np.maximum(values, other[2]) if other else values
    for starts, ends, values in by_times.values():
        if len(values):
            times = (starts, ends) if _is_placed(series, pace) else (None, None)
            yield Levels("level", term.signal, term.labels, series.host, values, *times)


def _combined(parts: list[_Part]) -> tuple[Floats, Floats, Floats]:
    """Starts, ends and levels, over the intervals that all the counters have."""
    starts, ends, _ = parts[0][2]
    for _, _, table in parts[1:]:
        shared = np.isin(starts, table[0]) & np.isin(ends, table[1])
        starts, ends = starts[shared], ends[shared]
    sums = {False: np.zeros(len(ends)), True: np.zeros(len(ends))}
    for _, term, table in parts:
        sums[term.divisor] += term.scale * table[2][np.searchsorted(table[1], ends)]
    is_mean = parts[0][1].signal.endswith("_seconds") or any(term.divisor for _, term, _ in parts)
    whole = sums[True] if is_mean else ends - starts
    known = (whole > 0) & (sums[False] >= 0) & any(not term.divisor for _, term, _ in parts)
    return starts[known], ends[known], sums[False][known] / whole[known]
