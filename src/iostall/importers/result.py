"""What `iostall import` reports."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SeriesSummary:
    name: str
    labels: dict[str, str]
    host: str | None
    kind: str  # level, counter, average (since boot) or result
    count: int
    min: float
    mean: float
    max: float
    on_timeline: bool


@dataclass(frozen=True, kw_only=True)
class EventSummary:
    kind: str
    name: str
    start_unix_seconds: float | None
    seconds: float
    details: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class FileSummary:
    file: str
    format: str
    start_unix_seconds: float | None  # of what is on the timeline
    end_unix_seconds: float | None
    series: list[SeriesSummary]
    events: list[EventSummary]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    recording: str | None
    files: list[FileSummary]
