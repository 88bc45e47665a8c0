"""Reads files and servers, lines their readings up, and adds them to a recording."""

import dataclasses
import time
from collections import defaultdict
from pathlib import Path

import xxhash

from iostall.errors import IostallError
from iostall.formats.addresses import redact_url
from iostall.formats.redact import HIDDEN
from iostall.formats.text import read_text
from iostall.importers import server
from iostall.importers.imported import Imported
from iostall.importers.levels import Levels, Pace, own_levels, rates
from iostall.importers.mapping import apply_mappings
from iostall.importers.options import Options
from iostall.importers.result import ImportResult
from iostall.importers.saved import catalog
from iostall.importers.saved.clock import Clock
from iostall.importers.saved.readings import Labels, Readings, Series
from iostall.importers.store import Destination
from iostall.signals.names import SIGNALS
from iostall.units import format_duration, format_moment

_SERVER_SECONDS = 3600  # how far back a server is asked, if nothing else says so
_MARGIN_SECONDS = 120  # around a recording, so that its first and last rates have both their scrapes


def import_sources(sources: list[str], directory: Path | None, options: Options) -> ImportResult:
    """Nothing is written unless every source can be read."""
    destination = Destination(directory) if directory else None
    extent = destination.extent if destination else None
    imports = _read_all(sources, options, extent)
    for imported in imports:
        _settle_host(imported, options, destination.hosts if destination else [])
    apply_mappings([series for one in imports for series in one.readings.series.values()], options.mappings)
    pace = Pace(options.start_unix_seconds, options.interval_seconds)
    for imported in imports:
        _derive(imported, pace)
    for group in _snapshots(imports):
        _add_rates(group, pace)
    for imported in imports:
        imported.levels = [_without_secrets(levels) for levels in _labelled(imported.levels, options.labels)]
        _explain(imported, pace, destination)
    if destination:
        destination.add(imports)
    return ImportResult(recording=str(directory) if directory else None, files=[one.summary() for one in imports])


def _read_all(sources: list[str], options: Options, extent: tuple[float, float] | None) -> list[Imported]:
    asks = options.queries or options.since_unix_seconds or options.until_unix_seconds
    if asks and not any(map(server.is_server, sources)):
        raise IostallError("--query, --since and --until are for a Prometheus server, such as http://localhost:9090")
    imports, problems = [], []
    for source in dict.fromkeys(sources):
        try:
            imports.append((_ask if server.is_server(source) else _read)(source, options, extent))
        except IostallError as error:
            name = redact_url(source) if "://" in source else str(Path(source))
            problems.append(str(error) if str(error).startswith((name, "cannot read")) else f"{name}: {error}")
    if problems:
        raise IostallError(". ".join(problems) + ". Nothing was imported" * (len(sources) > 1))
    return imports


def _read(source: str, options: Options, extent: tuple[float, float] | None) -> Imported:
    if "://" in source:
        raise IostallError("it is neither a file nor a Prometheus server, whose URL begins with http:// or https://")
    text = read_text(Path(source))
    clock = Clock(text, options.zone, options.date_order, extent[0] if extent else None)
    format_name, readings = catalog.read(text, clock, source)
    return Imported(source, format_name, xxhash.xxh3_128_hexdigest(text.strip().encode()), readings)


def _ask(url: str, options: Options, extent: tuple[float, float] | None) -> Imported:
    end = options.until_unix_seconds or (extent[1] + _MARGIN_SECONDS if extent else time.time())
    start = options.since_unix_seconds or (extent[0] - _MARGIN_SECONDS if extent else end - _SERVER_SECONDS)
    if start >= end:
        raise IostallError(f"the period from {format_moment(start)} to {format_moment(end)} is empty")
    readings = Readings(Clock())
    name = redact_url(url)
    server.query(url, options.queries, (start, end), options.interval_seconds, readings)
    # The name lacks the URL's path, which may hold a token. Two servers behind one host differ by their series.
    found = sorted(map(repr, readings.series)) if name.endswith(HIDDEN) else []
    question = repr((name, options.queries, round(start), round(end), *found))
    return Imported(name, "prometheus", xxhash.xxh3_128_hexdigest(question.encode()), readings)


def _settle_host(imported: Imported, options: Options, recorded: list[str]) -> None:
    """Rules join what was imported to a job by the host's name."""
    readings = imported.readings
    named = {series.host for series in readings.series.values()} - {""}
    by_short_name = {host.partition(".")[0]: host for host in recorded}

    def settled(host: str, of_switch: bool = False) -> str:
        if options.host and (not host or len(named) <= 1):
            return options.host
        if host or of_switch or not recorded:
            return host if host in recorded else by_short_name.get(host.partition(".")[0], host)
        if len(recorded) == 1:
            readings.note(f"it names no host, so it counts as {recorded[0]}'s; if it is another's, give --host")
            return recorded[0]
        readings.note("it names no host, so no rule can join it to a rank; give --host")
        return ""

    for series in readings.series.values():
        if series.kind != "result" or series.host or options.host:
            series.host = settled(series.host, (options.labels | series.labels).get("role") == "switch")
    readings.events = [
        dataclasses.replace(event, host=settled(event.host)) if event.host or options.host else event
        for event in readings.events
    ]


def _derive(imported: Imported, pace: Pace) -> None:
    readings = imported.readings
    everything = list(readings.series.values())
    averaged = {series.name for series in everything if series.kind == "average"}
    if any(series.kind == "level" and series.name in averaged for series in everything):
        readings.note("its first report was left out, since that is the average since boot or since the mount")
        everything = [series for series in everything if series.kind != "average"]
    elif averaged:
        readings.note("it holds only averages since boot or since the mount; run the tool with an interval")
    if repeated := next((series for series in everything if _repeats_a_time(series)), None):
        readings.note(f"{repeated.name} has different values at one time, with no label between them; the first counts")
    imported.levels = [own_levels(series, pace) for series in everything]
    imported.events = [
        event if event.start_unix_seconds else dataclasses.replace(event, start_unix_seconds=pace.start_unix_seconds)
        for event in readings.events
    ]


def _repeats_a_time(series: Series) -> bool:
    times = len(set(series.times))
    if not series.dated or series.kind == "result" or times == len(series.times):
        return False
    return times < len(set(zip(series.times, series.values, strict=True)))


def _snapshots(imports: list[Imported]) -> list[list[Imported]]:
    """Files that each hold one reading of the same counters are snapshots of one thing, in the order given."""
    groups: dict[object, list[Imported]] = defaultdict(list)
    for index, imported in enumerate(imports):
        if counters := _counters(imported):
            once = all(len(series.values) == 1 for series in counters)
            groups[(imported.format, counters[0].host) if once else index].append(imported)
    return list(groups.values())


def _counters(imported: Imported) -> list[Series]:
    return [series for series in imported.readings.series.values() if series.kind == "counter"]


def _add_rates(group: list[Imported], pace: Pace) -> None:
    """The rates of several snapshots are filed under the last that has a part in them."""
    joined: dict[object, Series] = {}
    turns: dict[object, int] = defaultdict(int)
    later: list[Imported] = []
    for imported in group:
        counters = {(s.name, s.host, s.dated, *s.labels.items()): s for s in _counters(imported)}
        known = [key for key in counters if key in joined]
        turn = max((turns[key] for key in known), default=0)
        later += [imported] * bool(known)
        for key, series in counters.items():
            turns[key] = turn + 1
            if not series.dated and turn:
                series.times[0] = turn
            if key in joined:
                joined[key].times += series.times
                joined[key].values += series.values
            else:
                joined[key] = series
    holder = (later or group)[-1]
    found = rates(list(joined.values()), pace)
    holder.levels += found
    if found and later:
        holder.readings.note("its rates come from the same counters in the files before it, taken as one thing's")
    elif not found:
        holder.readings.note(
            "its counters are totals since boot or since they were cleared; rates need two readings with known "
            "times: save `date` above each, or give both files in one command, with --interval"
        )


def _labelled(everything: list[Levels], given: Labels) -> list[Levels]:
    """A file's own labels win. But a lone RDMA port takes the interface's name, by which its pauses are counted."""
    interfaces = {levels.labels.get("interface") for levels in everything} - {None}
    is_lone_port = len(interfaces) == 1 and any(levels.name == "rdma_retries_per_second" for levels in everything)
    forced = {"interface": given["interface"]} if is_lone_port and "interface" in given else {}
    return [dataclasses.replace(levels, labels=given | levels.labels | forced) for levels in everything]


def _without_secrets(levels: Levels) -> Levels:
    """Exporters label a series with the URL that they probed, or with a mount's source."""
    labels = {name: redact_url(value) for name, value in levels.labels.items()}
    return dataclasses.replace(levels, labels=labels, host=redact_url(levels.host))


def _explain(imported: Imported, pace: Pace, destination: Destination | None) -> None:
    readings, extent = imported.readings, imported.extent
    for note in readings.clock.notes.values():
        readings.note(note)
    unplaced = any(levels.kind == "level" and levels.ends is None for levels in imported.levels)
    if not destination:
        return
    if unplaced or any(event.start_unix_seconds is None for event in imported.events):
        needed = "--interval" if pace.start_unix_seconds else "--start, and --interval if it has several reports"
        readings.note(f"what has no time is not on the timeline; give {needed}")
    if imported.format == "csv" and not any(levels.name in SIGNALS for levels in imported.levels):
        readings.note("no rule knows its columns; name their signals with --map")
    nodes = {one.host for one in imported.levels if one.name.startswith(("disk_", "gpu_", "nfs_")) and one.host}
    if nodes and destination.hosts and not nodes & set(destination.hosts):
        readings.note(f"{min(nodes)} is not a host of the recording; if it is one by another name, give --host")
    if extent and destination.extent:
        apart = max(extent[0] - destination.extent[1], destination.extent[0] - extent[1])
        if apart > 0:
            side = "after" if extent[0] > destination.extent[1] else "before"
            readings.note(f"it lies {format_duration(apart)} {side} the recording; check its clock and --timezone")
