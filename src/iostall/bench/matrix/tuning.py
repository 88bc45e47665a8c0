"""Searches for the most writers and the highest continuous rate that pass, and confirms them afresh."""

import datetime
import math
from dataclasses import asdict

from iostall.bench.matrix.phases import MAIN, with_baselines
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, PASS, Attempt, Phase
from iostall.bench.matrix.stages import Stages
from iostall.bench.matrix.trial_runner import Pace
from iostall.formats import settings
from iostall.pacing.policy import Governor, Overlaps, Policy, Writes
from iostall.units import format_duration, format_rate, plural

# A rate at the very limit would fail every other run. So the search keeps to this much of the limit.
_MARGIN = 0.75
_CONFIRMING_MARGIN = 0.82
_OBJECTIVE_MARGIN = 0.9
_CLOSE_ENOUGH = 1.15  # between the highest rate accepted and the lowest refused
_CONFIRMATIONS = 3
_STEP_DOWN = 0.8
_VALID_DAYS = 90


class Tuner:
    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._runner = stages.runner
        self._config = stages.runner.config
        self._nodes = len(self._runner.rank_group.nodes)
        self._attempts: list[Attempt] = []
        self._stage = MAIN
        self._is_undecided = False

    def tune(self) -> Policy | None:
        self._stages.run_phases(MAIN, with_baselines(self._config.run.phases), None, label="unpaced, ", rounds=1)
        self._record("the search has not finished")
        reason = self._stages.evaluate().phase(MAIN, "E").reason
        if reason:
            self._is_undecided = True
            self._record(f"phase E does not count: {reason}")
            return None
        writers = self._nodes
        while writers:
            if free_rate := self._free_rate(writers):
                rate = self._search(writers, free_rate)
                policy = self._confirm(writers, rate, free_rate) if rate else None
                if policy:
                    return policy
            writers //= 2
        self._stage = MAIN
        if self._is_undecided:
            self._record("a rate was found, but noise or the time limit left its confirmation undecided")
            return None
        needed = self._slowest_rate(self._nodes)
        objective = format_duration(self._config.recovery_objective_seconds)
        self._record(
            f"no rate both spares the training and meets the recovery objective, which needs "
            f"{format_rate(needed)} for {objective}"
        )
        return None

    def _slowest_rate(self, writers: int) -> float:
        """The lowest rate that still makes a checkpoint durable in time. The last wave may be a short one."""
        waves = math.ceil(self._nodes / writers)
        size = self._config.checkpoint.bytes_per_node or 0
        return waves * writers * size / (_OBJECTIVE_MARGIN * self._config.recovery_objective_seconds)

    def _free_rate(self, writers: int) -> float | None:
        """The writers' unpaced rate without training, or None if even that misses the recovery objective."""
        stage = MAIN if writers == self._nodes else f"free-{writers}"
        if stage != MAIN:
            self._runner.progress(f"the free rate of {plural(writers, 'writer')}")
            self._runner.visit(stage, "C", Pace(writers), whole=False)
        writes = self._stages.evaluate().phase(stage, "C").writes
        if writes and writes.bytes_per_second >= self._slowest_rate(writers):
            return _rounded(writes.bytes_per_second)
        return None

    def _search(self, writers: int, free_rate: float) -> float | None:
        """Find the highest rate that is accepted, by bisection on a logarithmic scale."""
        if self._accepts(writers, free_rate):
            return free_rate
        slowest = self._slowest_rate(writers)
        low = max(slowest, free_rate / 64)
        high = free_rate
        best = None
        while high / low > _CLOSE_ENOUGH:
            rate = _rounded(math.sqrt(low * high))
            if self._accepts(writers, rate):
                low = rate
                best = rate
            else:
                high = rate
        if best:
            return best
        return slowest if self._accepts(writers, slowest) else None

    def _accepts(self, writers: int, rate: float) -> bool:
        stage = f"search-{len(self._attempts) + 1}"
        gate = self._config.gate
        self._runner.progress(f"search: {plural(writers, 'writer')} at {format_rate(rate)}")
        for _ in range(3):  # one trial settles a median, but a single outlier can spoil a p95
            self._runner.visit(stage, "E", Pace(writers, rate), whole=False)
            phase = self._stages.evaluate().phase(stage, "E")
            accepted = _keeps(phase, "training_degradation", _MARGIN * gate.training_degradation)
            if not accepted or phase.verdict == FAIL or _keeps_all(phase):
                break
        accepted = accepted and phase.verdict != FAIL and _keeps_all(phase)
        self._attempts.append(Attempt(writers, rate, phase.training_degradation, phase.step_p95_increase, accepted))
        self._record("the search has not finished")
        return accepted

    def _confirm(self, writers: int, rate: float, free_rate: float) -> Policy | None:
        """Measure the rate again in new processes, with new baselines and whole checkpoints."""
        limit = self._config.gate.training_degradation
        for _ in range(_CONFIRMATIONS):
            stage = f"confirm-{len(self._attempts) + 1}"
            pace = Pace(writers, rate)
            self._runner.launch_loop()
            self._stages.run_phases(stage, ["C", "E"], pace, label=f"confirming {format_rate(rate)}, ")
            phase = self._stages.evaluate().phase(stage, "E")
            if phase.verdict == PASS and _keeps(phase, "training_degradation", _CONFIRMING_MARGIN * limit):
                others = [name for name in with_baselines(self._config.run.phases) if name not in "ACE"]
                self._stages.run_phases(stage, others, pace, label="under the policy, ")
                self._stage = stage
                policy = self._policy(stage, pace, free_rate)
                self._record(
                    f"{plural(writers, 'writer')} at {format_rate(rate)} in all; {format_rate(free_rate)} when the "
                    "path is free",
                    policy,
                )
                return policy
            self._is_undecided = phase.verdict == INCONCLUSIVE
            self._attempts.append(Attempt(writers, rate, phase.training_degradation, phase.step_p95_increase, False))
            rate = _rounded(rate * _STEP_DOWN)
            if rate < self._slowest_rate(writers):
                break
        return None

    def _policy(self, stage: str, pace: Pace, free_rate: float) -> Policy:
        evaluation = self._stages.evaluate()
        limit = self._config.gate.step_p95_increase
        today = datetime.date.today()
        passed = {name: evaluation.phase(stage, name).verdict == PASS for name in "DEFH"}
        training = evaluation.phase(stage, "A").training
        assert training and pace.bytes_per_second  # noqa: PT018
        collective_p95_seconds = max((round(call.p95_seconds, 6) for call in training.collectives), default=None)
        return Policy(
            measured=today,
            expires=today + datetime.timedelta(_VALID_DAYS),
            overlaps=Overlaps(
                reads=passed["D"], writes=passed["E"], reads_and_writes=passed["F"], metadata=passed["H"]
            ),
            writes=Writes(
                max_writers=pace.writers,
                continuous_bytes_per_second=pace.bytes_per_second,
                free_bytes_per_second=free_rate,
                recovery_objective_seconds=self._config.recovery_objective_seconds,
            ),
            governor=Governor(
                warning_increase=limit / 2,
                stop_increase=limit,
                resume_increase=limit / 4,
                step_p95_seconds=round(training.step_p95_seconds, 6),
                collective_p95_seconds=collective_p95_seconds or None,
            ),
            fingerprint=evaluation.fingerprint(),
        )

    def _record(self, summary: str, policy: Policy | None = None) -> None:
        table = None
        if policy:
            table = {
                key: str(value) if isinstance(value, datetime.date) else value
                for key, value in settings.as_table(policy).items()
            }
        attempts = [asdict(attempt) for attempt in self._attempts]
        self._runner.rank_group.note(
            "tuning",
            confirmed=bool(policy),
            undecided=self._is_undecided,
            stage=self._stage,
            summary=summary,
            attempts=attempts,
            policy=table,
        )


def _keeps(phase: Phase, name: str, limit: float) -> bool:
    return any(check.name == name and check.value is not None and check.value <= limit for check in phase.checks)


def _keeps_all(phase: Phase) -> bool:
    """Whether the undecided checks hold by their measured values.

    A search has too few steps for the intervals, which the confirmation then requires.
    """
    for check in phase.checks:
        if check.verdict == INCONCLUSIVE and check.value is not None:
            is_kept = check.value >= check.limit if check.is_floor else check.value <= check.limit
            if not is_kept:
                return False
    return True


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
