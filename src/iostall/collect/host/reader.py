"""Reads sources under a deadline, so that one that hangs costs only its own readings.

A call that is stuck in the kernel cannot be ended, so no source is read on the caller's thread. The quick sources share
a worker thread, which is replaced if it gets stuck. A slow source gets a thread for each reading. No source is called
again until its last call has returned.
"""

import functools
import math
import queue
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from iostall.collect.host.source import AbsentError, Source, UnavailableError, Values
from iostall.units import format_duration

_DESCRIBE_SECONDS = 60.0  # a link's speed or MTU can change
# The time between attempts to read a source that is absent.
_ABSENT_QUICK_SECONDS = 2.5
_ABSENT_SLOW_SECONDS = 30.0
_START_FACTOR = 10  # of a slow source's first deadline: NVML can take many seconds to start
_INTERVAL_PER_SECOND = 10  # a reading's time is known only to within its duration, so the next comes much later
_INTERVAL_PER_CPU_SECOND = 100  # a slow source takes 1% of a core at most


@dataclass(frozen=True, eq=False)
class Reading:
    source: Source
    status: str  # collected, absent, needs_root, unavailable or failed
    reason: str
    time_ns: int  # monotonic
    values: Mapping[Any, Values] = field(default_factory=dict)
    about: Mapping[Any, dict[str, object]] = field(default_factory=dict)  # omits a sparse source's unused devices


class _Slot:
    """One source, with its latest reading."""

    def __init__(self, source: Source, late_seconds: float, deadline_seconds: float) -> None:
        self.source = source
        self._late_seconds = late_seconds
        self._usual_deadline_seconds = max(deadline_seconds, 2 * source.period_seconds)
        self.reading: Reading | None = None
        self.is_slow = source.period_seconds > 0
        self.called_at: float | None = None  # when the call that is under way began
        self.due = 0.0
        self._about: dict[Any, dict[str, object]] = {}
        self._described = -math.inf
        self._interval_for_cost_seconds = 0.0
        self._lock = threading.Lock()

    def read(self) -> None:
        started = time.monotonic()
        self.called_at = started
        cpu_started = time.thread_time()
        try:
            values = self.source.read()
            seconds = time.monotonic() - started
            cpu_seconds = time.thread_time() - cpu_started
            middle_ns = int((started + seconds / 2) * 1e9)
            reading = Reading(self.source, "collected", "", middle_ns, values, self._describe(values))
        except Exception as error:  # one source never stops the others
            seconds = time.monotonic() - started
            cpu_seconds = 0.0
            self._about = {}
            reading = Reading(self.source, *_outcome(error), time.monotonic_ns())
        with self._lock:
            is_late = seconds > self._late_seconds
            if seconds > self._deadline_seconds:
                self.reading = self._overdue()
                self.due = time.monotonic() + self.source.period_seconds
            elif self.is_slow or not is_late:  # a quick source's late reading is dropped: its time is too vague
                self.reading = reading
                self.due = started + self._interval_seconds(reading, seconds, cpu_seconds)
            self.is_slow = is_late or self.source.period_seconds > 0
            self.called_at = None

    def read_on_thread(self) -> threading.Thread | None:
        thread = threading.Thread(target=self.read, name=f"iostall-{self.source.table}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # the job has used up the threads that it may have
            self.reading = Reading(self.source, *_outcome(error), time.monotonic_ns())
            self.called_at = None
            return None
        return thread

    def check_deadline(self) -> None:
        with self._lock:
            if self.called_at is not None and time.monotonic() - self.called_at > self._deadline_seconds:
                self.reading = self._overdue()

    @property
    def _deadline_seconds(self) -> float:
        is_starting = self.reading is None and self.source.period_seconds > 0
        return self._usual_deadline_seconds * (_START_FACTOR if is_starting else 1)

    def _overdue(self) -> Reading:
        reason = f"no answer within {format_duration(self._usual_deadline_seconds)}"
        return Reading(self.source, "failed", reason, time.monotonic_ns())

    def _interval_seconds(self, reading: Reading, seconds: float, cpu_seconds: float) -> float:
        """The time from this reading's start to the next. A single costly reading, such as the first, adds none."""
        source = self.source
        if not self.is_slow:
            if reading.status == "absent":
                return _ABSENT_QUICK_SECONDS
            return _INTERVAL_PER_SECOND * seconds if source.asks_firmware else 0.0
        if reading.status not in ("collected", "failed"):
            return max(source.period_seconds, _ABSENT_SLOW_SECONDS)
        before = self._interval_for_cost_seconds
        self._interval_for_cost_seconds = max(_INTERVAL_PER_SECOND * seconds, _INTERVAL_PER_CPU_SECOND * cpu_seconds)
        for_exactness = 0.0 if source.gauges == source.columns else _INTERVAL_PER_SECOND * seconds
        return max(source.period_seconds, for_exactness, min(before, self._interval_for_cost_seconds))

    def _describe(self, values: Mapping[Any, Values]) -> dict[Any, dict[str, object]]:
        known = self._about
        source = self.source
        is_stale = time.monotonic() - self._described > _DESCRIBE_SECONDS
        if is_stale:
            self._described = time.monotonic()
        if is_stale or known.keys() != values.keys():
            self._about = {
                key: known[key] if key in known and not is_stale else source.describe(key)
                for key, row in values.items()
                if key in known or not source.is_sparse or any(row)
            }
        return self._about


class _Worker:
    """A thread that reads slots in turn. One hand-over of all slots is far cheaper than one for each."""

    def __init__(self) -> None:
        self._batches: queue.SimpleQueue[list[_Slot] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=_work, args=(self._batches, self._done), name="iostall-sources", daemon=True).start()
        weakref.finalize(self, self._batches.put, None)

    def read(self, slots: list[_Slot], late_seconds: float) -> bool:
        """Takes each slot off the list as its read begins. Returns False if one read outlasts a whole wait."""
        self._batches.put(slots)
        while True:
            left = len(slots)
            try:
                self._done.get(timeout=late_seconds)
                return True
            except queue.Empty:
                if len(slots) == left:
                    return False


def _work(batches: "queue.SimpleQueue[list[_Slot] | None]", done: "queue.SimpleQueue[None]") -> None:
    while (slots := batches.get()) is not None:
        while slot := _next(slots):
            slot.read()
        done.put(None)


def _next(slots: list[_Slot]) -> _Slot | None:
    """Popping is atomic, so a slot goes either to the worker that was stuck or to its replacement."""
    try:
        return slots.pop(0)
    except IndexError:
        return None


class HostReader:
    """Any thread may call ``read``. No thread starts before the first call, so a reader may be made before a fork."""

    def __init__(self, sources: Sequence[Source], *, late_seconds: float = 0.25, deadline_seconds: float = 3.0) -> None:
        self._slots = [_Slot(source, late_seconds, deadline_seconds) for source in sources]
        self._late_seconds = late_seconds
        self._worker: _Worker | None = None
        self._has_read = False
        self._lock = threading.Lock()

    def read(self) -> list[Reading]:
        """The latest reading of each source that has one. A slow source's is the same object until it is read anew."""
        with self._lock:
            soon = time.monotonic() + 0.05  # so that a source with a period of 1 s is due at each call 1 s apart
            due = [slot for slot in self._slots if slot.called_at is None and slot.due <= soon]
            for slot in due:
                slot.called_at = time.monotonic()
            slow = [slot for slot in due if slot.is_slow]
            self._read_quick([slot for slot in due if not slot.is_slow])
            threads = []
            for slot in slow:
                if thread := slot.read_on_thread():
                    threads.append(thread)
            if not self._has_read:  # wait briefly the first time: most slow sources report at once that they are absent
                self._has_read = True
                limit = time.monotonic() + self._late_seconds
                for thread in threads:
                    thread.join(max(0.0, limit - time.monotonic()))
            for slot in self._slots:
                slot.check_deadline()
            return [slot.reading for slot in self._slots if slot.reading]

    def _read_quick(self, slots: list[_Slot]) -> None:
        while slots:
            if self._worker is None:
                self._worker = _Worker()
            if not self._worker.read(slots, self._late_seconds):
                self._worker = None
                slots = list(iter(functools.partial(_next, slots), None))


def _outcome(error: Exception) -> tuple[str, str]:
    if isinstance(error, AbsentError):
        return "absent", str(error)
    if isinstance(error, PermissionError):
        return "needs_root", str(error)
    if isinstance(error, (FileNotFoundError, UnavailableError)):
        return "unavailable", str(error)
    return "failed", str(error)
