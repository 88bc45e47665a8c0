"""Metrics as plain values, and how they are handed to the Prometheus client."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.core import Metric

from iostall.units import printable

_LONGEST_LABEL = 200


class Sample(NamedTuple):
    family: "Family"
    labels: dict[str, str]
    value: float
    suffix: str = ""  # of a histogram's parts


@dataclass(frozen=True)
class Family:
    name: str  # after iostall_. A counter's ends in _total
    meaning: str
    is_histogram: bool = False

    def of(self, value: float, **labels: object) -> Sample:
        """A label that is not known is left out."""
        return Sample(self, {name: str(text) for name, text in labels.items() if text not in (None, "")}, value)


def as_metrics(samples: Iterable[Sample]) -> list[Metric]:
    """Prometheus takes a series only once. Where labels coincide, the values are added up."""
    series: dict[Family, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
    for family, labels, value, suffix in samples:
        values, key = series.setdefault(family, {}), (suffix, tuple(map(_clean, labels.items())))
        values[key] = values.get(key, 0) + value
    metrics = []
    for family, values in series.items():
        kind = "histogram" if family.is_histogram else "counter" if family.name.endswith("_total") else "gauge"
        metrics.append(metric := Metric(f"iostall_{family.name.removesuffix('_total')}", family.meaning, kind))
        for (suffix, pairs), value in values.items():
            metric.add_sample(f"iostall_{family.name}{suffix}", dict(pairs), value)
    return metrics


def _clean(label: tuple[str, str]) -> tuple[str, str]:
    """A path need not be UTF-8, and a scrape must be."""
    name, text = label
    return name, (text if text.isprintable() else printable(text))[:_LONGEST_LABEL]
