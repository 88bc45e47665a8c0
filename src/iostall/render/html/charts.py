"""The geometry of the charts that need no script. Positions are fractions of a chart's width or height."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from iostall.bench.matrix.result import Check
from iostall.bench.probe.result import Point, Probe
from iostall.diagnose.comparison import Change
from iostall.units import format_duration, format_rate, spell_size

_FEWEST_OCTAVES = 7


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        """The value's position on the axis. A value beyond the axis is placed at its end."""
        scale: Callable[[float], float] = math.log if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


@dataclass(frozen=True)
class Bar:
    upper_seconds: float  # the bar's lower bound is half of this
    count: int
    fraction: float
    height: float


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    axis: Axis

    @property
    def ticks(self) -> list[float]:
        powers = range(math.ceil(math.log10(self.axis.low)), math.floor(math.log10(self.axis.high)) + 1)
        return [10.0**power for power in powers]


def histograms(counts: dict[str, list[tuple[float, int]]]) -> dict[str, Histogram]:
    """A histogram for each name, from pairs of an upper bound and a count. The bounds are an octave apart.

    All histograms get the same axes, so that they can be compared.
    """
    counts = {name: pairs for name, pairs in counts.items() if pairs}
    if not counts:
        return {}
    longest = max(bound for pairs in counts.values() for bound, _ in pairs)
    counts_by_octave = {}  # octave 0 holds the longest durations, and each further octave halves them
    for name, pairs in counts.items():
        counts_by_octave[name] = {round(math.log2(longest / bound)): count for bound, count in pairs}
    deepest = max(octave for octaves in counts_by_octave.values() for octave in octaves)
    spare = math.ceil(max(_FEWEST_OCTAVES - deepest - 1, 0) / 2)
    axis = Axis(longest / 2 ** (deepest + spare + 1), longest * 2**spare, logarithmic=True)
    tallest = max(max(octaves.values()) / sum(octaves.values()) for octaves in counts_by_octave.values())

    def bars(octaves: dict[int, int]) -> Iterable[Bar]:
        for octave in range(deepest + spare, -spare - 1, -1):
            fraction = octaves.get(octave, 0) / sum(octaves.values())
            yield Bar(longest / 2**octave, octaves.get(octave, 0), fraction, fraction / tallest)

    return {name: Histogram(list(bars(octaves)), axis) for name, octaves in counts_by_octave.items()}


def check_axis(check: Check) -> Axis:
    values = [0.0, *(value for value in (check.value, check.low, check.high, check.limit) if value is not None)]
    values = list(filter(math.isfinite, values))
    return Axis(min(values), 1.1 * max(values) or 1.0)


def ratio_axis(changes: Iterable[Change]) -> Axis:
    """An axis centred on a ratio of 1, which reaches at most a factor of 100 either way."""
    ratios = [ratio for change in changes for ratio in (change.ratio, change.ratio_low, change.ratio_high) if ratio]
    reach = min(max([1.2, *(max(ratio, 1 / ratio) for ratio in ratios)]) ** 1.1, 100)
    return Axis(1 / reach, reach, logarithmic=True)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    title: str
    knee: bool
    job: bool


@dataclass(frozen=True)
class Plot:
    title: str
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    lines: dict[str, list[Dot]]


def sweep_plots(probe: Probe, operation: str) -> list[Plot]:
    """Throughput and tail latency against the queue's depth, with a line for each request size."""
    points = [point for point in probe.points if point.operation == operation]
    points.sort(key=lambda point: (point.request_bytes, point.depth))
    rates = {point: point.bytes_per_second for point in points}
    tails = {point: point.p99_seconds for point in points if point.p99_seconds}
    plots = []
    if top := max(rates.values(), default=0):
        power = 10 ** math.floor(math.log10(top / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= top)
        ticks = [step * count for count in range(math.ceil(top / step) + 1)]
        plots.append(_plot(probe, "Throughput", rates, Axis(0, ticks[-1]), {format_rate(t): t for t in ticks}))
    if tails:
        low = math.floor(math.log10(min(tails.values())))
        high = math.floor(math.log10(max(tails.values())))
        ticks = [10.0**power for power in range(low, high + 2)]
        axis = Axis(ticks[0], ticks[-1], logarithmic=True)
        plots.append(_plot(probe, "p99 latency", tails, axis, {format_duration(tick): tick for tick in ticks}))
    return plots


def _plot(probe: Probe, title: str, values: dict[Point, float], axis: Axis, ticks: dict[str, float]) -> Plot:
    depths = sorted({point.depth for point in values})
    x_axis = Axis(depths[0] / 1.2, depths[-1] * 1.2, logarithmic=True)
    knees = {(knee.operation, knee.request_bytes, knee.depth) for knee in probe.knees}
    job = ("read", probe.job.request_bytes, probe.job.depth) if probe.job else None
    sizes = sorted({point.request_bytes for point in probe.points})
    lines: dict[str, list[Dot]] = {spell_size(size): [] for size in sizes}
    for point, value in values.items():
        key = (point.operation, point.request_bytes, point.depth)
        size = spell_size(point.request_bytes)
        tooltip = f"{size} at depth {point.depth}: {format_rate(point.bytes_per_second)}"
        if point.p99_seconds:
            tooltip += f", p99 {format_duration(point.p99_seconds)}"
        lines[size].append(Dot(x_axis(point.depth), axis(value), tooltip, key in knees, key == job))
    x_ticks = {str(depth): x_axis(depth) for depth in depths}
    y_ticks = {text: axis(at) for text, at in ticks.items()}
    return Plot(title, x_ticks, y_ticks, lines)
