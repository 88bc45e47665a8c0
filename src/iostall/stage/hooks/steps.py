"""Sends the times of the training's steps to the filler's governor."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ...inject.faults import pass_on_if_from_signal
from ...inject.steps import StepSubscriber, step_clock
from ..counters import SharedCounters
from ..job import Job

if TYPE_CHECKING:
    from ...inject.step_timer import StepSeconds

_BATCH_SECONDS = 0.2
_BATCH_STEPS = 32


class _StepSender(StepSubscriber):
    def __init__(self, shared: SharedCounters) -> None:
        self._shared = shared
        self._unsent_seconds = 0.0
        super().__init__()

    def add(self, step: StepSeconds) -> None:
        super().add(step)
        self._unsent_seconds += step[0]
        if self._unsent_seconds > _BATCH_SECONDS or len(self.steps) >= _BATCH_STEPS:
            self._unsent_seconds = 0.0
            try:
                self._shared.send("steps", os.getpid(), self.take())
            except OSError as error:  # the job may have closed the pipe's descriptor
                pass_on_if_from_signal(error)


def report_steps(job: Job) -> None:
    job.step_subscriber = _StepSender(job.shared)


def hook_torch(_job: Job, _torch: Any) -> None:
    step_clock().watch_torch()
