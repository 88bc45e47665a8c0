"""Chooses when, and how fast, this node may write its share of one checkpoint."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from iostall.checkpoint.store.digest import PIECE_BYTES
from iostall.checkpoint.store.local import LocalCheckpoint
from iostall.pacing.admission import OUTAGE_RATE_SHARE, Admission, Proceed, Wait
from iostall.pacing.governor import NORMAL
from iostall.pacing.limits import DestinationLimits
from iostall.pacing.pacer import piece_bytes

FREE = "free"
GAPS = "gaps"
CONTINUOUS = "continuous"
DEADLINE = "deadline"
HELD = "held"
_COPY_SHARE = 0.8  # of the recovery objective. The rest is for the commit, and for unforeseen delays
_POLL_SECONDS = 0.05


class NotMyTurnError(Exception):
    """No coordinator hands out slots, and other nodes of the job must write first."""


@dataclass(frozen=True)
class Pace:
    mode: str
    bytes_per_second: float


class Throttle:
    def __init__(
        self,
        limits: DestinationLimits,
        checkpoint: LocalCheckpoint,
        left_bytes: int,
        is_in_turn: bool,
        is_urgent: Callable[[], bool],
    ) -> None:
        """``is_in_turn`` says whether this node may write by the order of the job's nodes."""
        self.left_bytes = left_bytes
        self.pace = Pace(HELD, 0)
        self.seconds_by_mode: dict[str, float] = {}
        self._limits = limits
        self._checkpoint = checkpoint
        self._is_in_turn = is_in_turn
        self._is_urgent = is_urgent
        self._admission = Admission(_POLL_SECONDS, limits.new_slot(checkpoint.name))
        self._is_late = False
        self._has_written = False
        self._counted_until = 0.0  # the time up to which seconds_by_mode is complete
        nodes = checkpoint.manifest.nodes
        self._writers = limits.max_writers if self._admission.slot else min(limits.max_writers, nodes)
        self._waves = math.ceil((nodes - checkpoint.node) / limits.max_writers)  # this node's wave and the later ones

    @property
    def warning(self) -> str | None:
        outage = self._admission.outage
        if outage is None:
            return None
        return f"cannot reach the coordinator; flushing at a reduced rate: {outage}"

    def piece_bytes(self) -> int:
        pace = self._choose_pace()
        rate = pace.bytes_per_second
        if math.isinf(rate):
            return PIECE_BYTES
        if pace.mode == GAPS:
            rate /= 2  # smaller pieces can use more of a gap's end
        return piece_bytes(rate, PIECE_BYTES)

    def admit(self, size_bytes: int, keep_alive: Callable[[], None]) -> None:
        """Returns when the piece may be written."""
        self._counted_until = time.monotonic()
        self._admission.admit(size_bytes, lambda: self._decide(keep_alive))
        self.left_bytes -= size_bytes
        self._has_written = True

    def release(self) -> None:
        if self._has_written:
            self._admission.release_slot()
        self._has_written = False

    def _decide(self, keep_alive: Callable[[], None]) -> Proceed | Wait:
        keep_alive()
        pace = self._choose_pace()
        self.pace = pace
        now = time.monotonic()
        self.seconds_by_mode[pace.mode] = self.seconds_by_mode.get(pace.mode, 0) + now - self._counted_until
        self._counted_until = now
        if pace.mode == HELD:
            self.release()
            return Wait(_POLL_SECONDS)
        answer = self._admission.request_slot()
        if answer is None:
            if not (self._is_in_turn or self._has_written):
                raise NotMyTurnError
        elif not answer.granted:
            return Wait(answer.retry_seconds)
        if pace.mode == GAPS:
            return Proceed(pace.bytes_per_second, self._limits.traffic.gaps())
        return Proceed(pace.bytes_per_second)

    def _choose_pace(self) -> Pace:
        continuous, free = self._limits.rates(self._writers)
        if self._is_urgent():
            pace = Pace(FREE, self._limits.ceiling(self._writers))
        else:
            pace = self._pace_beside_training(continuous, free)
        if self._admission.outage is None or not pace.bytes_per_second:
            return pace
        reduced = continuous if pace.mode in (FREE, DEADLINE) else continuous * OUTAGE_RATE_SHARE
        mode = CONTINUOUS if pace.mode == GAPS else pace.mode
        return Pace(mode, min(pace.bytes_per_second, reduced))

    def _pace_beside_training(self, continuous: float, free: float) -> Pace:
        limits = self._limits
        governor = limits.governor
        allowed = min(free, continuous * governor.scale) if limits.may_overlap else 0.0
        pace = Pace(CONTINUOUS if allowed else HELD, allowed)
        mean_rate = allowed
        if governor.state == NORMAL and limits.is_remote and free > allowed:
            gaps = limits.traffic.gaps(needed_share=allowed / free)
            rate_in_gaps = free * gaps.usable_share(time.monotonic())
            if rate_in_gaps > allowed:
                pace = Pace(GAPS, free)
                mean_rate = rate_in_gaps
        left_seconds = self._checkpoint.saved_unix_seconds + _COPY_SHARE * limits.objective_seconds - time.time()
        needed = self.left_bytes * self._waves / left_seconds if left_seconds > 0 else math.inf
        # A flush that is held waits until even the continuous rate would be too slow.
        threshold = mean_rate if self._is_late else max(mean_rate, continuous)
        self._is_late = needed > threshold
        if self._is_late:
            return Pace(DEADLINE, min(needed, limits.ceiling(self._writers)))
        return pace
