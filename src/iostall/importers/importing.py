"""Reads files and servers, lines their readings up, and adds them to a recording."""

import dataclasses
import time
from pathlib import Path

import xxhash

from iostall.errors import IostallError
from iostall.formats.addresses import redact_url
from iostall.formats.redact import HIDDEN
from iostall.formats.text import read_text
from iostall.importers import counters, server
from iostall.importers.imported import Imported
from iostall.importers.levels import Levels, Timing, own_levels
from iostall.importers.mapping import apply_mappings
from iostall.importers.options import DECIMAL_MARKS, Options
from iostall.importers.result import ImportResult
from iostall.importers.saved import catalog, parts
from iostall.importers.saved.clock import Clock
from iostall.importers.saved.readings import LISTING, Labels, Readings
from iostall.importers.store import Destination
from iostall.signals.names import SIGNALS
from iostall.units import format_duration, format_moment

_SERVER_SECONDS = 3600  # how far back a server is queried, without --since or a recording
_MARGIN_SECONDS = 120  # around a recording, so that its first and last rates have both their scrapes


def import_sources(sources: list[str], directory: Path | None, options: Options) -> ImportResult:
    """Nothing is written unless every source can be read."""
    destination = Destination(directory) if directory else None
    extent = destination.extent if destination else None
    imports = _read_all(sources, options, extent)
    for imported in imports:
        _resolve_hosts(imported, options, destination.hosts if destination else [])
    all_series = [series for imported in imports for series in imported.readings.series.values()]
    apply_mappings([series for series in all_series if series.name != LISTING], options.mappings)
    for imported in imports:
        counters.refuse_rounded_counters(imported)
    timing = Timing(options.start_unix_seconds, options.interval_seconds)
    if timing.interval_seconds:
        counters.refuse_repeats_across_files(imports)
    for imported in imports:
        _derive(imported, timing)
    groups = counters.group_snapshots(imports)
    for group in groups:
        counters.add_rates(group, timing)
    for imported in imports:
        imported.levels = [_without_secrets(levels) for levels in _labelled(imported.levels, options.labels)]
        _add_notes(imported, timing, destination)
    counters.refuse_empty_files(imports, groups)
    if destination:
        destination.add(imports)
    files = [imported.summary() for imported in imports]
    return ImportResult(recording=str(directory) if directory else None, files=files)


def _read_all(sources: list[str], options: Options, extent: tuple[float, float] | None) -> list[Imported]:
    has_server_options = options.queries or options.since_unix_seconds or options.until_unix_seconds
    if has_server_options and not any(map(server.is_server, sources)):
        raise IostallError("--query, --since and --until are for a Prometheus server, such as http://localhost:9090")
    imports = []
    problems = []
    for source in dict.fromkeys(sources):
        read = _query_server if server.is_server(source) else _read_file
        try:
            imports.append(read(source, options, extent))
        except IostallError as error:
            name = redact_url(source) if "://" in source else str(Path(source))
            names_source = str(error).startswith((name, "cannot read"))
            problems.append(str(error) if names_source else f"{name}: {error}")
    if problems:
        if len(sources) > 1:
            problems.append("Nothing was imported")
        raise IostallError(". ".join(problems))
    return imports


def _read_file(source: str, options: Options, extent: tuple[float, float] | None) -> Imported:
    if "://" in source:
        raise IostallError("it is neither a file nor a Prometheus server, whose URL begins with http:// or https://")
    text = read_text(Path(source))
    clock = Clock(text, options.zone, options.date_order, extent[0] if extent else None)
    format_name, readings = catalog.read(text, clock, source, DECIMAL_MARKS.get(options.decimal_mark or ""))
    return Imported(source, format_name, xxhash.xxh3_128_hexdigest(text.strip().encode()), readings)


def _query_server(url: str, options: Options, extent: tuple[float, float] | None) -> Imported:
    end = options.until_unix_seconds or (extent[1] + _MARGIN_SECONDS if extent else time.time())
    start = options.since_unix_seconds or (extent[0] - _MARGIN_SECONDS if extent else end - _SERVER_SECONDS)
    if start >= end:
        raise IostallError(f"the period from {format_moment(start)} to {format_moment(end)} is empty")
    readings = Readings(Clock())
    name = redact_url(url)
    server.query(url, options.queries, (start, end), options.interval_seconds, readings)
    if not readings.series:
        raise IostallError("; ".join(readings.notes) or "the server's series have no values in that period")
    # The name lacks the URL's path, which may hold a token. Two servers behind one host differ by their series.
    series_keys = sorted(map(repr, readings.series)) if name.endswith(HIDDEN) else []
    identity = repr((name, options.queries, round(start), round(end), *series_keys))
    parts.separate(readings, is_table=True)
    return Imported(name, "prometheus", xxhash.xxh3_128_hexdigest(identity.encode()), readings)


def _resolve_hosts(imported: Imported, options: Options, recorded: list[str]) -> None:
    """Gives each series and event the recording's name for its host, by which the rules match it to a job."""
    readings = imported.readings
    named = {series.host for series in readings.series.values()} - {""}
    by_short_name = {host.partition(".")[0]: host for host in recorded}

    def resolve(host: str, is_switch: bool = False) -> str:
        if options.host and (not host or len(named) <= 1):
            return options.host
        if host or is_switch or not recorded:
            return host if host in recorded else by_short_name.get(host.partition(".")[0], host)
        if len(recorded) == 1:
            readings.note(f"it names no host, so it counts as {recorded[0]}'s; if it is another's, give --host")
            return recorded[0]
        readings.note("it names no host, so no rule can join it to a rank; give --host")
        return ""

    for series in readings.series.values():
        if series.kind != "result" or series.host or options.host:
            is_switch = (options.labels | series.labels).get("role") == "switch"
            series.host = resolve(series.host, is_switch)
    for index, event in enumerate(readings.events):
        if event.host or options.host:
            readings.events[index] = dataclasses.replace(event, host=resolve(event.host))


def _derive(imported: Imported, timing: Timing) -> None:
    readings = imported.readings
    all_series = [series for series in readings.series.values() if series.name != LISTING]
    averaged = {series.name for series in all_series if series.kind == "average"}
    if any(series.kind == "level" and series.name in averaged for series in all_series):
        readings.note("its first report was left out, since that is the average since boot or since the mount")
        all_series = [series for series in all_series if series.kind != "average"]
    elif averaged:
        readings.note("it holds only averages since boot or since the mount; run the tool with an interval")
    imported.levels = [own_levels(series, timing) for series in all_series]
    imported.events = [
        event if event.start_unix_seconds else dataclasses.replace(event, start_unix_seconds=timing.start_unix_seconds)
        for event in readings.events
    ]


def _labelled(all_levels: list[Levels], given: Labels) -> list[Levels]:
    """Adds the labels of --label. A file's own labels take precedence, with one exception.

    A file's only RDMA port takes the given interface name, because its pauses are counted under that name.
    """
    interfaces = {levels.labels.get("interface") for levels in all_levels} - {None}
    is_lone_port = len(interfaces) == 1 and any(levels.name == "rdma_retries_per_second" for levels in all_levels)
    forced = {"interface": given["interface"]} if is_lone_port and "interface" in given else {}
    return [dataclasses.replace(levels, labels=given | levels.labels | forced) for levels in all_levels]


def _without_secrets(levels: Levels) -> Levels:
    """Exporters label a series with the URL that they probed, or with a mount's source."""
    labels = {name: redact_url(value) for name, value in levels.labels.items()}
    return dataclasses.replace(levels, labels=labels, host=redact_url(levels.host))


def _add_notes(imported: Imported, timing: Timing, destination: Destination | None) -> None:
    """Adds notes on what had to be assumed about the file, and on what keeps the rules from using it."""
    readings = imported.readings
    extent = imported.extent
    for note in readings.clock.notes.values():
        readings.note(note)
    unplaced = any(levels.kind == "level" and levels.ends is None for levels in imported.levels)
    if not destination:
        return
    if unplaced or any(event.start_unix_seconds is None for event in imported.events):
        needed = "--interval" if timing.start_unix_seconds else "--start, and --interval if it has several reports"
        readings.note(f"what has no time is not on the timeline; give {needed}")
    if imported.format == "csv" and not any(levels.name in SIGNALS for levels in imported.levels):
        readings.note("no rule knows its columns; name their signals with --map")
    node_prefixes = ("disk_", "gpu_", "nfs_")
    nodes = {levels.host for levels in imported.levels if levels.name.startswith(node_prefixes) and levels.host}
    if nodes and destination.hosts and not nodes & set(destination.hosts):
        readings.note(f"{min(nodes)} is not a host of the recording; if it is one by another name, give --host")
    if extent and destination.extent:
        apart = max(extent[0] - destination.extent[1], destination.extent[0] - extent[1])
        if apart > 0:
            side = "after" if extent[0] > destination.extent[1] else "before"
            readings.note(f"it lies {format_duration(apart)} {side} the recording; check its clock and --timezone")
