"""When, and how fast, this node may write its share of one checkpoint."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from iostall.checkpoint.store.digest import PIECE_BYTES
from iostall.checkpoint.store.local import LocalCheckpoint
from iostall.pacing.governor import NORMAL
from iostall.pacing.limits import CAUTIOUS, DestinationLimits
from iostall.pacing.pacer import Pacer, piece_bytes
from iostall.pacing.slots import ServerAwayError, Slot

FREE, GAPS, CONTINUOUS, DEADLINE, HELD = "free", "gaps", "continuous", "deadline", "held"
_RESERVE = 0.8  # of the recovery objective. The rest is for the commit, and for surprises
_GAP_SECONDS, _HELD_SECONDS, _AWAY_SECONDS = 0.0005, 0.05, 2.0


class NotMyTurnError(Exception):
    pass


@dataclass(frozen=True)
class Pace:
    mode: str
    bytes_per_second: float


class Throttle:
    def __init__(
        self,
        site: DestinationLimits,
        checkpoint: LocalCheckpoint,
        left_bytes: int,
        is_in_turn: bool,
        is_hurried: Callable[[], bool],
    ) -> None:
        self._site, self._checkpoint, self._is_hurried = site, checkpoint, is_hurried
        self.left_bytes, self._is_in_turn = left_bytes, is_in_turn  # by the order within the job
        self.pace, self.seconds_by_mode = Pace(HELD, 0), dict[str, float]()
        self.warning: str | None = None
        self._pacer, self._is_late, self._away_until = Pacer(None), False, 0.0
        self._slot = site.client and Slot(site.client, site.storage, checkpoint.name, site.max_writers)
        self._has_written = False
        nodes = checkpoint.manifest.nodes
        self._writers = site.max_writers if self._slot else min(site.max_writers, nodes)
        self._waves = math.ceil((nodes - checkpoint.node) / site.max_writers)  # from this node's own on

    def piece_bytes(self) -> int:
        pace = self._choose()
        rate = pace.bytes_per_second / (2 if pace.mode == GAPS else 1)  # a small piece uses more of a gap's end
        return PIECE_BYTES if math.isinf(rate) else piece_bytes(rate, PIECE_BYTES)

    def admit(self, size_bytes: int, keep_alive: Callable[[], None]) -> None:
        """Returns when the piece may go."""
        due, booked_rate, last = None, 0.0, time.monotonic()
        while True:
            keep_alive()
            self.pace = pace = self._choose()
            now = time.monotonic()
            self.seconds_by_mode[pace.mode], last = self.seconds_by_mode.get(pace.mode, 0) + now - last, now
            if pace.mode == HELD:
                self.release()
                time.sleep(_HELD_SECONDS)
            elif seconds := self._wait_for_slot():
                time.sleep(seconds)
            elif due is None or (now < due and pace.bytes_per_second > 2 * booked_rate):  # as when a drain begins
                self._pacer = self._pacer if due is None else Pacer(None)
                self._pacer.set_rate(booked_rate := pace.bytes_per_second)
                due = now + self._pacer.delay_seconds(size_bytes)
            elif now < due:
                time.sleep(min(due - now, _HELD_SECONDS))
            elif pace.mode == GAPS and self._site.wire.gaps().room_seconds(now) < size_bytes / pace.bytes_per_second:
                time.sleep(_GAP_SECONDS)
            else:
                self.left_bytes, self._has_written = self.left_bytes - size_bytes, True
                return

    def release(self) -> None:
        if self._slot and self._has_written:
            self._slot.release()
        self._has_written = False

    def _wait_for_slot(self) -> float:
        if self._slot and time.monotonic() >= self._away_until:
            try:
                answer = self._slot.hold()
                self.warning = None
                return 0 if answer.granted else answer.retry_seconds
            except ServerAwayError as error:
                self._away_until = time.monotonic() + _AWAY_SECONDS
                self.warning = f"the coordinator is away, so the flush goes on at a cautious rate: {error}"
        if not (self._is_in_turn or self._has_written):
            raise NotMyTurnError
        return 0

    def _choose(self) -> Pace:
        site, governor = self._site, self._site.governor
        continuous, free = site.rates(self._writers)
        if self._is_hurried():
            pace = Pace(FREE, site.ceiling(self._writers))
        else:
            allowed = min(free, continuous * governor.scale) if site.may_overlap else 0.0
            pace, mean = Pace(CONTINUOUS if allowed else HELD, allowed), allowed
            if governor.state == NORMAL and site.is_remote and free > allowed:
                in_gaps = free * site.wire.gaps(needed_share=allowed / free).usable_share(time.monotonic())
                pace, mean = (Pace(GAPS, free), in_gaps) if in_gaps > allowed else (pace, mean)
            left_seconds = self._checkpoint.saved_unix_seconds + _RESERVE * site.objective_seconds - time.time()
            needed = self.left_bytes * self._waves / left_seconds if left_seconds > 0 else math.inf
            # A flush that is held waits until even the continuous rate would be too slow.
            self._is_late = needed > (mean if self._is_late else max(mean, continuous))
            if self._is_late:
                pace = Pace(DEADLINE, min(needed, site.ceiling(self._writers)))
        if self.warning and pace.bytes_per_second:
            cautious = continuous * (1 if pace.mode in (FREE, DEADLINE) else CAUTIOUS)
            return Pace(pace.mode.replace(GAPS, CONTINUOUS), min(pace.bytes_per_second, cautious))
        return pace
