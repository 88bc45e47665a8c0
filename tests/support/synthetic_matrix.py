"""Writes recordings of matrix runs that never ran, so that the gate can be tested on figures that are known."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from iostall.bench.config import build_config
from iostall.bench.matrix.evaluation import Evaluation
from iostall.bench.matrix.phases import PHASES
from iostall.bench.recorded import Recorded
from iostall.formats import proc_stat, settings
from iostall.recording import schema
from iostall.recording.reader import Part
from iostall.recording.schema import Kind, Operation
from tests.support.synthetic import START_NS, WALL, FakePart, events, table

SECONDS = 10
STEP_SECONDS = 0.1
CHECKPOINT_BYTES = 10**9
COLLECTIVE_SHARE = 0.3
COLLECTIVE_BYTES = 30 * 10**6
LINK = 1e9  # bytes a second, which the collectives fill while they run


class FakeMatrix:
    """One rank on each node. ``links`` describes each node's interfaces beyond their names and speeds."""

    def __init__(self, directory="rec", *, nodes=2, links=None, hosts=None, **tables):
        sized = {"run": {"phases": ["D", "E", "F"]}, "checkpoint": {"size_per_node": CHECKPOINT_BYTES}}
        self.config = build_config([("test", sized), ("test", tables)])
        self.links = [
            {"name": name, "bytes_per_second": LINK, **about} for name, about in (links or {"eth0": {}}).items()
        ]
        topology = {"mount": "/mnt/vast", "fstype": "nfs4", "source": "filer9:/export", "remote": True}
        topology |= {"in_memory": False, "client_version": "Linux 6", "links": self.links}
        self.parts = [FakePart(Path(directory), hosts[n] if hosts else f"gpu{n}", bench="0" * 12) for n in range(nodes)]
        for rank, part in enumerate(self.parts):
            part.note("member", rank=rank, node=rank, host=part.host, cpus=64, topology=topology)
            part.note("table", name="load", columns=schema.LOAD)
            part.note("rank", owner=part.define("process", pid=1, name="python"), rank=rank, world_size=nodes)
            part.note("label", owner=1, label=1, name="all_reduce")
        self.note("bench", kind="matrix", path="/mnt/vast/team", own_command=False)
        self.note("workload", config=settings.as_table(self.config), shared=True, direct=True, backend="nccl")
        self._now = 1
        self._trials = 0
        self._visits = 0
        self._rates = defaultdict(lambda: np.zeros(5000))
        self._random = np.random.default_rng(1)

    def note(self, record_type, **fields):
        self.parts[0].note(record_type, **fields)

    def visit(self, phase, *, stage="phases", baseline=None, **figures):
        self._visits += 1
        for name in ("A", phase) if PHASES[phase].is_mixed else (phase,):
            self._trial(name, stage, **(figures if name == phase else {"steps": baseline}))

    def run(self, **by_phase):
        """Every phase twice, each as its entry says, and else undisturbed."""
        for phase in "BCDEF" * 2:
            self.visit(phase, **by_phase.get(phase, {}))
        return self.finish()

    def opened(self):
        for part in self.parts:
            part.writer.flush()
        return [Part(part.path) for part in self.parts]

    def finish(self):
        for part in self.parts:
            part.seconds = self._now + 1
            part.note("source", name="interfaces", status="collected")
            for link in self.links:
                moved = {f"{way}_bytes": self._rates[link["name"], way] for way in ("rx", "tx")}
                part.counters("interfaces", link, **moved, rx_drops=0, tx_drops=0)
            part.counters("tcp", {"name": "tcp"}, out_segments=10_000, retransmits=self._rates["retransmits"])
            ticks = {f"{state}_ticks": 0 for state in proc_stat.COLUMNS}
            busy = self._rates["busy"]
            part.counters("cpu", {"name": "cpu"}, **ticks | {"user_ticks": busy, "idle_ticks": 100 - busy})
            part.finish()
        return Evaluation(Recorded(self.opened())).result()

    def _trial(self, phase, stage, *, slower=0.0, noise=0.001, steps=None, rate=1e8, writing=(0, SECONDS), **more):
        """``rate`` is each node's. ``more`` takes latency, cached, link, busy, retransmits, nodes and pace."""
        traffic = PHASES[phase]
        start = self._now
        pace = more.get("pace")
        self._trials += 1
        self._now = start + SECONDS + 2
        during = slice(start + 1, start + SECONDS + 1)
        nodes = more.get("nodes") or len(self.parts)
        if traffic.training:
            steps = np.full(1000, STEP_SECONDS / (1 - slower)) if steps is None else np.resize(steps, 1000)
            steps = steps * (1 + noise * self._random.standard_normal(1000))
            steps = steps[np.cumsum(steps) - steps < SECONDS]
            for way in ("rx", "tx"):
                self._rates["eth0", way][during] += COLLECTIVE_BYTES * len(steps) / SECONDS
        for name in ("busy", "retransmits"):
            self._rates[name][during] = more.get(name, 0)
        for way, present in (("rx", traffic.reads), ("tx", traffic.writes)):
            if present:
                self._rates[more.get("link", "eth0"), way][during] += rate
        for part in self.parts[:nodes]:
            part.note("mark", trial=self._trials, start_ns=START_NS + start * 10**9)
            if traffic.training:
                ends = start + np.cumsum(steps)
                waits = steps - STEP_SECONDS * (1 - COLLECTIVE_SHARE)
                calls = events(Kind.COLLECTIVE, ends - waits, waits - 1e-6, tid=1, label=1, bytes=COLLECTIVE_BYTES)
                both = np.column_stack([calls, events(Kind.STEP, ends - steps, steps, tid=1)])
                warm_up = events(Kind.STEP, [start - STEP_SECONDS], STEP_SECONDS - 1e-6, tid=1)
                part.writer.add_packed("events", warm_up.tobytes() + both.tobytes(), 1)
            for operation, present in ((Operation.READ, traffic.reads), (Operation.WRITE, traffic.writes)):
                if present:
                    self._load(part, operation, start, rate, more.get("latency", 0.001), more.get("cached", 0))
        size = rate * nodes * (writing[1] - writing[0])
        complete = rate * (writing[1] - writing[0]) >= CHECKPOINT_BYTES or not pace
        checkpoint = {"start_seconds": writing[0], "end_seconds": writing[1], "bytes": size, "complete": complete}
        self.note(
            "trial",
            trial=self._trials,
            stage=stage,
            phase=phase,
            visit=self._visits,
            nodes=nodes,
            start_unix_seconds=WALL + start,
            seconds=float(SECONDS),
            writers=pace.writers if pace else None,
            bytes_per_second=pace.bytes_per_second if pace else None,
            checkpoints=[checkpoint | more.get("checkpoint", {})] if traffic.writes else [],
        )

    def _load(self, part, operation, start, rate, latency, cached):
        windows = SECONDS * 10**9 // schema.LOAD_WINDOW_NS
        rows = table(
            schema.LOAD,
            windows,
            time_ns=START_NS + start * 10**9 + np.arange(windows) * schema.LOAD_WINDOW_NS,
            bytes=rate * SECONDS / windows,
            count=25,
            trial=self._trials,
            bucket=math.log2(latency * 1e9) * schema.BUCKETS_PER_OCTAVE,
            operation=operation,
        )
        part.writer.add_packed("load", rows.tobytes())
        sizes = {"bytes": int(rate * SECONDS), "cached_bytes": int(cached * rate * SECONDS)}
        part.note("load", trial=self._trials, operation=operation, seconds=float(SECONDS), **sizes)


TWO_RAILS = {"eth0": {}, "eth1": {}}
