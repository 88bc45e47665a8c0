"""What the parsers of saved files fill: series of readings, events, and notes for the user."""

import math
from array import array
from dataclasses import dataclass, field
from typing import Literal

from iostall.errors import FormatError
from iostall.importers.saved.clock import Clock

MOST_SERIES = 200_000

Labels = dict[str, str]
# A level holds over the interval that ends with it. An average is since boot, and a result is a benchmark's or a job's.
Kind = Literal["level", "counter", "average", "result"]


@dataclass(frozen=True)
class Term:
    """One counter's contribution to a signal.

    A signal is the sum of its terms' increases, divided by the sum of its divisors' increases or else by the time.
    """

    signal: str
    labels: Labels
    scale: float = 1.0
    divisor: bool = False
    source: str = ""  # two sources may count the same events, so only one source's terms are added up


@dataclass
class Series:
    kind: Kind
    name: str
    labels: Labels
    host: str
    dated: bool  # if not, its times are the numbers of the file's reports
    command: str
    terms: tuple[Term, ...] = ()
    wraps_at: int = 0  # where a counter's width is known
    times: "array[float]" = field(default_factory=lambda: array("d"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))  # 0 where the file does not say
    values: list[float] = field(default_factory=list)  # a counter's stay integers, since they pass 2**53

    def drop_gaps(self) -> None:
        """Removes the missing values. Only levels may have them."""
        kept = [index for index, value in enumerate(self.values) if not math.isnan(value)]
        self.times = array("d", (self.times[index] for index in kept))
        self.seconds = array("d", (self.seconds[index] for index in kept))
        self.values = [self.values[index] for index in kept]


@dataclass(frozen=True)
class Event:
    kind: str  # job, benchmark or span
    name: str
    host: str
    start_unix_seconds: float | None
    seconds: float
    details: Labels


class Readings:
    """The readings of one file. A parser sets the time with ``at``, and then adds the values read at that time."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.host = ""
        self.command = ""  # as typed at the prompt above the output, if that was saved too
        self.now: float | None = None
        self.reports = 1  # the number of reports without a time
        self.series: dict[tuple[object, ...], Series] = {}
        self.suppliers: dict[tuple[object, ...], str] = {}  # the field that gives each signal, where several could
        self.events: list[Event] = []
        self.notes: list[str] = []
        self._seconds = 0.0

    def at(self, unix_seconds: float | None, seconds: float = 0.0) -> None:
        """Sets the end and the length of the interval that the following values cover."""
        if unix_seconds is not None and not 0 <= unix_seconds < 2**33:
            raise FormatError(f"{unix_seconds:g} seconds after 1970 is not a possible time")
        self.now = unix_seconds
        self._seconds = seconds

    def add(self, kind: Kind, name: str, value: float | None, labels: Labels, *terms: Term, wraps_at: int = 0) -> None:
        """Without times, a series that comes again begins the next report."""
        key = (kind, name, self.host, self.now is None, *labels.items())
        series = self.series.get(key)
        if value is None or not abs(value) < 1e100:
            if series is None or kind != "level" or series.times[-1] == self.now:
                return
            value = math.nan  # it keeps its place, so that its neighbours are not stretched over it
        last = series
        if last is None and kind == "level":
            last = self.series.get(("average", *key[1:]))
        if last and self.now is None and last.times[-1] == self.reports - 1 and kind != "result":
            if last.command != self.command:
                return  # two commands that print the same counter are still one snapshot
            self.reports += 1
        if series is None:
            if len(self.series) >= MOST_SERIES:
                raise FormatError(f"it holds more than the limit of {MOST_SERIES:,} series; select fewer")
            series = Series(kind, name, labels, self.host, self.now is not None, self.command, terms, wraps_at)
            self.series[key] = series
        series.times.append(self.reports - 1 if self.now is None else self.now)
        series.seconds.append(self._seconds)
        series.values.append(value)

    def event(self, kind: str, name: str, start: float | None, seconds: float, details: Labels) -> None:
        if not (math.isfinite(seconds) and 0 <= seconds < 2**30 and 0 <= (start or 0) < 2**33):
            raise FormatError(f"{name} has an impossible start or length")
        self.events.append(Event(kind, name, self.host, start, seconds, details))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
