"""Decides from the training's own steps whether background traffic may go on. It keeps no clock and does no I/O."""

import math
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from iostall.pacing.policy import Policy
from iostall.units import format_share

NORMAL, WARNING, STOP, REQUALIFY = "normal", "warning", "stop", "requalify"
_WINDOW_STEPS, _WINDOW_SECONDS = 20, 1.0
_SLOW_WINDOW_STEPS, _SLOW_WINDOW_SECONDS = 5, 10.0
_BASELINE_STEPS, _FEWEST_BASELINE_STEPS = 200, 10
_WARNING_WINDOWS = 2  # so one noisy window changes nothing
_LEAST_MATTERS = 0.25  # of a step. A shorter collective is measured against this, or its jitter would count as harm
_STARVING, _STARVING_WHERE_READS_CLASH = 0.05, 0.01  # more of the time spent waiting for the loader
_LEAST_SCALE, _GROWTH = 1 / 16, 1.25


class Step(NamedTuple):
    seconds: float
    collective_seconds: float | None
    wait_seconds: float


class Governor:
    def __init__(self, policy: Policy | None) -> None:
        self._rules = (policy or Policy()).governor
        self._starving = _STARVING if (policy or Policy()).overlaps.reads_and_writes else _STARVING_WHERE_READS_CLASH
        self._most_scale = 1.0 if policy else 10.0  # a rate that nobody has measured is found by trying
        self._baseline: deque[Step] = deque(maxlen=_BASELINE_STEPS)
        self._window: list[Step] = []
        self._loaded_steps = self._warnings = self._violations = self._starved = self._calm = 0
        self._level, self._reason = NORMAL, ""
        self._scale = 1.0
        self.stale_reasons: list[str] = []

    @property
    def state(self) -> str:
        return REQUALIFY if self.stale_reasons and self._level == NORMAL else self._level

    @property
    def reason(self) -> str | None:
        if self.state == REQUALIFY:
            return f"the policy must be measured again: {'; '.join(self.stale_reasons)}"
        return None if self._level == NORMAL else self._reason

    @property
    def scale(self) -> float:
        """Of the continuous rate."""
        return 0.0 if self._level == STOP else self._scale * (0.5 if self.stale_reasons else 1.0)

    def observe(self, step: Step, loaded: bool) -> None:
        """``loaded`` says whether a flush was under way, on this node or another."""
        if not loaded or self._level == STOP:
            self._baseline.append(step)
        self._window.append(step)
        self._loaded_steps += loaded and self._level != STOP
        steps, seconds = len(self._window), sum(one.seconds for one in self._window)
        if (steps >= _WINDOW_STEPS and seconds >= _WINDOW_SECONDS) or (
            steps >= _SLOW_WINDOW_STEPS and seconds >= _SLOW_WINDOW_SECONDS
        ):
            self._judge(2 * self._loaded_steps > steps and len(self._baseline) >= _FEWEST_BASELINE_STEPS)
            self._window, self._loaded_steps = [], 0

    def _judge(self, was_loaded: bool) -> None:
        rules = self._rules
        what, rise = self._rise() if was_loaded else ("", 0.0)
        hunger = _wait_share(self._window) - _wait_share(self._baseline) if was_loaded else 0.0
        self._warnings = (self._warnings + 1) * (rise > rules.warning_increase)
        self._violations = (self._violations + 1) * (rise > rules.stop_increase)
        self._starved = (self._starved + 1) * (hunger > self._starving)
        self._calm = (self._calm + 1) * (rise <= rules.resume_increase and not self._starved)
        harm = f"the {what} p95 is {format_share(rise)} over its baseline"
        if self._starved >= _WARNING_WINDOWS:
            self._slow_down(STOP, f"the job waits for its loader {format_share(hunger)} more of the time")
        elif self._violations >= rules.stop_windows:
            self._slow_down(STOP, harm)
        elif self._warnings >= _WARNING_WINDOWS:
            self._slow_down(WARNING, harm)
        elif self._level != NORMAL and self._calm >= rules.resume_windows:
            self._level, self._calm = WARNING if self._level == STOP else NORMAL, 0
        elif self._level == NORMAL and self._calm:
            self._scale = min(self._scale * _GROWTH, self._most_scale if was_loaded else max(1.0, self._scale))

    def _slow_down(self, level: str, reason: str) -> None:
        self._level, self._reason, self._scale = level, reason, max(_LEAST_SCALE, self._scale / 2)

    def _rise(self) -> tuple[str, float]:
        now, before = (_p95([step.seconds for step in steps]) for steps in (self._window, self._baseline))
        waits = [
            [s.collective_seconds for s in steps if s.collective_seconds] for steps in (self._window, self._baseline)
        ]
        if 2 * len(waits[0]) > len(self._window) and len(waits[1]) >= _FEWEST_BASELINE_STEPS:
            return "collectives'", (_p95(waits[0]) - _p95(waits[1])) / max(_p95(waits[1]), _LEAST_MATTERS * before)
        return "steps'", now / before - 1


def _p95(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def _wait_share(steps: Collection[Step]) -> float:
    return sum(step.wait_seconds for step in steps) / sum(step.seconds for step in steps)
