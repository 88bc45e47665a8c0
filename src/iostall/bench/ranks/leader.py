"""The leader runs beside rank 0. It gathers the ranks, gives the orders, and holds every rank's part of the recording.

leader ─┬─ copier
        ├─ rank 0 ─┬─ cleanup
        │          ├─ training
        │          └─ storage clients
        └╌ the other ranks, over TCP; or children too, where no launcher started them
"""

import base64
import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from iostall.bench.ranks.context import HEARTBEAT_SECONDS, Interrupts, Setup
from iostall.bench.ranks.joining import Rank, assign_nodes, check_hello
from iostall.bench.ranks.member import Member, describe_rank
from iostall.bench.ranks.placement import configure_connection, listen_for_ranks
from iostall.errors import IostallError
from iostall.recorder.copier import Copier
from iostall.recorder.spool import Spool
from iostall.recording.reader import Part
from iostall.recording.writer import PartWriter
from iostall.system import children
from iostall.system.channel import Channel, Message, StoppedError, error_from_message, readable
from iostall.system.child_task import STOP_SIGNALS, ChildTask
from iostall.system.deadline import call_in_child, no_answer_error
from iostall.system.durable import write_atomically
from iostall.units import format_duration, format_ranges


class RankGroup:
    """Use it in a ``with`` block. The other ranks wait until that ends, and then exit with ``exit_code``."""

    def __init__(self, setup: Setup, output: Path) -> None:
        self.setup = setup
        self.output = output
        self.ranks: list[Rank] = []
        self.exit_code = 0
        self.deadline: float | None = None
        self._run = os.urandom(6).hex()
        self._order = 0
        self._last_heartbeat_at = 0.0
        self._finished = False
        self._copier: Copier | None = None
        self._check_signals: Callable[[], None] = lambda: None

    def __enter__(self) -> "RankGroup":
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            self._spool = Spool.create(None, {**describe_rank(self.setup), "bench": self._run})
        except OSError as error:
            raise IostallError(f"there is no room for the recording in a temporary folder: {error}") from error
        try:
            self._gather()
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self.finish(in_haste=True)
        if self._copier:
            self.save()
        else:
            self._spool.remove()
        exit_code = getattr(error, "exit_code", 2) if error else self.exit_code
        for rank in self.ranks:
            rank.channel.send({"exit": exit_code})
            rank.channel.close()

    @property
    def nodes(self) -> list[list[Rank]]:
        nodes: dict[int, list[Rank]] = {}
        for rank in self.ranks:
            nodes.setdefault(rank.node, []).append(rank)
        return list(nodes.values())

    def settle_in(self) -> None:
        """Every rank makes its scratch folder."""
        tasks = []
        for rank in self.ranks:
            position = {"node": rank.node, "local_rank": rank.local_rank, "local_ranks": rank.local_ranks}
            tasks.append((rank, {"run": self._run, **position}))
        answers = self.ask_each("settle_in", tasks)
        for rank, answer in zip(self.ranks, answers, strict=True):
            rank.about = answer

    def start_recording(self, refuse: str | None = None) -> None:
        """Start copying to the output. Nothing is written there earlier, so a refused run leaves nothing behind.

        ``refuse`` names a file that the run will write there, and so must not be there yet.
        """
        call_in_child(partial(_make_output, self.output, refuse), self.output, self.setup.timeout_seconds)
        self.note("bench", kind=self.setup.kind, path=self.ranks[0].about["path"], own_command=bool(self.setup.command))
        recording, self._recording_open = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the copier keeps them blocked
        self._copier = Copier(self._spool, self.output, recording, children.warn)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def note(self, record_type: str, /, **fields: object) -> None:
        self._spool.writer.note(record_type, **fields)
        self._flush(self._spool.writer)

    def parts(self) -> list[Part]:
        return [Part(rank.writer.path) for rank in self.ranks]

    def ask(self, order: str, ranks: Iterable[Rank] | None = None, /, **arguments: object) -> list[Message]:
        return self.ask_each(order, [(rank, arguments) for rank in (self.ranks if ranks is None else ranks)])

    def ask_each(self, order: str, tasks: list[tuple[Rank, Message]]) -> list[Message]:
        """The ranks' answers. Each rank enforces its own timeouts, so the leader only detects silent ranks."""
        answers = self._send(order, tasks)
        while len(answers) < len(tasks):
            self._watch(answers, 0.1)
        return [answers[rank.number] for rank, _ in tasks]

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._watch({}, min(0.1, left))

    def finish(self, *, in_haste: bool) -> None:
        """Stop all load, remove the scratch folders, and collect the last records of the ranks that are alive."""
        if self._finished:
            return
        self._finished = True
        answers = self._send("finish", [(rank, {"in_haste": in_haste}) for rank in self.ranks])
        while waiting := [rank for rank in self.ranks if rank.number not in answers and self._is_alive(rank)]:
            with contextlib.suppress(IostallError):
                for _ in self._receive(answers, 0.1, waiting):
                    pass
        problems = [answer["left"] for answer in answers.values() if answer]
        if problems:
            children.warn(problems[0])

    def save(self) -> Path:
        """Finish the recording and return its folder, which is the spool if the output could not be written.

        ``parts`` cannot be used afterwards.
        """
        if self._copier and self._recording_open >= 0:
            os.close(self._recording_open)
            self._recording_open = -1
            self._spool.remove_socket()
            self.output = self._copier.finish().parent
        return self.output

    def leave_file(self, name: str, text: str) -> None:
        """Write a file beside the saved recording. If that fails, print its text to standard error."""

        def write() -> Message:
            write_atomically(self.output / name, text.encode())
            return {}

        try:
            call_in_child(write, self.output, self.setup.timeout_seconds)
        except StoppedError as error:
            children.warn(f"cannot write {self.output / name}: {error}. Its text follows")
            os.write(2, text.encode())

    def _gather(self) -> None:
        placement = self.setup.placement
        local_count = 1 if placement.launched else placement.ranks
        joining = [self._start_local(rank) for rank in range(local_count)]
        deadline = time.monotonic() + self.setup.start_timeout_seconds
        with contextlib.ExitStack() as stack:
            listener = None
            if placement.launched:
                listener = stack.enter_context(listen_for_ranks(placement, self.setup.start_timeout_seconds))
            self._check_signals = Interrupts().check
            while len(self.ranks) < placement.ranks:
                self._check_signals()
                ready = readable([*joining, listener] if listener else joining, 0.1)
                if listener and listener.fileno() in ready:
                    joining.append(Channel(configure_connection(listener.accept()[0], self.setup.timeout_seconds)))
                for channel in [channel for channel in joining if channel.fileno() in ready]:
                    messages = channel.receive()
                    if messages or not channel.is_open:
                        joining.remove(channel)
                        self._admit(channel, messages[0] if messages else {})
                self._watch({}, 0)
                if time.monotonic() > deadline:
                    absent = sorted(set(range(placement.ranks)) - {rank.number for rank in self.ranks})
                    raise StoppedError(
                        f"rank {format_ranges(absent)} of {placement.ranks} did not join within "
                        f"{format_duration(self.setup.start_timeout_seconds)} (safety.start_timeout)"
                    )
        self.ranks.sort(key=lambda rank: rank.number)
        assign_nodes(self.ranks)

    def _start_local(self, rank: int) -> Channel:
        def serve(channel: Channel) -> Message:
            Member(self.setup, channel, rank, lambda: None).serve()
            return {}

        channel = ChildTask("iostall-rank", serve, outlives_parent=True).channel
        configure_connection(channel.connection, self.setup.timeout_seconds)
        return channel

    def _admit(self, channel: Channel, hello: Message) -> None:
        if "fault" in hello:
            raise error_from_message(hello)
        if "hello" not in hello:  # a port scanner, or a health check
            channel.close()
            return
        check_hello(hello, self.setup, self.ranks)
        number = hello["rank"]
        manifest = {**hello["manifest"], "bench": self._run}
        writer = PartWriter.create(self._spool.folder, manifest) if number else self._spool.writer
        self.ranks.append(Rank(number, channel, manifest, writer))

    def _send(self, order: str, tasks: list[tuple[Rank, Message]]) -> dict[int, Message]:
        self._order += 1
        for rank, arguments in tasks:
            rank.channel.send({"id": self._order, "order": order, "arguments": arguments})
        return {}

    def _watch(self, answers: dict[int, Message], seconds: float) -> None:
        faults = list(self._receive(answers, seconds, self.ranks))
        self._check_signals()
        # Report a dead rank first, because it makes the other ranks' training fail.
        for rank in self.ranks:
            if not self._is_alive(rank):
                if rank.channel.is_open:
                    raise no_answer_error(rank, self.setup.timeout_seconds)
                raise StoppedError(f"{rank} has died")
        if faults:
            raise faults[0]
        if self.deadline and time.monotonic() > self.deadline:
            raise StoppedError("the time limit was reached (run.time_limit)", "time_limit")
        if self._copier:
            self._copier.check()

    def _receive(self, answers: dict[int, Message], seconds: float, ranks: list[Rank]) -> Iterator[IostallError]:
        if time.monotonic() - self._last_heartbeat_at > HEARTBEAT_SECONDS:
            self._last_heartbeat_at = time.monotonic()
            for rank in self.ranks:
                rank.channel.send({})
        ready = readable([rank.channel for rank in ranks], seconds)
        for rank in [rank for rank in ranks if rank.channel.fileno() in ready]:
            rank.last_message_at = time.monotonic()
            for message in rank.channel.receive():
                if message.get("reply") == self._order:
                    answers[rank.number] = message["result"]
                if "fault" in message:
                    yield error_from_message(message, f"{rank}: " if len(self.ranks) > 1 else "")
                for name, data in message.get("files", {}).items():
                    rank.writer.put(name, base64.b64decode(data))
            self._flush(rank.writer)

    def _is_alive(self, rank: Rank) -> bool:
        recently = time.monotonic() - rank.last_message_at <= self.setup.timeout_seconds
        return rank.channel.is_open and (recently or bool(readable([rank.channel], 0)))

    def _flush(self, writer: PartWriter) -> None:
        try:
            writer.flush()
        except OSError as error:
            raise IostallError(f"cannot write the recording to {self._spool.folder}: {error.strerror}") from error


def _make_output(output: Path, refuse: str | None) -> Message:
    if refuse and os.path.lexists(output / refuse):
        raise IostallError(f"{output / refuse} exists and would be overwritten; give another folder with -o")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise IostallError(f"cannot make the output folder {output}: {error.strerror}") from None
    if not os.access(output, os.W_OK | os.X_OK):
        raise IostallError(f"the output folder {output} is not writable")
    return {}
