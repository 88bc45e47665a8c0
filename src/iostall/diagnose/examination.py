"""Brings one node's counters and its ranks' losses to the evidence."""

from collections import defaultdict

import numpy as np

from iostall.analysis.arrays import Curve, Floats, Intervals
from iostall.analysis.timeline import Timeline
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.evidence import Evidence
from iostall.diagnose.node import Node
from iostall.diagnose.routes import find_route
from iostall.diagnose.rules.paths import stalled_steps
from iostall.diagnose.stalls import Key, Stall, placed
from iostall.diagnose.symptoms.catalogue import symptoms_of
from iostall.recording.schema import Kind
from iostall.signals.signal import Signals

_WORTH_A_LOOK = 0.005  # of the rank's time
_SLICES = 2000


class Examination:
    """Placing losses in time is dear, so it is put off until there is a symptom to hold them against."""

    def __init__(self, node: Node, signals: Signals, evidence: Evidence) -> None:
        self._node, self._signals, self._evidence = node, signals, evidence
        self._by_step: dict[Key, list[tuple[Timeline, Floats]]] = defaultdict(list)
        self._stepless: dict[Key, Curve] = {}

    def add_rank(self, timeline: Timeline, charges: list[RankLoss]) -> None:
        for charge in charges:
            key, seconds = (charge.cause, charge.mount), float(charge.seconds.sum())
            self._evidence.add_loss(key, seconds)
            if seconds > _WORTH_A_LOOK * timeline.steps.seconds.sum():
                self._by_step[key].append((timeline, charge.seconds))

    def add_stepless(self, key: Key, lost: Curve) -> None:
        self._evidence.add_loss(key, float(lost.totals[-1]))
        self._stepless[key] = lost

    def finish(self, timelines: list[Timeline], start: float, end: float) -> None:
        signals = self._signals.between(start, end)
        symptoms = symptoms_of(signals)
        if not symptoms and not self._evidence.wants_stalls:
            return
        lost = self._stepless | {
            key: Curve.sum_of(placed(*rank) for rank in ranks) for key, ranks in self._by_step.items()
        }
        edges = np.linspace(start, end, 2 + min(_SLICES, int(4 * (end - start))))
        slices, stalls = Intervals(edges[:-1], edges[1:]), {}
        for (cause, mount), curve in lost.items():
            route = None
            if mount in self._node.mounts:
                stalled, writing = stalled_steps(slices, curve.within(slices)), cause is Cause.CHECKPOINT_WRITE
                route = find_route(self._node, signals, mount, stalled, writing=writing)
            stalls[cause, mount] = Stall(cause, curve, route)
        saving = Curve.sum_of(t.anywhere(kind).coverage for t in timelines for kind in (Kind.CHECKPOINT, Kind.FLUSH))
        self._evidence.add_host(symptoms, stalls, saving)
