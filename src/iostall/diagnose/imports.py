"""Sorts imported files by host, and says which of them cannot be compared with the job."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from iostall.analysis.arrays import Intervals
from iostall.diagnose.names import find_host
from iostall.diagnose.overview import marks_of, signals_of
from iostall.diagnose.report import Note
from iostall.diagnose.symptoms.catalogue import symptoms_of
from iostall.diagnose.symptoms.disks import unjudged_disks
from iostall.recording.reader import Part
from iostall.signals.names import SIGNALS
from iostall.signals.signal import Mark, Signal, Signals
from iostall.units import format_duration, format_moment

_OF_A_CLIENT = ("gpu_", "gds_", "nfs_", "lustre_")


class Imports:
    def __init__(self, parts: Sequence[Part], origin: float, span: tuple[float, float], hosts: Collection[str]) -> None:
        """``span`` is the job's, in Unix seconds, and ``hosts`` are its own."""
        self.parts: list[Part] = []  # those that meet the span
        self.marks: list[Mark] = []
        self.notes: list[Note] = []  # on files without times
        self.missing: list[str] = []
        self.of_host: dict[str, list[Signal]] = defaultdict(list)
        self.elsewhere: dict[str, list[Signal]] = defaultdict(list)  # switches, servers and other clients
        self._find = cache(lambda name: find_host(name, hosts))
        self._has_hosts = bool(hosts)
        for part in parts:
            signals = signals_of([part], origin)
            marks = marks_of([part], origin)
            self.missing += [f"{part.imported_from}: {damage}; the rest was read" for damage in sorted(part.damage)]
            if not signals and not marks:
                self.notes += _notes_on_means(part)
                self.missing.append(
                    f"{part.imported_from} has no times, so it cannot be compared with the stalls; "
                    "give import --start to set them"
                )
            elif part.extent[0] > span[1] or part.extent[1] < span[0]:
                self.missing.append(_missed(part, span))
            else:
                self.parts.append(part)
                self.marks += marks
                self._sort(part, signals)

    def _sort(self, part: Part, signals: list[Signal]) -> None:
        for signal in signals:
            is_switch = signal.labels.get("role") == "switch"
            host = None if is_switch else self._find(signal.host)
            if host:
                self.of_host[host].append(replace(signal, host=host))
            else:
                self.elsewhere[signal.host].append(signal)
        if disks := unjudged_disks(Signals(signals)):
            self.missing.append(
                f"{part.imported_from} does not say whether {', '.join(disks[:3])} is flash, and its await is too long "
                "for flash; if it is flash, give import --label medium=flash"
            )
        is_from_a_client = any(signal.name.startswith(_OF_A_CLIENT) or not signal.host for signal in signals)
        if self._has_hosts and is_from_a_client and not any(self._find(signal.host) for signal in signals):
            self.missing.append(
                f"{part.imported_from} names none of the job's hosts; if it comes from one of them, give import --host"
            )


def _notes_on_means(part: Part) -> list[Note]:
    """A file without times keeps only the mean of each series. The rules see that mean as a single reading."""
    once = Intervals(np.zeros(1), np.ones(1))
    by_host = defaultdict(list)
    for series in part.records("series"):
        mean = series.get("mean")
        if series["name"] in SIGNALS and isinstance(mean, (int, float)):
            values = np.array([mean], np.float64)
            by_host[series.get("kind") == "average", series["host"]].append(
                Signal(series["name"], series["host"], series["labels"], once, values, "")
            )
    notes: dict[str, Note] = {}
    for (since_boot, host), signals in sorted(by_host.items()):
        for symptom in symptoms_of(Signals(signals)):
            check = symptom.check
            if check.worth_a_note:
                period = "on average since boot" if since_boot else "on average"
                evidence = f"{symptom.text}, {period} in {part.imported_from}"
                notes.setdefault(check.code, Note(check.code, [host] if host else [], evidence, check.remedy))
    return list(notes.values())


def _missed(part: Part, span: tuple[float, float]) -> str:
    start, end = part.extent
    when = (
        f"begins {format_duration(start - span[1])} after the job's end"
        if start > span[1]
        else f"ends {format_duration(span[0] - end)} before the job's start"
    )
    return (
        f"{part.imported_from} was not used: it starts at {format_moment(start)} and {when}; if its time zone is "
        "wrong, import it again with the right one"
    )
