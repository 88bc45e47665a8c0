"""A CSV file with a column of times, as dashboards and storage servers export it.

    time,host,target,target_queue_requests,p99 [ms]
    2026-03-01T14:00:00Z,filer1,vol0,12,0.8

Each column of numbers is a series, and each column of text is a label. Columns that end in _total are counters.
"""

import csv
import re

from iostall.errors import FormatError
from iostall.formats.saved.cells import number
from iostall.formats.saved.clock import is_moment
from iostall.formats.saved.readings import Readings

_SEPARATORS = "\t;|,"
_TITLE_LINES = 30
_HOSTS = ("host", "hostname", "node", "switch", "server")
_LABELS = (*_HOSTS, "device", "interface", "port", "priority", "queue", "gpu", "target", "mount", "rank", "id", "index")
_NO_VALUE = re.compile(r"|-+|\[?n/?a\]?|#n/a|nan|null|none|nil|undefined|\?|#\w+/?0?[!?]", re.I)
_FIGURE = re.compile(r"([-+]?(?:\d[\d.,' \u202f]*)?[.,]?\d(?:[eE][-+]?\d+)?) ?(%|[A-Za-zµ/]{1,6})?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # 1,234


def recognises(text: str) -> bool:
    return _layout(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]) is not None


def read(text: str, out: Readings) -> None:
    lines = text.split("\n")
    separator, first, times = _layout(lines[:_TITLE_LINES]) or (",", 0, slice(0))
    header, *others = _rows(lines[first:], separator)
    rows = [(moment, row) for row in others if (moment := out.clock.moment(" ".join(row[times])))]
    whole = [(moment, row) for moment, row in rows if len(row) >= len(header) and not any(row[len(header) :])]
    if len(whole) < len(rows):
        out.note(
            f"{len(rows) - len(whole)} of its rows do not have the header's {len(header)} cells, and were left out"
        )
    if undated := [row for row in others if any(row) and row != header and not is_moment(" ".join(row[times]))]:
        out.note(f"{len(undated)} of its rows have no time, such as {separator.join(undated[0])[:60]!r}")
    names = {at: name for at, name in enumerate(header) if name and at not in range(times.start, times.stop)}
    if len(set(names.values())) < len(names):
        raise FormatError("two of its columns have the same name")
    columns = {name: [row[at] for _, row in whole] for at, name in names.items()}
    figures = {name: found for name, cells in columns.items() if (found := _figures(name, cells, separator, out))}
    texts = {name: cells for name, cells in columns.items() if name not in figures and any(cells)}
    host = out.host
    for index, (moment, _) in enumerate(whole):
        labels = {name.lower(): cells[index] for name, cells in texts.items() if cells[index]}
        out.host = next((labels.pop(name) for name in _HOSTS if name in labels), host)
        out.at(moment)
        for name, values in figures.values():
            out.add("counter" if name.endswith("_total") else "level", name, values[index], labels)
    out.host = host


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    except csv.Error as error:
        raise FormatError(f"it is not valid CSV: {error}") from None


def _layout(lines: list[str]) -> tuple[str, int, slice] | None:
    """The separator, the header's line and the columns of the time, which may be one for the date and one more."""
    lines = [line[:100_000] for line in lines]
    for separator in _SEPARATORS:
        header: tuple[int, list[str]] | None = None
        for index, line in enumerate(lines):
            row = [*_rows([line], separator), []][0]
            places = (slice(at, at + width) for width in (1, 2) for at in range(min(len(row), 12) - width + 1))
            found = [place for place in places if is_moment(" ".join(row[place]))]
            if header and found and len(row) > 1:
                named = (place for place in found if re.search("time|date|^ts$", " ".join(header[1][place]), re.I))
                return separator, header[0], next(named, found[0])
            if not found and sum(map(bool, row)) >= max(2, sum(map(bool, header[1])) if header else 0):
                header = (index, row)
    return None


def _figures(name: str, cells: list[str], separator: str, out: Readings) -> tuple[str, list[float | None]] | None:
    """The name, with the cells' unit if they have one, and the values. None for a column of text."""
    given = [cell for cell in cells if not _NO_VALUE.fullmatch(cell)]
    matches = {cell: match for cell in given if (match := _FIGURE.fullmatch(cell.replace("\u2212", "-")))}
    if name.lower() in _LABELS or 2 * sum(cell in matches for cell in given) < len(given):
        return None
    units = {match[2] for match in matches.values()} - {None}
    if len(units) > 1:
        raise FormatError(f"column {name!r} mixes the units {' and '.join(sorted(units))}; export unformatted values")
    digits = {cell: re.sub(r"[' \u202f]", "", match[1]) for cell, match in matches.items()}
    grouping = "." if _has_decimal_comma(name, list(digits.values()), separator) else ","
    values = {cell: number(figure.replace(grouping, "")) for cell, figure in digits.items()}
    if odd := [cell for cell in given if values.get(cell) is None]:
        out.note(f"column {name!r} has cells that are not numbers, such as {odd[0]!r}; they are gaps")
    return f"{name} [{units.pop()}]" if units else name, [values.get(cell) for cell in cells]


def _has_decimal_comma(name: str, figures: list[str], separator: str) -> bool:
    for figure in figures:
        if "," in figure and "." in figure:
            return figure.rindex(",") > figure.rindex(".")
        if figure.count(",") > 1 or figure.count(".") > 1:
            return "." in figure
    commas = [figure for figure in figures if "," in figure]
    if not commas or any("." in figure for figure in figures):
        return False
    if separator == ";" or not all(map(_EITHER.fullmatch, commas)):
        return True
    raise FormatError(
        f"{commas[0]} in column {name!r} is ambiguous: it is {commas[0].replace(',', '')} or "
        f"{commas[0].replace(',', '.')}; export the numbers without commas"
    )
