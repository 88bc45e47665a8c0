"""What the agent knows of one destination: its limits, its governor, and the path to it."""

import datetime
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from iostall.pacing import slots
from iostall.pacing.governor import Governor
from iostall.pacing.policy import Fingerprint, fingerprint_of, parse_policy
from iostall.pacing.settings import Settings
from iostall.pacing.traffic import TrafficMonitor
from iostall.system.topology import describe_topology

CAUTIOUS = 0.25  # of the continuous rate, while the other jobs cannot be heard
# Without a policy.
_WRITERS, _OBJECTIVE_SECONDS = 8, 600.0
_CONTINUOUS_SHARE, _FREE_SHARE = 0.1, 0.9  # of a node's link: for each writer, and for all together
_UNKNOWN_LINK_BYTES_PER_SECOND = 1.25e9


class DestinationLimits:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.destination = settings, Path(settings.destination)
        self._policy = policy = parse_policy(settings.policy, "the policy") if settings.policy else None
        self.governor = Governor(policy)
        self.client: Any = slots.connect(settings.coordinator) if settings.coordinator else None
        self.max_writers = policy.writes.max_writers if policy else _WRITERS
        self.objective_seconds = (policy and policy.writes.recovery_objective_seconds) or _OBJECTIVE_SECONDS
        self.may_overlap = not policy or policy.overlaps.writes
        self.may_read = not policy or policy.overlaps.reads
        self.measured_nodes = policy.fingerprint.nodes if policy else None
        self.storage, self.is_remote, self.wire = "", False, TrafficMonitor([])
        self._links: list[dict[str, Any]] = []

    def reset_governor(self) -> None:
        stale, self.governor = self.governor.stale_reasons, Governor(self._policy)
        self.governor.stale_reasons = stale

    def inspect(self, job: Fingerprint | None = None) -> None:
        """Before each flush, with what its checkpoint tells of the job, and before fills. It may hang."""
        topology = describe_topology(Path("/proc"), Path("/sys"), os.path.realpath(self.destination))
        self.storage, self.is_remote = topology["source"], topology["remote"]
        if topology["links"] != self._links:
            self._links, self.wire = topology["links"], TrafficMonitor(topology["links"])
        if self._policy:
            now = fingerprint_of([topology])
            if job:
                now = replace(now, checkpoint_bytes_per_node=job.checkpoint_bytes_per_node)
            if job and job.nodes:
                now = replace(now, nodes=job.nodes, ranks=job.ranks)
            now = self._policy.fingerprint.differences_on_one_node(now)
            self.governor.stale_reasons = self._policy.stale_reasons(now, datetime.date.today())

    def rates(self, writers: int) -> tuple[float, float]:
        """One writer's: beside the training, and on a quiet path."""
        if self._policy:
            continuous = self._policy.writes.continuous_bytes_per_second
            return continuous / writers, max(continuous, self._policy.writes.free_bytes_per_second or 0) / writers
        speeds = [link["bytes_per_second"] or 0 for link in self._links if self.is_remote]
        link = max(speeds, default=0) or _UNKNOWN_LINK_BYTES_PER_SECOND
        return _CONTINUOUS_SHARE * link, _FREE_SHARE * link / writers

    def ceiling(self, writers: int) -> float:
        """What neither a drain nor a deadline may exceed."""
        return self.rates(writers)[1] if self._policy else math.inf
