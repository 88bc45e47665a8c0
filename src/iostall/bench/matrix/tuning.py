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
_MARGIN, _CONFIRMING_MARGIN = 0.75, 0.82
_OBJECTIVE_MARGIN = 0.9
_CLOSE_ENOUGH = 1.15  # between the highest rate accepted and the lowest refused
_CONFIRMATIONS, _STEP_DOWN = 3, 0.8
_VALID_DAYS = 90


class Tuner:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._conductor, self._config = stages, stages.conductor, stages.conductor.config
        self._nodes = len(self._conductor.crew.nodes)
        self._attempts: list[Attempt] = []
        self._stage, self._is_undecided = MAIN, False

    def tune(self) -> Policy | None:
        self._stages.run_phases(MAIN, with_baselines(self._config.run.phases), None, label="unpaced, ", rounds=1)
        self._record("the search has not finished")
        if reason := self._stages.evaluate().phase(MAIN, "E").reason:
            self._is_undecided = True
            self._record(f"phase E does not count: {reason}")
            return None
        writers = self._nodes
        while writers:
            if free_rate := self._free_rate(writers):
                rate = self._search(writers, free_rate)
                if rate and (policy := self._confirm(writers, rate, free_rate)):
                    return policy
            writers //= 2
        self._stage = MAIN
        if self._is_undecided:
            self._record("a rate was found, but noise or the time limit left its confirmation undecided")
            return None
        size, objective = self._slowest_rate(self._nodes), format_duration(self._config.recovery_objective_seconds)
        self._record(
            f"no rate both spares the training and meets the recovery objective, which needs {format_rate(size)} for "
            f"{objective}"
        )
        return None

    def _slowest_rate(self, writers: int) -> float:
        """That still makes a checkpoint durable in time. The last wave may be a short one."""
        waves, size = math.ceil(self._nodes / writers), self._config.checkpoint.bytes_per_node or 0
        return waves * writers * size / (_OBJECTIVE_MARGIN * self._config.recovery_objective_seconds)

    def _free_rate(self, writers: int) -> float | None:
        """None if even that is too slow for the objective."""
        stage = MAIN if writers == self._nodes else f"free-{writers}"
        if stage != MAIN:
            self._conductor.progress(f"the free rate of {plural(writers, 'writer')}")
            self._conductor.visit(stage, "C", Pace(writers), whole=False)
        writes = self._stages.evaluate().phase(stage, "C").writes
        return (
            _rounded(writes.bytes_per_second)
            if writes and writes.bytes_per_second >= self._slowest_rate(writers)
            else None
        )

    def _search(self, writers: int, free_rate: float) -> float | None:
        """By halving, on a logarithmic scale."""
        if self._accepts(writers, free_rate):
            return free_rate
        slowest = self._slowest_rate(writers)
        low, high, best = max(slowest, free_rate / 64), free_rate, None
        while high / low > _CLOSE_ENOUGH:
            rate = _rounded(math.sqrt(low * high))
            if self._accepts(writers, rate):
                low = best = rate
            else:
                high = rate
        return best or (slowest if self._accepts(writers, slowest) else None)

    def _accepts(self, writers: int, rate: float) -> bool:
        stage, gate = f"search-{len(self._attempts) + 1}", self._config.gate
        self._conductor.progress(f"search: {plural(writers, 'writer')} at {format_rate(rate)}")
        for _ in range(3):  # one trial settles a median, but a tail may have met a hiccup
            self._conductor.visit(stage, "E", Pace(writers, rate), whole=False)
            phase = self._stages.evaluate().phase(stage, "E")
            accepted = _keeps(phase, "training_degradation", _MARGIN * gate.training_degradation)
            if not accepted or phase.verdict == FAIL or _keeps_all(phase):
                break
        accepted = accepted and phase.verdict != FAIL and _keeps_all(phase)
        self._attempts.append(Attempt(writers, rate, phase.training_degradation, phase.step_p95_increase, accepted))
        self._record("the search has not finished")
        return accepted

    def _confirm(self, writers: int, rate: float, free_rate: float) -> Policy | None:
        """In new processes, with new baselines and whole checkpoints."""
        limit = self._config.gate.training_degradation
        for _ in range(_CONFIRMATIONS):
            stage, pace = f"confirm-{len(self._attempts) + 1}", Pace(writers, rate)
            self._conductor.launch_loop()
            self._stages.run_phases(stage, ["C", "E"], pace, label=f"confirming {format_rate(rate)}, ")
            phase = self._stages.evaluate().phase(stage, "E")
            if phase.verdict == PASS and _keeps(phase, "training_degradation", _CONFIRMING_MARGIN * limit):
                others = [name for name in with_baselines(self._config.run.phases) if name not in "ACE"]
                self._stages.run_phases(stage, others, pace, label="under the policy, ")
                self._stage, policy = stage, self._policy(stage, pace, free_rate)
                self._record(
                    f"{plural(writers, 'writer')} at {format_rate(rate)} in all; {format_rate(free_rate)} when the "
                    "path is free",
                    policy,
                )
                return policy
            self._is_undecided = phase.verdict == INCONCLUSIVE
            self._attempts.append(Attempt(writers, rate, phase.training_degradation, phase.step_p95_increase, False))
            if (rate := _rounded(rate * _STEP_DOWN)) < self._slowest_rate(writers):
                break
        return None

    def _policy(self, stage: str, pace: Pace, free_rate: float) -> Policy:
        evaluation, limit, today = self._stages.evaluate(), self._config.gate.step_p95_increase, datetime.date.today()
        passed = {name: evaluation.phase(stage, name).verdict == PASS for name in "DEFH"}
        training = evaluation.phase(stage, "A").training
        assert training and pace.bytes_per_second  # noqa: PT018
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
                collective_p95_seconds=max((round(call.p95_seconds, 6) for call in training.collectives), default=None)
                or None,
            ),
            fingerprint=evaluation.fingerprint(),
        )

    def _record(self, summary: str, policy: Policy | None = None) -> None:
        table = policy and {
            key: str(value) if isinstance(value, datetime.date) else value
            for key, value in settings.as_table(policy).items()
        }
        attempts = [asdict(attempt) for attempt in self._attempts]
        self._conductor.crew.note(
            "tuning",
            confirmed=bool(policy),
            undecided=self._is_undecided,
            stage=self._stage,
            summary=summary,
            attempts=attempts,
            policy=table,
        )


def _keeps(phase: Phase, name: str, limit: float) -> bool:
    return any(one.name == name and one.value is not None and one.value <= limit for one in phase.checks)


def _keeps_all(phase: Phase) -> bool:
    """By the values as measured. A search has too few steps for the intervals, which the confirmation then asks for."""
    undecided = [one for one in phase.checks if one.verdict == INCONCLUSIVE and one.value is not None]
    return all((one.value or 0) >= one.limit if one.is_floor else (one.value or 0) <= one.limit for one in undecided)


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
