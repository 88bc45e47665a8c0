"""One imported file or server: its raw readings, the levels and events derived from them, and their summary."""

from dataclasses import dataclass, field

from iostall.importers.levels import Levels
from iostall.importers.result import EventSummary, FileSummary, SeriesSummary
from iostall.importers.saved.readings import Event, Readings


@dataclass
class Imported:
    name: str
    format: str
    digest: str  # of the text, or of the queries sent to a server
    readings: Readings
    levels: list[Levels] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    @property
    def extent(self) -> tuple[float, float] | None:
        """The first and last Unix times of the levels and events that are on the timeline."""
        starts = []
        ends = []
        for levels in self.levels:
            if levels.starts is not None and levels.ends is not None:
                starts.append(float(levels.starts[0]))
                ends.append(float(levels.ends[-1]))
        for event in self.events:
            if event.start_unix_seconds:
                starts.append(event.start_unix_seconds)
                ends.append(event.start_unix_seconds + event.seconds)
        return (min(starts), max(ends)) if starts else None

    def summary(self) -> FileSummary:
        start, end = self.extent or (None, None)
        return FileSummary(
            file=self.name,
            format=self.format,
            start_unix_seconds=start,
            end_unix_seconds=end,
            series=[summarise(levels) for levels in self.levels],
            events=[
                EventSummary(
                    kind=event.kind,
                    name=event.name,
                    start_unix_seconds=event.start_unix_seconds,
                    seconds=event.seconds,
                    details=event.details,
                )
                for event in self.events
            ],
            notes=self.readings.notes,
        )


def summarise(levels: Levels) -> SeriesSummary:
    least = float(levels.values.min())
    most = float(levels.values.max())
    return SeriesSummary(
        name=levels.name,
        labels=levels.labels,
        host=levels.host or None,
        kind=levels.kind,
        count=len(levels.values),
        min=least,
        mean=min(max(float(levels.values.mean()), least), most),  # rounding can put the mean outside the range
        max=most,
        on_timeline=levels.ends is not None,
    )
