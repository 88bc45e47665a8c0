"""Tells the filler's governor how the training's steps go."""

from __future__ import annotations

import os

from ...inject.steps import StepSubscriber
from ..counters import SharedCounters
from ..job import Job

_BATCH_SECONDS, _BATCH_STEPS = 0.2, 32


class _Teller(StepSubscriber):
    def __init__(self, board: SharedCounters) -> None:
        super().__init__()
        self._board, self._seconds = board, 0.0

    def hear(self, step: tuple[float, float | None, float]) -> None:
        super().hear(step)
        self._seconds += step[0]
        if self._seconds > _BATCH_SECONDS or len(self.steps) >= _BATCH_STEPS:
            self._seconds = 0.0
            self._board.send("steps", os.getpid(), self.take())


def report_steps(job: Job) -> None:
    job.listener = _Teller(job.board)
