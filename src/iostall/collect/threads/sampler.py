"""Samples the job's threads, and sums what they were doing over short windows."""

import random
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from iostall.collect.events import EventCollector, TracedProcess
from iostall.collect.mounts import Mounts
from iostall.collect.processes import Process, ProcessTree
from iostall.collect.threads.inspector import Inspector, Thread, ThreadSample
from iostall.collect.threads.peers import Peers
from iostall.collect.threads.requests import Hang, RequestFollower
from iostall.recording import schema
from iostall.recording.schema import STORAGE_STATES, Kind, State
from iostall.recording.writer import PartWriter
from iostall.system.procfs import read_optional

# Most threads of a training process are always idle. They are sampled only now and then, until they are seen at work.
_IDLE_EVERY_NS = 100_000_000
_INTERESTING_FOR_NS = 3_000_000_000
_SAMPLE_SECONDS = 0.01
_CPU_SHARE = 0.03  # of one core; with many threads, samples come further apart
_DELEGATING = (Kind.FETCH, Kind.CHECKPOINT, Kind.WAIT)
_WAITS_FOR_OTHERS = (State.LOCK, State.PIPE)


class _SampledThread(Thread):
    def __init__(self, proc: Path, pid: int, tid: int, absent_ns: int) -> None:
        super().__init__(proc, pid, tid)
        self.seen_ns = absent_ns  # so that the first sample counts too: some threads live for only one sample
        self.interesting_until_ns = absent_ns + _IDLE_EVERY_NS
        self.follower: RequestFollower | None = None
        self.own_tid = 0


class ThreadSampler:
    """A thread is a *helper* unless the tracer times it. While a timed thread waits on a lock or a pipe, the
    helpers in its process and its descendants are attributed to its activity, since they are what it waits for.
    """

    def __init__(
        self,
        writer: PartWriter,
        tree: ProcessTree,
        events: EventCollector | None,
        mounts: Mounts,
        proc: Path,
        *,
        hung_seconds: float,
        on_hang: Callable[[Hang], None],
    ) -> None:
        self._writer = writer
        self._tree = tree
        self._events = events
        self._proc = proc
        self._hung_seconds = hung_seconds
        self._on_hang = on_hang
        self._inspector = Inspector(mounts, Peers(writer, proc), proc, self._note_limit)
        self._threads: dict[int, _SampledThread] = {}
        self._limits: set[str] = set()
        self._examples: Counter[tuple[int, int, int]] = Counter()
        self._sampled_ns = time.monotonic_ns()
        self.window_start_ns = self._sampled_ns
        # Seconds, seconds times the request's size, bytes written, and reads.
        self._sums: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0, 0, 0])
        writer.declare("threads", schema.THREADS)
        writer.declare("requests", schema.REQUESTS)

    def run(self, stop: threading.Event, window_seconds: Callable[[], float]) -> None:
        window_end = time.monotonic() + window_seconds()
        pause = 0.0
        cost = 0.0
        while not stop.is_set():
            time.sleep(pause)
            before = time.thread_time()
            self.sample()
            if time.monotonic() >= window_end:
                window_end = time.monotonic() + window_seconds()
                self.close_window()
            cost += (time.thread_time() - before - cost) / 32
            # Randomized, so that the samples cannot synchronize with the job's steps.
            pause = max(_SAMPLE_SECONDS, cost / _CPU_SHARE) * random.uniform(0.5, 1.5)
        self.close_window()

    def sample(self) -> None:
        self._tree.refresh()
        before_ns = self._sampled_ns
        now_ns = time.monotonic_ns()
        self._sampled_ns = now_ns
        awaited: dict[int, int] = {}  # by traced process
        for process in list(self._tree.job.values()):
            traced = self._events.nearest(process) if self._events else None
            activities = traced.activities() if traced and traced.pid == process.pid else {}
            helpers = []
            for tid in list(process.tids):
                thread = self._threads.get(tid)
                if thread is None:
                    thread = _SampledThread(self._proc, process.pid, tid, before_ns)
                    self._threads[tid] = thread
                activity = activities.get(thread.own_tid or self._own_tid(thread, traced)) if activities else None
                if activity is None:
                    if now_ns < thread.interesting_until_ns or now_ns - thread.seen_ns >= _IDLE_EVERY_NS:
                        helpers.append(thread)
                    continue
                state = self._sample_thread(process, thread, traced, activity, False, now_ns)
                if state in _WAITS_FOR_OTHERS and activity in _DELEGATING:
                    awaited[process.pid] = activity
            for thread in helpers:
                self._sample_thread(process, thread, traced, awaited.get(traced.pid, 0) if traced else 0, True, now_ns)

    def close_window(self) -> None:
        now_ns = time.monotonic_ns()
        start_ns = self.window_start_ns
        self.window_start_ns = now_ns
        for (owner, *key), (seconds, sizes, written, reads) in self._sums.items():
            size = sizes / seconds if sizes else 0
            row = (start_ns, (now_ns - start_ns) / 1e9, seconds, size, written, min(reads, 2**32 - 1), *key)
            self._writer.add("threads", *row, owner=owner)
        self._sums.clear()
        for thread in list(self._threads.values()):
            process = self._tree.job.get(thread.pid)
            if process is None or thread.tid not in process.tids:
                self._forget(thread, now_ns)

    def _sample_thread(
        self,
        process: Process,
        thread: _SampledThread,
        traced: TracedProcess | None,
        activity: int,
        helper: bool,
        now_ns: int,
    ) -> int | None:
        thorough = activity in (Kind.FETCH, Kind.CHECKPOINT) or (activity == Kind.WAIT and helper)
        opened = traced.opened_path if traced and traced.pid == process.pid else None
        try:
            sample = self._inspector.inspect(thread, thorough, opened)
        except OSError:
            self._tree.thread_ended(process, thread.tid)
            self._forget(thread, now_ns)
            return None
        gap_ns = now_ns - thread.seen_ns
        thread.seen_ns = now_ns
        owner = traced.owner if traced else 0
        reads = 0
        written = 0
        if sample.state in STORAGE_STATES:
            if thread.follower is None:
                thread.follower = RequestFollower(thread, self._writer, self._hung_seconds, self._on_hang)
            reads, written = thread.follower.observe(sample, owner, activity, now_ns, gap_ns)
            self._keep_example(sample, activity)
        else:
            if thread.follower:
                thread.follower.finish(now_ns)
            if helper:
                wanted = bool(activity) and sample.state in (State.RUNNING, State.SOCKET)
            else:  # the tracer measures running exactly, and a worker between fetches is of no interest
                wanted = sample.state != State.RUNNING and (thorough or not (traced and traced.is_worker))
            if not wanted:
                return sample.state
        if sample.state != State.SOCKET:
            thread.interesting_until_ns = now_ns + _INTERESTING_FOR_NS
        # Helpers share their rows. Otherwise a job that starts a child for each item would flood the table.
        tid = 0 if helper else thread.own_tid
        sums = self._sums[owner, tid, sample.target, activity, helper, sample.state]
        sums[0] += gap_ns / 1e9
        sums[1] += gap_ns / 1e9 * sample.size_bytes
        sums[2] += written
        sums[3] += reads
        return sample.state

    def _own_tid(self, thread: _SampledThread, traced: TracedProcess | None) -> int:
        """The thread's id in its own PID namespace, which differs from the host's inside a container."""
        thread.own_tid = thread.tid
        if traced and traced.own_pid != traced.pid:
            found = re.search(r"^NSpid:.*\s(\d+)$", read_optional(f"{thread.folder}/status"), re.M)
            thread.own_tid = int(found[1]) if found else thread.tid
        return thread.own_tid

    def _forget(self, thread: _SampledThread, now_ns: int) -> None:
        self._threads.pop(thread.tid, None)
        if thread.follower:
            thread.follower.finish(now_ns)
            thread.follower = None

    def _keep_example(self, sample: ThreadSample, activity: int) -> None:
        key = (sample.target, sample.state, activity)
        self._examples[key] += 1
        # Spaced out, so that the last one is typical of the job and not of its imports.
        count = self._examples[key]
        if count in (1, 30, 300, 3000):
            self._writer.note("path", target=sample.target, state=sample.state, activity=activity, path=sample.path)

    def _note_limit(self, text: str) -> None:
        if text not in self._limits:
            self._limits.add(text)
            self._writer.note("limit", text=text)
