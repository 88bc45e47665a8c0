"""What a run would do, found without writing anything. Field names are the keys of `matrix --dry-run --json`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from iostall.bench.load import scratch
from iostall.bench.matrix.phases import PHASES, with_baselines
from iostall.bench.matrix.run import Request
from iostall.bench.matrix.sizing import fixed_bytes_per_node, needs, per_node, small_files_bytes
from iostall.bench.ranks.context import Setup
from iostall.formats import settings
from iostall.system.deadline import call_in_child
from iostall.system.topology import describe_topology

# A visit's length in trials, with its baselines and pauses.
_VISIT_TRIALS = 1.75
_STORAGE_VISIT_TRIALS = 0.6


@dataclass(frozen=True)
class DryRun:
    path: str
    mount: str
    fstype: str
    free_bytes: int | None
    ranks: int
    nodes: int
    phases: dict[str, str]
    needed_bytes: int  # of the sizes that are set
    sized_on_the_spot: list[str]
    least_seconds: float
    config: dict[str, Any]


def plan_dry_run(setup: Setup, request: Request, nodes: int) -> DryRun:
    config = request.sized_by_policy()
    found = call_in_child(partial(scratch.inspect, setup.directory), setup.directory, setup.timeout_seconds)
    topology = describe_topology(Path("/proc"), Path("/sys"), found["path"])
    needed = fixed_bytes_per_node(per_node(config, nodes))
    if topology["remote"]:
        needed *= nodes
    scratch.check_space(
        setup.directory, needed + small_files_bytes(config) * setup.placement.ranks, found["free_bytes"], 1
    )
    names = with_baselines(config.run.phases)
    traffic = needs(config)
    open_sizes = {
        "dataset": traffic.reads and not config.dataset.bytes_per_node,
        "checkpoint": traffic.writes and not per_node(config, nodes).checkpoint.bytes_per_node,
    }
    visits = sum(_VISIT_TRIALS if PHASES[name].is_mixed else _STORAGE_VISIT_TRIALS for name in names)
    return DryRun(
        path=found["path"],
        mount=topology["mount"],
        fstype=topology["fstype"],
        free_bytes=found["free_bytes"],
        ranks=setup.placement.ranks,
        nodes=nodes,
        phases={name: str(PHASES[name]) for name in names},
        needed_bytes=needed,
        sized_on_the_spot=[name for name, is_open in open_sizes.items() if is_open],
        least_seconds=min(
            visits * config.run.rounds * config.run.trial_seconds, config.run.time_limit_seconds or float("inf")
        ),
        config=settings.as_table(config),
    )
