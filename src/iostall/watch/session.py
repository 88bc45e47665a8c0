"""One `iostall watch`, from its settings to its verdict."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from iostall.diagnose.report import Report
from iostall.errors import IostallError
from iostall.system.children import say
from iostall.watch.frames import Frame, Framer
from iostall.watch.metrics.server import MetricsServer
from iostall.watch.metrics.stalls import Stalls
from iostall.watch.recording import Recording
from iostall.watch.slurm import Step, find_job
from iostall.watch.targets import NodeTarget, ProcessTarget, Target
from iostall.watch.watcher import PROC, SYS, TICK_SECONDS, Watcher

Show = Callable[[str, list[Frame]], None]  # what is watched, and each host's latest frame
_SHORTEST_SECONDS = 1.0
_STALE_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class WatchSettings:
    pid: int | None = None
    job: str | None = None
    duration_seconds: float = math.inf
    output: Path | None = None
    listen: str | None = None
    wants_verdict: bool = False

    def __post_init__(self) -> None:
        if self.pid is not None and self.job is not None:
            raise IostallError("give --pid for a process on this node or --job for a Slurm job, not both")
        if self.job is not None and self.listen is not None:
            raise IostallError("--listen serves one node, so it does not go with --job; run it on each node")
        if self.duration_seconds < _SHORTEST_SECONDS:
            raise IostallError("--duration must be at least 1s")

    @property
    def records(self) -> bool:
        """Whether a recording is made. Without one nothing is written, so that a watch can run for weeks."""
        return self.wants_verdict or self.job is not None or bool(self.output) or math.isfinite(self.duration_seconds)


@dataclass(frozen=True)
class Outcome:
    report: Report | None = None  # None if nothing was recorded
    kept: Path | None = None  # the output folder, or the spool if it could not be copied there
    ended: str | None = None  # the name of the watched process, if the watch stopped because it ended


def run_watch(settings: WatchSettings, show: Show | None, stop: threading.Event) -> Outcome:
    """Watches until the time is up, the target has ended, or ``stop`` is set."""
    job = None if settings.job is None else find_job(settings.job)
    target = NodeTarget(PROC) if settings.pid is None else ProcessTarget(PROC, settings.pid)
    recording = Recording(settings.output) if settings.records else None
    try:
        if job and recording:
            _follow_job(Step(job, settings.duration_seconds), recording, show, stop)
        else:
            _follow_node(settings, target, recording, show, stop)
        report = recording.diagnose() if recording else None
    finally:
        kept = recording.close() if recording else None
    return Outcome(report, kept, target.name if target.has_ended() else None)


@contextlib.contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # A signal that is ignored, as under nohup, stays ignored.
    before = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    for number in before:
        # Set the event from another thread, since the interrupted thread may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _follow_node(
    settings: WatchSettings, target: Target, recording: Recording | None, show: Show | None, stop: threading.Event
) -> None:
    with contextlib.ExitStack() as stack:
        server = None
        if settings.listen is not None:
            server = stack.enter_context(contextlib.closing(MetricsServer(settings.listen, PROC, SYS)))
            say(f"serving {server.url}")
            if not (recording or show or settings.pid):
                server.start()
                stop.wait()
                return
        watcher = Watcher(target)
        framer = Framer(watcher.manifest)
        if recording:
            recording.add_part("", watcher.manifest)
        # A watched process gets those metrics of a traced job that need no tracer.
        stalls = Stalls(watcher.manifest, settings.pid, target.uid) if settings.pid else None
        if server:
            server.start()
        for tick in watcher.follow(settings.duration_seconds, stop):
            if recording:
                recording.append("", tick.files)
            if server and stalls:
                for name in sorted(tick.files):  # the journal comes before the threads
                    stalls.add(name, b"".join(tick.files[name]))
                server.exporter.show_watched(stalls.samples())
            if show:
                show(target.name, [framer.frame(tick)])


def _follow_job(step: Step, recording: Recording, show: Show | None, stop: threading.Event) -> None:
    latest: dict[str, tuple[float, Frame]] = {}
    next_show = 0.0
    for node, message in step.messages(stop):
        now = time.monotonic()
        if "manifest" in message:
            recording.add_part(node, message["manifest"])
        elif "files" in message:
            recording.append(node, {name: [text.encode("latin-1")] for name, text in message["files"].items()})
            latest[node] = now, Frame.from_plain(message["frame"])
            if not next_show:
                next_show = now + TICK_SECONDS / 2  # leaves time for the other nodes' first frames
        if show and 0 < next_show <= now:
            next_show = now + TICK_SECONDS * 0.9
            frames = [frame for received_at, frame in latest.values() if now - received_at < _STALE_SECONDS]
            show(f"Slurm job {step.job.id}, {len(frames)} of its {len(step.job.nodes)} nodes", frames)
    for text in step.gaps():
        recording.note_limit(text)
