"""Waits inside the step, the loader's causes and thread pools, on recordings whose truth is known exactly."""

import numpy as np
import pytest

from iostall.analysis.arrays import Intervals
from iostall.bench.handoff.contents import copy_recording
from iostall.diagnose.causes import Cause
from iostall.diagnose.cohort import JobLoss, Series
from iostall.diagnose.diagnosis import diagnose
from iostall.diagnose.verdict import step_findings
from iostall.recording import schema
from iostall.recording.reader import open_parts
from iostall.recording.schema import Flag, Kind, Relation, State, Wait
from tests.support.synthetic import START_NS, FakePart, events, table
from tests.support.synthetic_jobs import REC, STEPS, diagnosis, steady

LOOP, HOLDER, BYSTANDER = 1, 50, 51
STEP_SECONDS = 0.1


class Job:
    """Steps of 100 ms that wait for no batch."""

    def __init__(self):
        self.part = FakePart(REC)
        self.owner = self.part.rank(wait=steady(0.0), compute=STEP_SECONDS)
        self.starts = self.part.step_end - STEP_SECONDS
        self.mount = self.part.mount()
        self.peer = self.part.define("peer", address="10.0.0.9:5000")
        self.rows = {"holders": [], "threads": [], "pools": []}
        self.part.note("table", name="holders", columns=schema.HOLDERS)
        self.part.note("table", name="pools", columns=schema.POOLS)

    def each_second(self, name, columns, **values):
        seconds = np.arange(int(self.part.seconds))
        rows = table(columns, len(seconds), time_ns=START_NS + seconds * 10**9, window_seconds=1, **values)
        self.rows[name].append(rows)

    def sampled(self, wait, relation, tid, state, target=0, *, wakes=10, seconds=0.4):
        values = {"wait": wait, "helper": relation, "tid": tid, "state": state, "target": target}
        self.each_second("holders", schema.HOLDERS, seconds=seconds, wakes=wakes, ends=10, **values)

    def timed(self, name, ended_by=0, idle_seconds=None):
        self.part.note("label", owner=self.owner, label=7, name=name)
        self.add_events(Kind.BLOCK, self.starts + 0.01, 0.04, label=7, count=ended_by)
        if idle_seconds is not None:
            self.part.note("gpu", owner=self.owner, device="cuda:0")
            self.add_events(Kind.BLOCK, self.starts + 0.01, idle_seconds, flags=Flag.DEVICE)

    def add_events(self, kind, start, seconds, **values):
        rows = events(kind, start, seconds, **{"tid": LOOP, **values})
        self.part.writer.add_packed("events", rows.tobytes(), self.owner)

    def report(self):
        for name, rows in self.rows.items():
            if rows:
                self.part.writer.add_packed(name, np.column_stack(rows).tobytes(), self.owner)
        return diagnosis(self.part)


def outcome(job):
    verdict = job.report().verdict
    return "storage" if verdict.storage else verdict.cause, round(verdict.lost_fraction, 1)


@pytest.mark.parametrize(
    ("holder", "expected"),
    [
        (State.READ, ("storage", 0.4)),
        (State.SOCKET, ("step.blocked", 0.4)),
        (State.RUNNING, ("step.blocked", 0.4)),
        (State.SLEEP, ("healthy", 0)),
        (State.OTHER, ("healthy", 0)),
    ],
)
def test_only_the_thread_that_ended_a_wait_is_blamed(holder, expected):
    job = Job()
    targets = {State.READ: job.mount, State.SOCKET: job.peer}
    bystander = State.SOCKET if holder == State.READ else State.READ
    job.timed("future", HOLDER)
    job.sampled(Wait.THREAD, Relation.LOOP, LOOP, State.LOCK)
    job.sampled(Wait.THREAD, Relation.THREAD, HOLDER, holder, targets.get(holder, 0))
    job.sampled(Wait.THREAD, Relation.THREAD, BYSTANDER, bystander, targets[bystander])
    assert outcome(job) == expected


@pytest.mark.parametrize(("running", "expected"), [(0.07, ("healthy", 0)), (0.2, ("step.blocked", 0.2))])
def test_a_thread_that_drives_the_accelerator_may_run_briefly_between_its_sleeps(running, expected):
    job = Job()
    job.timed("future", HOLDER)
    job.sampled(Wait.THREAD, Relation.LOOP, LOOP, State.LOCK)
    job.sampled(Wait.THREAD, Relation.THREAD, HOLDER, State.SLEEP, seconds=0.4 - running)
    job.sampled(Wait.THREAD, Relation.THREAD, HOLDER, State.RUNNING, seconds=running)
    assert outcome(job) == expected


def test_a_loss_that_rounding_left_below_zero_is_still_a_finding():
    loss = JobLoss(Cause.LOADER_BLOCKED, None, np.array([0, -2.6e-19]), ["asleep"], "")
    ones = np.ones(2)
    series = Series(Intervals(np.arange(2.0), np.arange(1.0, 3)), ones, ones > 0, *[ones * 0] * 5, [loss])
    (finding,) = step_findings(series, [])
    assert (finding.cause, finding.lost_seconds) == ("loader.blocked", pytest.approx(0))


def test_a_thread_that_waits_for_a_child_is_followed_to_it():
    job = Job()
    job.timed("future", HOLDER)
    job.sampled(Wait.THREAD, Relation.LOOP, LOOP, State.LOCK)
    job.sampled(Wait.THREAD, Relation.THREAD, HOLDER, State.PIPE)
    job.sampled(Wait.THREAD, Relation.CHILD, 900, State.READ, job.mount)
    assert outcome(job) == ("storage", 0.4)


@pytest.mark.parametrize(
    ("storage_wakes", "socket_wakes", "expected"),
    [
        (10, 0, ("storage", 0.4)),
        (0, 10, ("step.blocked", 0.4)),
        (10, 10, ("step.blocked", 0.4)),
        (0, 0, ("healthy", 0)),
    ],
)
def test_a_plain_lock_is_storage_only_if_no_other_thread_can_have_held_it(storage_wakes, socket_wakes, expected):
    job = Job()
    job.sampled(Wait.LOCK, Relation.LOOP, LOOP, State.LOCK)
    job.sampled(Wait.LOCK, Relation.THREAD, HOLDER, State.READ, job.mount, wakes=storage_wakes)
    job.sampled(Wait.LOCK, Relation.THREAD, BYSTANDER, State.SOCKET, job.peer, wakes=socket_wakes)
    assert outcome(job) == expected


@pytest.mark.parametrize(("idle_seconds", "expected"), [(0.04, 0.4), (0.02, 0.2), (0.0, 0.0)])
def test_a_socket_costs_only_the_time_in_which_the_gpu_idles(idle_seconds, expected):
    job = Job()
    job.timed("socket", idle_seconds=idle_seconds)
    job.sampled(Wait.SOCKET, Relation.LOOP, LOOP, State.SOCKET, job.peer)
    assert outcome(job) == ("step.blocked" if expected else "healthy", expected)


def test_a_wait_on_the_ranks_store_is_a_wait_for_the_other_ranks(tmp_path):
    job = Job()
    job.part.note("rank", owner=job.owner, rank=0, master="node0:5000")
    job.sampled(Wait.SOCKET, Relation.LOOP, LOOP, State.SOCKET, job.peer)
    assert outcome(job) == ("healthy", 0)
    copy_recording(open_parts([REC])[0], tmp_path / "masked", redact=True)
    assert diagnose([tmp_path / "masked"]).report.verdict.cause == "healthy"
    (masked,) = open_parts([tmp_path / "masked"])[0]
    assert masked.records("peer")[0]["address"] == "source-3:port-1"


@pytest.mark.parametrize(("queued", "expected"), [(0.5, ("host.cpu_starved", 0.5)), (0.05, ("healthy", 0))])
def test_the_loop_spins_while_its_pool_is_queued(queued, expected):
    job = Job()
    job.each_second("pools", schema.POOLS, cpu_seconds=1 - queued, run_queue_seconds=queued, runs=200, threads=1)
    assert outcome(job) == expected


@pytest.mark.parametrize(("runs", "expected"), [(1000, ("healthy", 0)), (187_500, ("host.cpu_starved", 0.5))])
def test_a_pool_larger_than_the_cores_costs_its_switches(runs, expected):
    job = Job()
    job.part.note("cpus", owner=job.owner, allowed=2)
    job.part.note("compute", owner=job.owner, threads=3)
    job.each_second("pools", schema.POOLS, cpu_seconds=1, run_queue_seconds=1, runs=runs, threads=2)
    assert outcome(job) == expected


def loader_job(fetch_seconds, *, workers, handover_seconds=0.001, **settings):
    """Plays a DataLoader through: tasks go to the workers in turn, two ahead, and batches are delivered in order."""
    part = FakePart(REC)
    owner = part.define("process", pid=100, name="python")
    part.note("loader", owner=owner, label=1, num_workers=workers, persistent_workers=True, **settings)
    free = np.ones(workers)
    fetch_start, wait_start, wait_end = np.zeros((3, STEPS))
    now = 1.0
    for batch in range(STEPS):
        sent = wait_end[batch - 2 * workers] if batch >= 2 * workers else 1.0
        fetch_start[batch] = max(sent, free[batch % workers])
        free[batch % workers] = fetch_start[batch] + fetch_seconds[batch]
        wait_start[batch] = now
        wait_end[batch] = max(now, free[batch % workers]) + handover_seconds
        now = wait_end[batch] + 0.05
    pids = 101 + np.arange(STEPS) % workers
    rows = [
        events(Kind.FETCH, fetch_start, fetch_seconds, pid=pids, tid=pids, cpu_ns=fetch_seconds * 1e9),
        events(Kind.WAIT, wait_start, wait_end - wait_start, tid=1, label=1),
        events(Kind.STEP, wait_start, wait_end + 0.049 - wait_start, tid=1, count=np.arange(1, STEPS + 1)),
    ]
    part.writer.add_packed("events", np.column_stack(rows).tobytes(), owner)
    part.seconds = now + 1
    return part, owner


LIGHT = {"tensors": 1, "tensor_bytes": 100, "pickled_bytes": 0, "objects": 1, "custom_objects": 0}
RARELY_SLOW = np.where(np.arange(STEPS) % 25 == 12, 1.0, 0.005)


@pytest.mark.parametrize(
    ("fetch_seconds", "workers", "cause", "remedy"),
    [
        (RARELY_SLOW, 4, "loader.order", "in_order=False"),
        (RARELY_SLOW * 0.5, 1, "loader.cpu", "prefetch_factor to 11"),
        (np.random.default_rng(0).uniform(0.35, 0.45, STEPS), 4, "loader.cpu", "num_workers"),
    ],
)
def test_order_is_named_only_where_workers_stand_idle_behind_a_slow_batch(fetch_seconds, workers, cause, remedy):
    finding = diagnosis(loader_job(fetch_seconds, workers=workers)[0]).findings[0]
    assert finding.cause == cause
    assert remedy in finding.remedy


@pytest.mark.parametrize(
    ("contents", "remedy"),
    [
        ({"tensors": 300}, "torch.stack"),
        ({"pickled_bytes": 50_000_000}, "torch.from_numpy"),
        ({"tensor_bytes": 500_000_000}, "uint8"),
    ],
)
@pytest.mark.parametrize("fetch_seconds", [0.005, 0.08])
def test_a_slow_hand_over_is_told_from_the_fetches_beside_it(fetch_seconds, contents, remedy):
    part, owner = loader_job(steady(fetch_seconds), workers=2, handover_seconds=0.3)
    part.note("batch", owner=owner, label=1, **LIGHT | contents)
    (finding,) = diagnosis(part).findings
    assert (finding.cause, finding.lost_fraction) == ("loader.handover", pytest.approx(0.85, abs=0.02))
    assert remedy in finding.remedy


@pytest.mark.parametrize(("tensor_bytes", "cause"), [(20_000_000, "loader.cpu"), (250_000_000, "loader.handover")])
def test_a_fetch_that_mostly_fills_shared_memory_is_hand_over(tensor_bytes, cause):
    part, owner = loader_job(steady(0.3), workers=2)
    part.note("batch", owner=owner, label=1, **LIGHT | {"tensor_bytes": tensor_bytes})
    assert diagnosis(part).verdict.cause == cause


@pytest.mark.parametrize("is_measured", [True, False])
def test_spinning_for_the_rank_that_writes_is_not_serializing(is_measured):
    """In every tenth step rank 0 writes for a second, and rank 1 spins in a barrier inside its own save."""
    part = FakePart(REC)
    mount = part.mount()
    saves = np.arange(STEPS) % 10 == 5
    for rank in range(2):
        owner = part.rank(rank, 2, wait=steady(0.0), compute=0.1 + saves, collective=0.001)
        start = part.step_end[saves] - 1.05
        rows = [events(Kind.CHECKPOINT, start, 1.0, tid=1, cpu_ns=rank * 1e9)]
        if rank:
            rows.append(events(Kind.COLLECTIVE, start + 0.001, 0.998, tid=1, cpu_ns=0.998e9 * is_measured))
        else:
            writing = {"activity": Kind.CHECKPOINT, "state": State.WRITE, "target": mount, "seconds": 20, "tid": 1}
            sampled = table(schema.THREADS, 1, time_ns=START_NS + 50 * 10**9, window_seconds=1, **writing)
            part.writer.add_packed("threads", sampled.tobytes(), owner)
        part.writer.add_packed("events", np.concatenate(rows).tobytes(), owner)
    assert [(finding.cause, finding.ranks) for finding in diagnosis(part).findings] == [("checkpoint.write", [0])]
