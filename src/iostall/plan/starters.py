"""Writes the files of `plan -o`: a policy to start with, and the settings of a matrix that tests the plan."""

import os
from pathlib import Path

from iostall.errors import IostallError
from iostall.formats import settings
from iostall.formats.settings import DURATION, RATE, SIZE, Table
from iostall.pacing.policy import Fingerprint, Policy, Writes
from iostall.plan.case import Case
from iostall.plan.schedule import TARGET_SHARE, Schedule
from iostall.system.durable import write_atomically

POLICY_FILE = "policy.toml"
MATRIX_FILE = "matrix.toml"
# A multiple of the mean demand. The agent halves an unmeasured rate, and must still finish well within the interval.
_CONTINUOUS_FACTOR = 3


def write_starters(case: Case, schedule: Schedule, folder: Path) -> None:
    """Writes neither file if either exists, so that a guess never replaces a measured policy."""
    texts = {folder / POLICY_FILE: settings.as_text(_policy(case, schedule)), folder / MATRIX_FILE: _matrix(case)}
    for path in texts:
        if os.path.lexists(path):
            raise IostallError(f"{path} exists; remove it, or name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            write_atomically(path, text.encode())
    except OSError as error:
        raise IostallError(f"cannot write in {folder}: {error.strerror}") from error


def _policy(case: Case, schedule: Schedule) -> Policy:
    model = case.model
    writes = Writes(
        max_writers=schedule.max_writers,
        continuous_bytes_per_second=_rounded(
            min(schedule.bytes_per_second, _CONTINUOUS_FACTOR * model.write_bytes_per_second)
        ),
        free_bytes_per_second=_rounded(schedule.bytes_per_second),
        recovery_objective_seconds=_interval_seconds(case),
    )
    if len(model.jobs) > 1:
        return Policy(unmeasured=True, writes=writes)
    fingerprint = Fingerprint(nodes=model.busy_nodes, checkpoint_bytes_per_node=_bytes_per_node(case))
    return Policy(unmeasured=True, writes=writes, fingerprint=fingerprint)


def _matrix(case: Case) -> str:
    model = case.model
    target = case.target_bytes_per_second or 0
    floor = max(TARGET_SHARE * case.best_bytes_per_second, min(target, case.best_bytes_per_second))
    tables: dict[str, Table] = {
        "checkpoint": {
            "size_per_node": SIZE.write(_bytes_per_node(case)),
            "interval": DURATION.write(_interval_seconds(case)),
        },
        "gate": {"min_write_throughput": RATE.write(_rounded(floor))},
    }
    if reads := model.read_bytes_per_second:
        tables["dataset"] = {"rate_per_rank": RATE.write(_rounded(reads / model.busy_nodes / model.gpus_per_node))}
        tables["gate"]["min_read_throughput"] = RATE.write(_rounded(TARGET_SHARE * reads))
    lines = [
        f"# Written by `iostall plan`. Run it on {model.busy_nodes} nodes, with {model.gpus_per_node} ranks on each:",
        f"#     srun iostall matrix DIR --config {MATRIX_FILE}           # does the path carry what the plan expects?",
        f"#     srun iostall matrix DIR --config {MATRIX_FILE} --tune    # measures a policy to replace the plan's",
    ]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *(f'{key} = "{value}"' for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _bytes_per_node(case: Case) -> int:
    """Several jobs count as one job with their total bytes and their mean demand."""
    return max(1, round(case.model.size_bytes / case.model.busy_nodes))


def _interval_seconds(case: Case) -> float:
    return round(case.model.size_bytes / case.model.write_bytes_per_second, 3)


def _rounded(bytes_per_second: float) -> float:
    return max(1.0, float(f"{bytes_per_second:.3g}"))
