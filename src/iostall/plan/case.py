"""What is worked out once, and then read by the arithmetic, the findings and the options."""

from iostall.plan.description import Description
from iostall.plan.losses import Outcome, on_paper, split_observed
from iostall.plan.model import Model, build_model
from iostall.plan.schedule import make_schedule
from iostall.plan.tiers import LEAVES, UPLINKS, Tier, keeps_up, narrowest, tiers_of

SEVERAL_PASSES = 1.2  # below this, starting and syncing explain the difference
_CONGESTED = 0.2  # of an observed checkpoint. Headers, opens and syncs take some time on any path


class Case:
    def __init__(self, description: Description) -> None:
        self.description, self._outcomes = description, dict[Model, Outcome]()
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
    def choke(self) -> Tier:
        """Where a burst queues: the narrowest group of links, or else the storage."""
        links = [tier for tier in self.tiers if tier.name in (LEAVES, UPLINKS)]
        return min(links, key=lambda tier: tier.bytes_per_second, default=self.tiers[-1])

    @property
    def oversubscription(self) -> float | None:
        return self.burst_bytes_per_second and self.burst_bytes_per_second / self.choke.bytes_per_second

    @property
    def target_bytes_per_second(self) -> float | None:
        """For the target to hold even when all jobs save at once."""
        target = self.description.checkpoint.target_seconds
        return target and self.model.size_bytes / target

    @property
    def congestion_seconds(self) -> float:
        return self.split.congestion_seconds if self.split else 0.0

    @property
    def is_congested(self) -> bool:
        return bool(self.split and self.split.congestion_fraction >= _CONGESTED)

    @property
    def repeated_pass_seconds(self) -> float | None:
        """One pass at the observed rate, where the observed time holds several."""
        return self.split.one_pass_seconds if self.split and (self.split.passes or 0) >= SEVERAL_PASSES else None

    @property
    def today(self) -> Outcome:
        return self.congested(self.model)

    def on_paper(self, model: Model) -> Outcome:
        """Options often lead to the same model, and a day of many jobs takes a while."""
        if model not in self._outcomes:
            self._outcomes[model] = on_paper(model)
        return self._outcomes[model]

    def congested(self, model: Model) -> Outcome:
        """With the congestion that was observed, which more capacity is not trusted to cure."""
        outcome = self.on_paper(model)
        return outcome.pausing(outcome.pause_seconds + self.congestion_seconds) if self.congestion_seconds else outcome
