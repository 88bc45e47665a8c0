"""Which of the loop's waits in its own code are lost time, and to what."""

from typing import NamedTuple

import numpy as np

from iostall.analysis.arrays import Floats, Mask, ratio
from iostall.analysis.holders import Holders
from iostall.analysis.samples import Blocker
from iostall.analysis.timeline import Timeline
from iostall.recording.schema import Kind, Relation, State, Wait

_OWN_SLEEP = 0.1  # of the time; a loop that sleeps this much waits for its accelerator by itself
_OWN_WORK = 0.2
_SIDE_WORK = 0.5  # of a holder's time on storage
_DRIVING_WORK = 0.25  # of a thread's sleep; one that runs for less than this only starts the accelerator's work
_NOT_FOR_BATCHES = ("queue_put", "queue_join", "thread_join", "child")


class StepWait(NamedTuple):
    relation: int  # who was blocked: the loop, or the thread or child that it waited for
    blocker: Blocker
    is_saving: bool  # that thread was inside a save
    seconds: Floats  # by step


class StepWaits:
    """``counted_seconds`` is the time that the loop is already known to have waited for a prefetching thread."""

    def __init__(self, timeline: Timeline, counted_seconds: float) -> None:
        self.holders = Holders(timeline)
        self.waits: list[StepWait] = []
        self._timeline = timeline
        samples = self.holders.samples
        relation = self.holders.relation
        self._lost = (samples.seconds > 0) & ~self._may_be_accelerator()
        if not self._lost.any():
            return
        exposed = self._exposed_share()
        on_threads = samples.seconds[self._lost & (relation != Relation.LOOP)].sum()
        uncounted = max(1 - ratio(counted_seconds, on_threads), 0)
        saving = self._saving()
        for who in (Relation.LOOP, Relation.THREAD, Relation.CHILD):
            scale = exposed if who == Relation.LOOP else exposed * uncounted
            for is_saving in (False, True):
                chosen = self._lost & (relation == who) & (saving == is_saving)
                found = []
                for blocker, curve in samples.by_blocker(chosen).items():
                    seconds = np.minimum(curve.within(timeline.steps), timeline.steps.seconds)
                    found.append(StepWait(who, blocker, is_saving, seconds * scale))
                self.waits += _without_side_work(found)

    @property
    def peer(self) -> str | None:
        return self.holders.samples.main_peer(self._lost)

    @property
    def call_that_waited(self) -> str | None:
        """What the loop called, if most of its waits for threads were in timed calls and not on plain locks."""
        seconds = self.holders.samples.seconds * (self.holders.relation == Relation.THREAD)
        is_timed = seconds[self.holders.wait == Wait.THREAD].sum() > seconds.sum() / 2
        return self.holders.main_call if is_timed else None

    @property
    def is_for_the_gil(self) -> bool:
        """Whether the loop mostly waited for computing threads because they held the GIL."""
        samples = self.holders.samples
        computing = self._lost & (self.holders.relation == Relation.THREAD) & (samples.state == State.RUNNING)
        for_gil = samples.seconds[computing & (self.holders.wait == Wait.GIL)].sum()
        return bool(for_gil > samples.seconds[computing].sum() / 2)

    @property
    def is_for_batches(self) -> bool:
        """A loop that takes no batches from a loader, and collects something from others, is collecting its batches."""
        timeline = self._timeline
        if timeline.waits.is_batch.any() and not timeline.prefetches_in_thread:
            return False
        if timeline.prefetches_in_thread:
            return self.holders.main_call in ("queue_get", "future") or self.is_for_the_gil
        return self.holders.main_call not in _NOT_FOR_BATCHES and not self.is_for_the_gil

    @property
    def _has_gpu(self) -> bool:
        return bool(self._timeline.part.owned("gpu", self._timeline.owner))

    def _may_be_accelerator(self) -> Mask:
        """Drivers wait in ioctls, on native locks, and by polling pipes or sleeping."""
        samples = self.holders.samples
        relation = self.holders.relation
        chosen = samples.in_state(State.OTHER, State.STOPPED)
        if self._has_gpu:
            if "child" not in self.holders.seconds_by_call:
                chosen |= samples.state == State.PIPE
        elif not self._has_work_of_its_own():
            asleep = (samples.state == State.SLEEP) & (relation == Relation.THREAD)
            chosen |= asleep | self._runs_between_sleeps(asleep)
        return chosen

    def _runs_between_sleeps(self, asleep: Mask) -> Mask:
        """The moments in which a thread that mostly sleeps is on a CPU, or queued for one."""
        samples = self.holders.samples
        running = (samples.state == State.RUNNING) & (self.holders.relation == Relation.THREAD)
        thread = np.unique(samples.tid, return_inverse=True)[1]
        running_seconds = np.bincount(thread, samples.seconds * running)
        asleep_seconds = np.bincount(thread, samples.seconds * asleep)
        return np.asarray(running & (running_seconds < _DRIVING_WORK * asleep_seconds)[thread])

    def _has_work_of_its_own(self) -> bool:
        """If it has none, a thread that it waits for and that mostly sleeps is driving the accelerator."""
        timeline = self._timeline
        seconds = timeline.steps.seconds.sum()
        asleep = timeline.samples.curve(timeline.in_own_code & (timeline.samples.state == State.SLEEP))
        if asleep.total(timeline.steps) > _OWN_SLEEP * seconds:
            return True
        cpu = timeline.step_values(timeline.step_spans.cpu).sum()
        return self.holders.main_call == "queue_put" and bool(cpu > _OWN_WORK * seconds)

    def _exposed_share(self) -> float:
        """The share of the waits in which the GPU's stream stood idle.

        Where they were not timed on the GPU, the stream is taken to be as idle as during the waits for batches.
        """
        timeline = self._timeline
        events = self.holders.events
        waited = self.holders.samples.seconds[self._lost].sum()
        is_typical = sum(self.holders.seconds_by_call.values()) > waited / 3
        for spans in (events, timeline.waits) if is_typical else (timeline.waits,):
            timed = ~np.isnan(spans.on_device) & timeline.per_step(spans).inside
            if timed.any():
                idle = np.minimum(spans.on_device, spans.seconds)
                return ratio(idle[timed].sum(), spans.seconds[timed].sum())
        return 1.0

    def _saving(self) -> Mask:
        samples = self.holders.samples
        saves = self._timeline.anywhere(Kind.CHECKPOINT)
        is_during = saves.coverage.within(samples.windows) > 0
        is_saver = np.isin(samples.tid, saves.rows["tid"]) & (self.holders.relation == Relation.THREAD)
        return np.asarray(is_saver & is_during[samples.window])


def _without_side_work(waits: list[StepWait]) -> list[StepWait]:
    """A holder that mostly waits for storage also runs between its requests, and would keep up but for them."""
    on_storage = [wait for wait in waits if wait.blocker.mount]
    running = [wait for wait in waits if wait.blocker.state == State.RUNNING]
    markup = ratio(sum(wait.seconds.sum() for wait in running), sum(wait.seconds.sum() for wait in on_storage))
    if not 0 < markup < _SIDE_WORK:
        return waits
    others = [wait for wait in waits if not wait.blocker.mount and wait.blocker.state != State.RUNNING]
    return others + [wait._replace(seconds=wait.seconds * (1 + markup)) for wait in on_storage]
