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
    suffix: str = ""  # _bucket, _count or _sum, in a histogram


@dataclass(frozen=True)
class Family:
    name: str  # without the prefix iostall_; a counter's name ends in _total
    meaning: str
    is_histogram: bool = False

    @property
    def kind(self) -> str:
        if self.is_histogram:
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"

    def of(self, value: float, **labels: object) -> Sample:
        """A sample of this family. Labels that are None or empty are left out."""
        return Sample(self, {name: str(text) for name, text in labels.items() if text not in (None, "")}, value)


def as_metrics(samples: Iterable[Sample]) -> list[Metric]:
    """Prometheus takes a series only once. Where labels coincide, the values are added up."""
    series: dict[Family, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
    for family, labels, value, suffix in samples:
        values = series.setdefault(family, {})
        key = (suffix, tuple(map(_clean, labels.items())))
        values[key] = values.get(key, 0) + value
    metrics = []
    for family, values in series.items():
        metric = Metric(f"iostall_{family.name.removesuffix('_total')}", family.meaning, family.kind)
        metrics.append(metric)
        for (suffix, pairs), value in values.items():
            metric.add_sample(f"iostall_{family.name}{suffix}", dict(pairs), value)
    return metrics


def _clean(label: tuple[str, str]) -> tuple[str, str]:
    """Escapes and shortens a label's value. A path need not be UTF-8, but a scrape must be."""
    name, text = label
    return name, (text if text.isprintable() else printable(text))[:_LONGEST_LABEL]
