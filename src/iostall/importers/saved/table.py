"""A CSV file with a column of times, as dashboards and storage servers export it.

    time,host,target,target_queue_requests,p99 [ms]
    2026-03-01T14:00:00Z,filer1,vol0,12,0.8

Each column of numbers is a series, and each column of text is a label. So is a column of whole numbers that tells
the rows of one time apart. Columns that end in _total are counters.
"""

import contextlib
import csv
import re
from collections import Counter

from iostall.errors import FormatError, IostallError
from iostall.formats.decoding import REPLACEMENT
from iostall.importers.saved.cells import number, scaled
from iostall.importers.saved.clock import is_moment
from iostall.importers.saved.readings import Readings
from iostall.units import parse_duration, parse_rate, parse_size, plural

_SEPARATORS = "\t;|,"
_TITLE_LINES = 30
_MAX_ID_STEP = 16  # between neighbouring ids, on average
_HOSTS = ("host", "hostname", "node", "switch", "server")
_LABELS = (*_HOSTS, "device", "interface", "port", "priority", "gpu", "target", "mount", "rank", "id", "index")
_METRICS = ("metric", "name", "__name__", "_field")  # beside a column of values, these name the series
_BASE_UNITS = {"B/s": parse_rate, "s": parse_duration, "B": parse_size}
_NO_VALUE = re.compile(r"|-+|\[?n/?a\]?|#n/a|nan|null|none|nil|undefined|\?|#\w+/?0?[!?]", re.I)
_FIGURE = re.compile(r"([-+]?(?:\d[\d.,' \u202f]*)?[.,]?\d(?:[eE][-+]?\d+)?) ?(%|[A-Za-zµ/]{1,6})?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 may be either


def recognises(text: str) -> bool:
    return _layout(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]) is not None


def read(text: str, out: Readings) -> None:
    lines = text.split("\n")
    separator, first, times = _layout(lines[:_TITLE_LINES]) or (",", 0, slice(0, 1))
    header, *rows = _rows(lines[first:], separator)
    dated = _dated(header, rows, times, out)
    if REPLACEMENT in text:
        _refuse_undecoded([header, *(row for _, row in dated)])
    names = {at: name for at, name in enumerate(header) if name and at not in range(times.start, times.stop)}
    if len(set(names.values())) < len(names):
        raise FormatError("two of its columns have the same name")
    columns = {name: [row[at] for _, row in dated] for at, name in names.items()}
    moments = [moment for moment, _ in dated]
    numeric = {}
    for name, cells in columns.items():
        matches = _matches(name, cells)
        if matches is not None:
            numeric[name] = matches
    for name in _id_columns(moments, columns, list(numeric)):
        del numeric[name]
    numbers = [match[1] for matches in numeric.values() for match in matches.values()]
    grouping = "." if _has_decimal_comma(numbers, separator) else ","
    figures = []
    for name, matches in numeric.items():
        figures.append(_figures(name, columns.pop(name), matches, grouping, out))
    _add_rows(moments, columns, figures, out)


def _refuse_undecoded(rows: list[list[str]]) -> None:
    """Bytes that are not UTF-8 would change a name, a unit or a number."""
    for row in rows:
        for cell in row:
            if REPLACEMENT in cell:
                raise FormatError(f"the cell {cell[:60]!r} is in another encoding; save the file as UTF-8")


def _add_rows(
    moments: list[float], texts: dict[str, list[str]], figures: list[tuple[str, list[float | None]]], out: Readings
) -> None:
    host = out.host
    for index, moment in enumerate(moments):
        labels = {name.lower(): cells[index] for name, cells in texts.items() if cells[index]}
        out.host = _pop_first(labels, _HOSTS, host)
        out.at(moment)
        for title, values in figures:
            is_unnamed = title.lower() in ("value", "_value")
            name = _pop_first(labels, _METRICS, title) if is_unnamed else title
            out.add("counter" if name.endswith("_total") else "level", name, values[index], labels)
    out.host = host


def _pop_first(labels: dict[str, str], names: tuple[str, ...], default: str) -> str:
    for name in names:
        if name in labels:
            return labels.pop(name)
    return default


def _id_columns(moments: list[float], columns: dict[str, list[str]], numeric: list[str]) -> list[str]:
    """The numeric columns that hold ids, such as those of queues or OSTs: the same few numbers recur at each time."""
    text_columns = [cells for name, cells in columns.items() if name not in numeric]
    rows: list[object] = list(zip(moments, *text_columns, strict=True))
    found: list[str] = []
    for name in numeric:
        most = max(Counter(rows).values(), default=1)  # the most rows that nothing tells apart so far
        cells = columns[name]
        if most == 1 or len(found) == len(numeric) - 1:  # one must be left to be the value
            break
        split: list[object] = list(zip(rows, cells, strict=True))
        if _look_like_ids(set(cells), most) and len(set(split)) >= 1.5 * len(set(rows)):
            rows = split
            found.append(name)
    return found


def _look_like_ids(cells: set[str], most: int) -> bool:
    """Ids lie close together, unlike measurements that happen to be constant."""
    if len(cells) > most or not all(map(str.isdecimal, cells)):
        return False
    return max(map(int, cells)) - min(map(int, cells)) < _MAX_ID_STEP * len(cells)


def _dated(header: list[str], rows: list[list[str]], times: slice, out: Readings) -> list[tuple[float, list[str]]]:
    dated = []
    others = []
    for row in rows:
        fits = len(row) >= len(header) and not any(row[len(header) :])
        moment = out.clock.moment(" ".join(row[times])) if fits else None
        if moment:
            dated.append((moment, row))
        elif any(row) and row != header:
            others.append(row)
    if others:
        example = ",".join(others[0])[:60]
        out.note(f"left out for lack of a time or of the header's cells: {plural(len(others), 'row')} like {example!r}")
    return dated


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    except csv.Error as error:
        raise FormatError(f"it is not valid CSV: {error}") from None


def _layout(lines: list[str]) -> tuple[str, int, slice] | None:
    """The separator, the header's line and the columns of the time, which may be one for the date and one more."""
    lines = [line[:100_000] for line in lines]
    for separator in _SEPARATORS:
        header: list[str] = []
        header_index = 0
        for index, line in enumerate(lines):
            rows = _rows([line], separator)
            row = rows[0] if rows else []
            found = _time_columns(row)
            if header and found and len(row) > 1:
                return separator, header_index, _likeliest(found, header, row)
            if not found and _count_filled(row) >= max(2, _count_filled(header)):
                header = row
                header_index = index
    return None


def _time_columns(row: list[str]) -> list[slice]:
    """The single cells, and then the pairs of cells, that hold a date and time. Only the first 12 are tried."""
    found = []
    for width in (1, 2):
        for start in range(min(len(row), 12) - width + 1):
            place = slice(start, start + width)
            if is_moment(" ".join(row[place])):
                found.append(place)
    return found


def _count_filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell)


def _likeliest(places: list[slice], header: list[str], row: list[str]) -> slice:
    """A count of bytes may look like seconds since 1970, so a column that is named or written as a time comes first."""
    named = (place for place in places if re.search("time|date|^ts$", " ".join(header[place]), re.I))
    written = (place for place in places if number(" ".join(row[place])) is None)
    return [*named, *written, *places][0]


def _matches(name: str, cells: list[str]) -> dict[str, re.Match[str]] | None:
    """Each cell that is a figure, perhaps with a unit. None for a column of text."""
    given = [cell for cell in cells if not _NO_VALUE.fullmatch(cell)]
    matches = {}
    for cell in given:
        if match := _FIGURE.fullmatch(cell.replace("\u2212", "-")):
            matches[cell] = match
    is_mostly_text = 2 * sum(cell in matches for cell in given) < len(given)
    return None if name.lower() in _LABELS or is_mostly_text else matches


def _has_decimal_comma(figures: list[str], separator: str) -> bool:
    """A file uses one decimal mark throughout, so the first unambiguous number decides."""
    for figure in figures:
        if "," in figure and "." in figure:
            return figure.rindex(",") > figure.rindex(".")
        if figure.count(",") > 1 or figure.count(".") > 1:
            return "." in figure
        if ("," in figure or "." in figure) and not _GROUPED.fullmatch(figure):
            return "," in figure
    either = next((figure for figure in figures if "," in figure), None)
    if either and separator != ";":
        raise FormatError(
            f"{either} is ambiguous: it is {either.replace(',', '')} or {either.replace(',', '.')}; "
            "export the numbers without commas"
        )
    return bool(either)


def _figures(
    name: str, cells: list[str], matches: dict[str, re.Match[str]], grouping: str, out: Readings
) -> tuple[str, list[float | None]]:
    """The name, with the cells' unit if they have one, and the values."""
    units = {match[2] for match in matches.values()} - {None}
    thousands = re.compile(rf"[' \u202f]|(?<=\d)[{grouping}](?=\d{{3}}(?!\d))")
    values = {cell: number(thousands.sub("", match[1])) for cell, match in matches.items()}
    odd = [cell for cell in cells if values.get(cell) is None and not _NO_VALUE.fullmatch(cell)]
    if odd:
        out.note(f"column {name!r} has cells that are not numbers, such as {odd[0]!r}; they are gaps")
    if len(units) > 1:
        base, scales = _common_unit(name, units)
        values = {cell: scaled(value, scales.get(matches[cell][2], 1)) for cell, value in values.items()}
        units = {base}
    unit = f" [{units.pop()}]" if units else ""
    return name.removesuffix(unit) + unit, [values.get(cell) for cell in cells]


def _common_unit(name: str, units: set[str]) -> tuple[str, dict[str, float]]:
    """Grafana exports cells as it shows them: 900 MB/s, then 1.2 GB/s."""
    for base, parse in _BASE_UNITS.items():
        with contextlib.suppress(IostallError):
            return base, {unit: parse(f"1 {unit}") for unit in units}
    raise FormatError(f"column {name!r} mixes the units {' and '.join(sorted(units))}; export unformatted values")
