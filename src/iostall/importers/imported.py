"""One file or server, from its readings to what is stored and reported."""

from dataclasses import dataclass, field

from iostall.importers.levels import Levels
from iostall.importers.result import EventSummary, FileSummary, SeriesSummary
from iostall.importers.saved.readings import Event, Readings


@dataclass
class Imported:
    name: str
    format: str
    digest: str  # of the text, or of the questions put to a server
    readings: Readings
    levels: list[Levels] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    @property
    def extent(self) -> tuple[float, float] | None:
        """Unix times of what is on the timeline."""
        spans = [
            (float(one.starts[0]), float(one.ends[-1]))
            for one in self.levels
            if one.starts is not None and one.ends is not None
        ]
        spans += [(start, start + event.seconds) for event in self.events if (start := event.start_unix_seconds)]
        return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None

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
    least, most = float(levels.values.min()), float(levels.values.max())
    return SeriesSummary(
        name=levels.name,
        labels=levels.labels,
        host=levels.host or None,
        kind=levels.kind,
        count=len(levels.values),
        min=least,
        mean=min(max(float(levels.values.mean()), least), most),  # rounding may take it past them
        max=most,
        on_timeline=levels.ends is not None,
    )
