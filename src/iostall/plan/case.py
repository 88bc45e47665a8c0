"""The figures that are worked out once, and then shared by the arithmetic, the findings and the options."""

from iostall.plan.description import Description
from iostall.plan.losses import Outcome, on_paper, split_observed
from iostall.plan.model import Model, build_model
from iostall.plan.schedule import make_schedule
from iostall.plan.tiers import LEAVES, UPLINKS, Tier, keeps_up, narrowest, tiers_of

SEVERAL_PASSES = 1.2  # with fewer passes than this, starting and syncing explain the extra time
_CONGESTED = 0.2  # the share of an observed checkpoint's time. Headers, opens and syncs take some time on any path


class Case:
    def __init__(self, description: Description) -> None:
        self.description = description
        self._outcomes: dict[Model, Outcome] = {}
        self.model = build_model(description)
        self.tiers = tiers_of(self.model)
        self.narrowest = narrowest(self.tiers)
        self.feasible = keeps_up(self.tiers)
        self.schedule = make_schedule(self.model)
        self.split = split_observed(description.observed, self.model.size_bytes, self.drain_seconds)

    @property
    def drain_seconds(self) -> float:
        return self.narrowest.drain_seconds

    @property
    def best_bytes_per_second(self) -> float:
        return self.model.size_bytes / self.drain_seconds

    @property
    def mean_bytes_per_second(self) -> float:
        return self.model.write_bytes_per_second + self.model.read_bytes_per_second

    @property
    def burst_bytes_per_second(self) -> float | None:
        return self.model.busy_nodes * self.model.nics.bytes_per_second if self.model.nics else None

    @property
    def bottleneck(self) -> Tier:
        """Where a burst queues: the narrowest group of links, or else the storage."""
        links = [tier for tier in self.tiers if tier.name in (LEAVES, UPLINKS)]
        return min(links, key=lambda tier: tier.bytes_per_second, default=self.tiers[-1])

    @property
    def oversubscription(self) -> float | None:
        burst = self.burst_bytes_per_second
        return burst / self.bottleneck.bytes_per_second if burst else None

    @property
    def target_bytes_per_second(self) -> float | None:
        """The rate that meets the target even when all jobs save at once."""
        target = self.description.checkpoint.target_seconds
        return self.model.size_bytes / target if target else None

    @property
    def congestion_seconds(self) -> float:
        return self.split.congestion_seconds if self.split else 0.0

    @property
    def is_congested(self) -> bool:
        return bool(self.split and self.split.congestion_fraction >= _CONGESTED)

    @property
    def repeated_pass_seconds(self) -> float | None:
        """The time of one pass at the observed rate, if the observed time is long enough for several."""
        if self.split and (self.split.passes or 0) >= SEVERAL_PASSES:
            return self.split.one_pass_seconds
        return None

    @property
    def today(self) -> Outcome:
        return self.congested(self.model)

    def on_paper(self, model: Model) -> Outcome:
        """The outcome on a healthy path. It is cached, since options often share a model and simulating is slow."""
        if model not in self._outcomes:
            self._outcomes[model] = on_paper(model)
        return self._outcomes[model]

    def congested(self, model: Model) -> Outcome:
        """The outcome with the observed congestion added, since more capacity may not cure congestion."""
        outcome = self.on_paper(model)
        return outcome.pausing(outcome.pause_seconds + self.congestion_seconds) if self.congestion_seconds else outcome
