"""Turns imported counters into rates, also across files, and refuses those whose rates would be wrong."""

from collections import defaultdict

from iostall.errors import IostallError
from iostall.importers.imported import Imported
from iostall.importers.levels import Timing, rates
from iostall.importers.saved.readings import LISTING, Series


def refuse_rounded_counters(imported: Imported) -> None:
    """The steps of a total that was rounded to six digits are not its rate."""
    for series in _counters(imported):
        if cell := imported.readings.rounded_cells.get(series.name):
            raise IostallError(
                f"{imported.name}: a spreadsheet has rounded the counter {series.name} to cells such as {cell}; "
                "format the column as a number, and save it again"
            )


def refuse_repeats_across_files(imports: list[Imported]) -> None:
    """--interval is the time between files or between one file's readings. It cannot be both."""
    holders: dict[object, tuple[Imported, Series]] = {}
    for imported in imports:
        for series in _counters(imported):
            if series.dated:
                continue
            other, known = holders.setdefault(_counter_key(series), (imported, series))
            if other.digest != imported.digest and len(known.values) + len(series.values) > 2:
                repeating = other if len(known.values) > 1 else imported
                raise IostallError(
                    f"{other.name} and {imported.name} have the same counters without times, and {repeating.name} "
                    "lists them more than once, so it may hold several hosts or devices; save each with its name, "
                    "or, if a file is one device's log, import it by itself"
                )


def refuse_empty_files(imports: list[Imported], groups: list[list[Imported]]) -> None:
    """A reading in which nothing was counted yet is of use only as the zero of another in its group."""
    empty = {imported.name for imported in imports if not (imported.levels or imported.events)}
    if not empty:
        return
    for group in groups:
        counted = {_counter_key(series) for imported in group if imported.levels for series in _counters(imported)}
        empty -= {imported.name for imported in group if counted.intersection(map(_counter_key, _counters(imported)))}
    if empty:
        outcome = ". Nothing was imported" if len(imports) > 1 else ""
        raise IostallError(f"{min(empty)}: it has counted nothing yet, so it gives no series{outcome}")


def group_snapshots(imports: list[Imported]) -> list[list[Imported]]:
    """Groups the files that hold a single reading, by format and host. Other files with counters stand alone."""
    groups: dict[object, list[Imported]] = defaultdict(list)
    for index, imported in enumerate(imports):
        if counters := _counters(imported):
            is_snapshot = all(len(series.values) == 1 for series in counters)
            hosts = {series.host for series in counters}
            key = (imported.format, hosts.pop() if len(hosts) == 1 else None) if is_snapshot else index
            groups[key].append(imported)
    return list(groups.values())


def add_rates(group: list[Imported], timing: Timing) -> None:
    """Joins the files' counters in the order given. The last file that repeats a counter gets the rates."""
    joined: dict[object, Series] = {}
    next_report: dict[object, int] = defaultdict(int)  # the number of each counter's next reading
    repeating: list[Imported] = []  # the files with a counter that an earlier file has too
    for imported in group:
        counters = {_counter_key(series): series for series in _counters(imported)}
        known = [key for key in counters if key in joined]
        report = max((next_report[key] for key in known), default=0)
        if known:
            repeating.append(imported)
        for key, series in counters.items():
            next_report[key] = report + 1
            if not series.dated and report:
                series.times[0] = report
            if key in joined:
                joined[key].times += series.times
                joined[key].values.extend(series.values)
            else:
                joined[key] = series
    last = (repeating or group)[-1]
    found = rates(list(joined.values()), timing)
    last.levels += found
    listed = {series.host for series in joined.values() if series.name == LISTING}
    unlisted = [series for series in joined.values() if series.host not in listed]
    lone = [series.name for series in unlisted if len(series.values) == 1]
    if found and lone:
        last.readings.note(f"counters that are in only one reading give no rate, such as {lone[0]}")
    elif found and (late := _first_late_counter(unlisted)):
        last.readings.note(f"counters that its first reading lacks have no rate until they appear, such as {late}")
    if found and repeating:
        last.readings.note("its rates come from the same counters in the files before it, assuming one device")
    elif found and timing.interval_seconds and any(len(one.values) > 1 and not one.dated for one in joined.values()):
        last.readings.note("it repeats its counters without times; its rates assume that they are of one device")
    elif not found:
        last.readings.note(
            "its counters are totals since boot or since they were cleared; rates need two readings with known "
            "times: save `date` above each, or give both files in one command, with --interval"
        )


def _counters(imported: Imported) -> list[Series]:
    return [series for series in imported.readings.series.values() if series.kind == "counter"]


def _counter_key(series: Series) -> tuple[object, ...]:
    return series.name, series.host, series.dated, *series.labels.items()


def _first_late_counter(counters: list[Series]) -> str | None:
    """The name of a counter that began after another of its device, and has fewer readings."""
    longest: dict[object, Series] = {}
    for series in sorted(counters, key=lambda series: -len(series.times)):
        other = longest.setdefault((series.host, series.dated, *series.labels.items()), series)
        if len(series.times) < len(other.times) and series.times[0] > other.times[0]:
            return series.name
    return None
