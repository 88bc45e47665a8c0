"""Groups ports and abbreviates lists of names, to keep the evidence of a finding short."""

import re
from collections.abc import Callable, Hashable
from typing import TypeVar

from iostall.audit.switches.model import Port
from iostall.units import format_ranges

K = TypeVar("K", bound=Hashable)

_MOST_NAMED = 6


def group(ports: list[Port], key: Callable[[Port], K]) -> dict[K, list[Port]]:
    groups: dict[K, list[Port]] = {}
    for port in ports:
        groups.setdefault(key(port), []).append(port)
    return groups


def name_ports(ports: list[Port]) -> str:
    return name_all([port.name for port in ports])


def name_all(names: list[str]) -> str:
    """Writes ``swp1, swp2, swp3`` as ``swp1-3``. A long list is cut short."""
    groups: dict[tuple[str, int], list[int]] = {}  # by stem, and the width to which numbers are padded with zeros
    for name in dict.fromkeys(names):
        stem, digits = re.findall(r"(.*?)(\d{0,9})\Z", name, re.S)[0]
        if digits:
            width = len(digits) if digits.startswith("0") else 1
            groups.setdefault((stem, width), []).append(int(digits))
        else:
            groups[stem, 0] = []
    runs = []
    for (stem, width), numbers in groups.items():
        for run in format_ranges(numbers).split(", "):
            runs.append(stem + "-".join(end.zfill(width) for end in run.split("-")))
    if len(runs) <= _MOST_NAMED:
        return ", ".join(runs)
    return f"{', '.join(runs[:_MOST_NAMED])} and others, {len(set(names))} in all"
