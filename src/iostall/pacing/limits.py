"""What the agent knows of one destination: its limits, its governor, and the network path to it."""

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

# The limits without a policy.
_DEFAULT_WRITERS = 8
_DEFAULT_OBJECTIVE_SECONDS = 600.0
_CONTINUOUS_SHARE = 0.1  # of a node's link, for each writer
_FREE_SHARE = 0.9  # of a node's link, for all writers together
_DEFAULT_RATES_LINK_BYTES_PER_SECOND = 1.25e9  # 10 Gbit/s, from which rates are set on a link of unknown speed


class DestinationLimits:
    def __init__(self, settings: Settings) -> None:
        policy = parse_policy(settings.policy, "the policy") if settings.policy else None
        self.settings = settings
        self.destination = Path(settings.destination)
        self._policy = policy
        self.governor = Governor(policy)
        self.coordinator: Any = slots.connect(settings.coordinator) if settings.coordinator else None
        self.max_writers = policy.writes.max_writers if policy else _DEFAULT_WRITERS
        self.objective_seconds = _DEFAULT_OBJECTIVE_SECONDS
        if policy and policy.writes.recovery_objective_seconds:
            self.objective_seconds = policy.writes.recovery_objective_seconds
        self.may_overlap = not policy or policy.overlaps.writes
        self.may_read = not policy or policy.overlaps.reads
        self.measured_nodes = policy.fingerprint.nodes if policy else None
        # These are known after ``inspect``.
        self.storage = ""
        self.is_remote = False
        self.traffic = TrafficMonitor([])
        self._links: list[dict[str, Any]] = []

    def reset_governor(self) -> None:
        stale_reasons = self.governor.stale_reasons
        self.governor = Governor(self._policy)
        self.governor.stale_reasons = stale_reasons

    def inspect(self, job: Fingerprint | None = None) -> None:
        """Finds the path to the destination, and checks that the policy still applies. It may hang.

        Call it before fills, and before each flush with what the checkpoint tells of the job.
        """
        topology = describe_topology(Path("/proc"), Path("/sys"), os.path.realpath(self.destination))
        self.storage = topology["source"]
        self.is_remote = topology["remote"]
        if topology["links"] != self._links:
            self.traffic = TrafficMonitor(topology["links"])
            self._links = topology["links"]
        if self._policy:
            current = fingerprint_of([topology])
            if job:
                current = replace(current, checkpoint_bytes_per_node=job.checkpoint_bytes_per_node)
            if job and job.nodes:
                current = replace(current, nodes=job.nodes, ranks=job.ranks)
            current = self._policy.fingerprint.differences_on_one_node(current)
            self.governor.stale_reasons = self._policy.stale_reasons(current, datetime.date.today())

    def new_slot(self, name: str) -> slots.Slot | None:
        """A slot for the checkpoint or fill of that name, if there is a coordinator."""
        if not self.coordinator:
            return None
        return slots.Slot(self.coordinator, self.storage, name, self.max_writers)

    def rates(self, writers: int) -> tuple[float, float]:
        """One writer's rates in bytes per second: beside the training, and on a quiet path."""
        if self._policy:
            continuous = self._policy.writes.continuous_bytes_per_second
            free = max(continuous, self._policy.writes.free_bytes_per_second or 0)
            return continuous / writers, free / writers
        speeds = [link["bytes_per_second"] or 0 for link in self._links if self.is_remote]
        speed = max(speeds, default=0) or _DEFAULT_RATES_LINK_BYTES_PER_SECOND
        return _CONTINUOUS_SHARE * speed, _FREE_SHARE * speed / writers

    def ceiling(self, writers: int) -> float:
        """The rate that neither a drain nor a deadline may exceed."""
        return self.rates(writers)[1] if self._policy else math.inf
