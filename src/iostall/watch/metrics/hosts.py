"""The host's readings as metrics."""

import itertools
from collections.abc import Iterator, Mapping

from iostall.collect.host.reader import Reading
from iostall.collect.host.source import measures
from iostall.watch.metrics.catalogue import GROUPS, Group
from iostall.watch.metrics.samples import Family, Sample

_MOST_DEVICES = 4096  # of one source
_STATUSES = ("collected", "absent", "needs_root", "unavailable", "failed")
_MEDIA: dict[object, str] = {True: "rotational", False: "flash"}

_STATUS = Family("source_status", "1 for the outcome of a source's latest read")
_LEFT_OUT = Family("source_left_out_things", "Devices or the like that are left out because a source has too many")
_SOURCE_FAMILIES = dict.fromkeys(family for group in GROUPS.values() for family in group.families.values())
FAMILIES = (_STATUS, _LEFT_OUT, *_SOURCE_FAMILIES)


def status_samples(source: str, status: str) -> list[Sample]:
    return [_STATUS.of(status == possible, source=source, status=possible) for possible in _STATUSES]


def host_samples(reading: Reading) -> Iterator[Sample]:
    table = reading.source.table
    yield from status_samples(table, reading.status)
    if len(reading.about) > _MOST_DEVICES:
        yield _LEFT_OUT.of(len(reading.about) - _MOST_DEVICES, source=table)
    group = GROUPS[table]
    for key, about in itertools.islice(reading.about.items(), _MOST_DEVICES):
        if about.get("partition"):  # its disk counts the same requests
            continue
        labels = _labels(group, about)
        numbers = {name: value for name, value in about.items() if isinstance(value, (int, float))}
        numbers |= {measure.name: measure.value for measure in measures(reading.source, about, reading.values[key])}
        yield from (Sample(family, labels, numbers[name]) for name, family in group.families.items() if name in numbers)


def _labels(group: Group, about: Mapping[str, object]) -> dict[str, str]:
    known = {**about, "medium": _MEDIA.get(about.get("rotational")), group.name_label: about["name"]}
    labels = {}
    for name in (group.name_label, *group.labels):
        if name and known.get(name) is not None:
            labels[name] = str(known[name])
    if "operation" in labels:
        labels["operation"] = labels["operation"].lower()
    return labels
