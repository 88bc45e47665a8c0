"""Runs the checks one after another, each in a session of its own and under a deadline."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from iostall import __version__
from iostall.bench.ranks.cleanup import CleanupProcess
from iostall.bench.ranks.placement import Placement
from iostall.selftest import assigning
from iostall.selftest.catalogue import START, Check
from iostall.selftest.cluster import Cluster
from iostall.selftest.context import Context
from iostall.selftest.ranks import Ranks
from iostall.selftest.result import (
    FAILED,
    PASSED,
    SKIPPED,
    CheckResult,
    CheckSkippedError,
    Selftest,
    describe_error,
    is_consequence,
)
from iostall.selftest.scratch import scratch_folders
from iostall.system.channel import StoppedError
from iostall.system.child_task import ChildTask
from iostall.system.procfs import read_optional
from iostall.units import format_duration, format_ranges, plural

_BUDGET_SECONDS = 275.0  # which leaves time to clean up within five minutes
_SHORTEST_TRY_SECONDS = 5.0
_LONGEST_DETAIL = 600
_LATE = "late"  # a failure, but often only because another rank failed first


def run_selftest(
    checks: list[Check], directory: Path | None, ranks: Ranks, placement: Placement, progress: Callable[[str], None]
) -> Selftest:
    """All ranks call it, and all get the same checks back."""
    cleanup = CleanupProcess()
    with scratch_folders(directory, ranks, placement, cleanup) as cluster:
        runner = _Runner(ranks, cluster, cleanup)
        results = []
        if any(check.device for check in checks):
            results.append(runner.start_pytorch())
        for check in checks:
            results.append(runner.run(check, progress))
    return Selftest(
        ranks=cluster.ranks,
        nodes=cluster.nodes,
        gpus=cluster.visible_gpus,
        directory=str(directory) if directory else None,
        versions=runner.versions,
        seconds=time.monotonic() - ranks.started,
        checks=results,
    )


class _Runner:
    def __init__(self, ranks: Ranks, cluster: Cluster, cleanup: CleanupProcess) -> None:
        self._ranks = ranks
        self._cluster = cluster
        self._cleanup = cleanup
        self.versions = _installed_versions()

    def start_pytorch(self) -> CheckResult:
        """Finds the GPUs as PyTorch sees them. If it crashes or hangs on that, no other check tries."""
        started = time.monotonic()
        cluster = self._cluster
        found: dict[str, Any] = {"gpus": [], "versions": {}, "no_gpu_reason": None}
        if importlib.util.find_spec("torch") is None:
            outcome: list[Any] = [SKIPPED, "PyTorch is not installed beside iostall"]
        else:
            outcome = self._isolated(START.run, assigning.context_for(START, cluster, 0), START.deadline_seconds)
            if outcome[0] == PASSED:
                found = outcome[1]
                outcome = [PASSED, f"PyTorch sees {plural(len(found['gpus']), 'GPU')}"]
        gpus = found["gpus"]
        own_gpu = gpus[cluster.local_rank % len(gpus)]["id"] if gpus else None
        status, detail = self._ranks.combine(outcome, _merge, START.deadline_seconds + 30)
        if status != PASSED:
            cluster.no_torch_reason = detail if status == SKIPPED else "PyTorch did not start"
        cluster.gpu_ids = self._ranks.combine(own_gpu, list)
        cluster.visible_gpus = [gpu["model"] for gpu in gpus]
        if not any(cluster.gpu_ids):
            cluster.no_gpu_reason = found["no_gpu_reason"]
        self.versions |= found["versions"]
        return CheckResult(START.name, status, detail, time.monotonic() - started)

    def run(self, check: Check, progress: Callable[[str], None]) -> CheckResult:
        if reason := assigning.reason_to_skip(check, self._cluster):
            return CheckResult(check.name, SKIPPED, reason)
        started = time.monotonic()
        port = self._ranks.from_first(_free_port())
        left_seconds = self._ranks.from_first(self._ranks.started + _BUDGET_SECONDS - started)
        out_of_time = f"the five minutes ran out; run it with --only {check.name}"
        if left_seconds < _SHORTEST_TRY_SECONDS:
            return CheckResult(check.name, SKIPPED, out_of_time)
        progress(check.name)
        seconds = min(check.deadline_seconds, left_seconds)
        outcome = None
        if assigning.takes_part(check, self._cluster):
            outcome = self._isolated(check.run, assigning.context_for(check, self._cluster, port), seconds)
            if outcome[0] == _LATE and seconds < check.deadline_seconds:
                outcome = [SKIPPED, out_of_time]
        status, detail = self._ranks.combine(outcome, _merge, seconds + 30)
        return CheckResult(check.name, status, detail, time.monotonic() - started)

    def _isolated(self, run: Callable[[Context], Any], context: Context, seconds: float) -> list[Any]:
        """The status, and the detail or what ``run`` returned."""
        task = ChildTask("iostall-check", lambda _: {"outcome": _attempt(run, context)})
        self._cleanup.will_end([task.pid])
        try:
            if not task.wait(seconds):
                return [_LATE, f"it did not finish in {format_duration(seconds)}"]
            assert task.result
            return list(task.result["outcome"])
        except StoppedError:
            return [FAILED, "its process was killed"]
        finally:
            task.kill()
            _kill_session(task.pid)
            self._cleanup.will_end([])


def _kill_session(leader: int) -> None:
    """Kills all that a check left running: other ranks, workers, and programs in process groups of their own."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def _attempt(run: Callable[[Context], Any], context: Context) -> list[Any]:
    try:
        for folder in (context.own, context.job.local, context.job.shared):
            os.makedirs(folder, exist_ok=True)
        return [PASSED, run(context)]
    except CheckSkippedError as error:
        return [SKIPPED, str(error)]
    except Exception as error:
        return [FAILED, " ".join(describe_error(error).split())[:_LONGEST_DETAIL]]


def _merge(outcomes: list[list[str] | None]) -> list[str]:
    """One outcome from those of the ranks that took part. A check has passed only if it passed on all of them."""
    by_rank = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome}
    for status in (FAILED, _LATE, SKIPPED):
        if ranks := [rank for rank, outcome in by_rank.items() if outcome[0] == status]:
            ranks = [rank for rank in ranks if not is_consequence(by_rank[rank][1])] or ranks
            detail = by_rank[ranks[0]][1]
            if len(outcomes) > 1 and (status != SKIPPED or len(ranks) < len(by_rank)):
                detail = f"rank {format_ranges(ranks)}: {detail}"
            return [SKIPPED if status == SKIPPED else FAILED, detail]
    return next(iter(by_rank.values()))


def _free_port() -> int:
    with socket.socket() as unused:
        unused.bind(("", 0))
        return int(unused.getsockname()[1])


def _installed_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "iostall": __version__,
        "python": platform.python_version(),
        "linux": platform.release(),
        "torch": None,
        "cuda": None,
        "nccl": None,
        "nvidia_driver": read_optional("/sys/module/nvidia/version") or None,
    }
    for package in ("deepspeed", "transformer_engine"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return versions
