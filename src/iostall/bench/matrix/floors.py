"""Checks the gate's floors: the least throughput and IOPS that the storage must deliver."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from iostall.bench.config import Config
from iostall.bench.matrix.checks import check
from iostall.bench.matrix.measures import Measures
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, Check

AT_CEILING_FRACTION = 0.85  # a load above this share of its configured ceiling counts as held back by that ceiling


def floor_checks(measures: Measures, config: Config) -> Iterator[Check]:
    """A missed floor is inconclusive if the configuration or the load generator held the load back."""
    gate = config.gate
    for kind, name, floor, figure, unit in (
        ("reads", "read_throughput", gate.read_bytes_per_second, measures.throughput, "bytes_per_second"),
        ("reads", "read_iops", gate.read_iops, measures.iops, "per_second"),
        ("writes", "write_throughput", gate.write_bytes_per_second, measures.throughput, "bytes_per_second"),
        ("writes", "write_iops", gate.write_iops, measures.iops, "per_second"),
        ("metadata", "metadata_iops", gate.metadata_iops, measures.iops, "per_second"),
    ):
        if floor is None or kind not in measures.loads or (kind == "writes" and is_paced(measures)):
            continue
        result = check(name, figure(kind), floor, unit, is_floor=True)
        if result.verdict != FAIL:
            yield result
        elif (result.value or 0) > AT_CEILING_FRACTION * _ceiling(name, config, measures.ranks):
            yield replace(result, verdict=INCONCLUSIVE, note="the configuration holds the load below the floor")
        elif measures.loads[kind].engine_limited:
            note = "the load generator was the limit; add clients, or measure with fio"
            yield replace(result, verdict=INCONCLUSIVE, note=note)
        else:
            yield result


def is_paced(measures: Measures) -> bool:
    return bool(measures.checkpoint and measures.checkpoint.paced_bytes_per_second)


def paced_floor_checks(unpaced: Measures, config: Config) -> list[Check]:
    """Paced writes say nothing about what the storage can take, so their floors are checked on unpaced ones."""
    if unpaced.checkpoint and not is_paced(unpaced):
        return list(floor_checks(unpaced, config))
    floors = (
        ("write_throughput", config.gate.write_bytes_per_second, "bytes_per_second"),
        ("write_iops", config.gate.write_iops, "per_second"),
    )
    note = "the policy paced the writes; test this floor without one"
    return [replace(check(name, None, floor, unit, is_floor=True), note=note) for name, floor, unit in floors if floor]


def _ceiling(floor: str, config: Config, ranks: int) -> float:
    """The most that the configuration allowed the load to ask for."""
    safety = config.safety
    ceilings = {
        "read_throughput": [safety.max_read_bytes_per_second, (config.dataset.rank_bytes_per_second or 0) * ranks],
        "write_throughput": [safety.max_write_bytes_per_second],
        "metadata_iops": [safety.max_iops, config.metadata.rank_operations_per_second * ranks],
    }
    return min(filter(None, ceilings.get(floor, [safety.max_iops])), default=np.inf)
