"""--map: gives a series of the user's own the name, the unit and the labels that rules know."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from iostall.errors import IostallError
from iostall.importers.saved.readings import Labels, Series, Term
from iostall.signals.names import SIGNALS
from iostall.units import parse_duration, parse_rate, parse_share, parse_size

_UNIT_IN_NAME = re.compile(
    r"[\[(]([^][()]+)[])]\s*$"
    r"|[_ ]([numµ]s|[num]sec|pct|percent|[kmgt]i?(?:b|bit)(?:ps|/s|_s|_per_s(?:ec(?:ond)?)?)?)$|(%)",
    re.I,
)
_SPELLINGS = {"msec": "ms", "usec": "us", "nsec": "ns", "pct": "%", "percent": "%"}
_RATES = ("_per_second", "_fraction")  # the endings of the signals that a running total can give
_RISES_OF_A_TOTAL = 6  # a level hardly ever rises so often without falling once
_OTHER_NAMES = {
    "interface": ("port", "ifname", "ifName", "nic", "link"),
    "target": ("volume", "ost", "lun", "pool"),
    "device": ("disk", "dev"),
}


@dataclass(frozen=True)
class Mapping:
    signal: str
    scale: float
    is_total: bool | None  # None where the user did not say


def parse_mapping(text: str) -> tuple[str, Mapping]:
    """Reads ``NAME=SIGNAL[:UNIT][:total]``. UNIT defaults to the unit in NAME, or else to the signal's own."""
    name, _, target = (piece.strip() for piece in text.rpartition("="))
    signal, _, unit = target.removesuffix(":total").partition(":")
    if not name:
        raise IostallError(f"--map {text!r} is not NAME=SIGNAL[:UNIT], such as p99=target_tail_latency_seconds:ms")
    if signal not in SIGNALS:
        close = get_close_matches(signal, SIGNALS, cutoff=0.4)
        suggestion = f"; the nearest are {', '.join(close)}" if close else ""
        raise IostallError(f"--map: {signal!r} is not a signal{suggestion}")
    is_total = None
    if target.endswith(":total") or name.endswith("_total"):
        is_total = True
    elif unit:
        is_total = False
    unit = unit or _unit_in_name(name)
    try:
        return name, Mapping(signal, _scale(signal, _SPELLINGS.get(unit.lower(), unit), bool(is_total)), is_total)
    except IostallError:
        raise IostallError(
            f"--map {text!r}: {unit!r} is not a unit of {signal}, or is ambiguous; end it with a unit such as :ms, "
            ":%, :MiB/s or :Gbit/s, with :1 to leave the values as they are, or with :total for a total"
        ) from None


def _unit_in_name(name: str) -> str:
    match = _UNIT_IN_NAME.search(name.removesuffix("_total"))
    if not match:
        return ""
    return re.sub(r"_(s|per_s\w*)$", "/s", match[match.lastindex or 0])


def _scale(signal: str, unit: str, is_total: bool) -> float:
    if unit in ("", "1"):
        return 1
    if signal.endswith("bytes_per_second"):
        return parse_rate(f"1 {unit}" if re.search(r"/s|ps$", unit) else f"1 {unit}/s")
    if signal.endswith("_seconds") or (is_total and signal.endswith("_fraction")):  # time, as a share of the time
        return 1e-9 if unit == "ns" else parse_duration(f"1 {unit}")
    for ending, parse in (("_bytes", parse_size), ("_fraction", parse_share)):
        if signal.endswith(ending):
            return parse(f"1 {unit}")
    raise IostallError(unit)


def apply_mappings(all_series: list[Series], mappings: dict[str, Mapping]) -> None:
    for name, mapping in mappings.items():
        chosen = [series for series in all_series if name in (series.name, series.name.rpartition(" [")[0])]
        if not chosen:
            names = list(dict.fromkeys(repr(series.name) for series in all_series))
            raise IostallError(f"--map: no series is named {name!r}; there are {', '.join(names[:12])}")
        for series in chosen:
            _apply(series, mapping if series.name == name else _with_cells_unit(series.name, mapping))


def _with_cells_unit(name: str, mapping: Mapping) -> Mapping:
    """For a column whose cells have a unit, which the CSV reader appended to the name that the user gave."""
    suffix = ":total" if mapping.is_total else ""
    return parse_mapping(f"{name}={mapping.signal}{suffix}")[1]


def _apply(series: Series, mapping: Mapping) -> None:
    signal = mapping.signal
    labels = _known_labels(series.labels, mapping.signal)
    if series.kind == "counter" or mapping.is_total:
        if not signal.endswith(_RATES):
            raise IostallError(f"--map: {series.name} is a counter, which gives a rate, and {signal} is none")
        series.kind = "counter"
        series.terms = (Term(signal, labels, mapping.scale),)
        series.drop_gaps()
        return
    values = [value * mapping.scale for value in series.values]
    if mapping.is_total is None and signal.endswith(_RATES) and _only_rises(values):
        raise IostallError(
            f"--map: {series.name} only ever rises; end its mapping with :total if it is a running total, "
            "and with its unit or :1 if it is a rate"
        )
    if mapping.is_total is None and signal.endswith("_fraction") and any(value > 1.5 for value in values):
        raise IostallError(f"--map: {series.name} has values above 1; end its mapping with :% if they are percentages")
    series.name = signal
    series.labels = labels
    series.values = values


def _only_rises(values: list[float]) -> bool:
    steps = [later - earlier for earlier, later in pairwise(values)]
    return sum(step > 0 for step in steps) >= _RISES_OF_A_TOTAL and not any(step < 0 for step in steps)


def _known_labels(labels: Labels, signal: str) -> Labels:
    """Renames labels to those that the signal uses, such as `port` to `interface`."""
    known = dict(labels)
    for label in set(SIGNALS[signal].labels) - set(labels):
        for synonym in _OTHER_NAMES.get(label, ()):
            if synonym in known:
                known[label] = known.pop(synonym)
                break
    return known
