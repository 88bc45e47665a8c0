"""What `iostall import` read, for the terminal."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from itertools import zip_longest

from rich.console import Console

from iostall.importers.result import FileSummary, ImportResult, SeriesSummary
from iostall.render.terminal import plain_table, text
from iostall.signals.names import SIGNALS
from iostall.units import figure, format_duration, format_moment, format_rate, format_share, format_size, plural

_MOST_SERIES = 16
_MOST_EVENTS = 4
_FORMATTERS: dict[str, Callable[[float], str]] = {
    "_bytes_per_second": format_rate,
    "_mtu_bytes": figure,
    "_bytes": format_size,
    "_seconds": format_duration,
    "_fraction": format_share,
    "_hertz": lambda hertz: f"{figure(hertz / 1e6)} MHz",
}
_KINDS = {"counter": "total", "average": "since boot"}


def show_imports(console: Console, result: ImportResult, *, everything: bool) -> None:
    for index, file in enumerate(result.files):
        if index:
            console.print()
        _show_file(console, file, everything)
    if result.recording:
        console.print()
        console.print(text(f"Added to {result.recording}. See it with: iostall report {shlex.quote(result.recording)}"))


def _show_file(console: Console, file: FileSummary, everything: bool) -> None:
    hosts = sorted({series.host for series in file.series if series.host})
    facts = [file.format, f"{len(file.series):,} series"]
    if file.events:
        facts.append(plural(len(file.events), "event"))
    facts += hosts if len(hosts) < 2 else [plural(len(hosts), "host")]
    if file.start_unix_seconds is not None and file.end_unix_seconds is not None:
        length = format_duration(file.end_unix_seconds - file.start_unix_seconds)
        facts.append(f"{length} from {format_moment(file.start_unix_seconds)}")
    console.print(text((file.file, "bold"), f": {', '.join(facts)}"))
    shown = file.series if everything else _main_series(file.series)
    table = plain_table("", "", "count", "min", "mean", "max", "")
    table.columns[1].justify = "left"
    table.columns[-1].justify = "left"
    for series in shown:
        formatter = _formatter_for(series.name)
        labels = [series.host or ""] if len(hosts) > 1 else []
        labels += [f"{name}={value}" for name, value in series.labels.items()]
        statistics = map(formatter, (series.min, series.mean, series.max))
        figures = [f"{series.count:,}", *statistics, _KINDS.get(series.kind, "")]
        table.add_row(text(f"  {series.name}"), text((" ".join(labels), "dim")), *figures)
    if shown:
        console.print(table)
    events = file.events if everything else file.events[:_MOST_EVENTS]
    for event in events:
        facts = [f"from {format_moment(event.start_unix_seconds)}"] if event.start_unix_seconds else []
        if event.seconds:
            facts.append(f"for {format_duration(event.seconds)}")
        facts += [f"{name} {value}" for name, value in event.details.items()]
        console.print(text(f"  {event.kind} {event.name}: {', '.join(facts)}".rstrip(": ")))
    if hidden := len(file.series) + len(file.events) - len(shown) - len(events):
        console.print(text((f"  and {hidden:,} more; --all shows them", "dim")))


def _formatter_for(signal_name: str) -> Callable[[float], str]:
    for ending, formatter in _FORMATTERS.items():
        if signal_name.endswith(ending):
            return formatter
    return figure


def _main_series(everything: list[SeriesSummary]) -> list[SeriesSummary]:
    """Picks the highest series of each name in turn. Names that the rules know come first, and all-zero series last."""
    if len(everything) <= _MOST_SERIES:
        return everything
    by_name: dict[str, list[SeriesSummary]] = defaultdict(list)
    for series in sorted(everything, key=lambda series: -series.max):
        by_name[series.name].append(series)
    in_turn = [series for turn in zip_longest(*by_name.values()) for series in turn if series]
    in_turn.sort(key=lambda series: (not series.max, series.name not in SIGNALS))
    return sorted(in_turn[:_MOST_SERIES], key=lambda series: (series.name not in SIGNALS, series.name))
