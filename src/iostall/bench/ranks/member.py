"""One rank. It carries out the leader's orders and records them, but never touches the storage itself."""

import base64
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from iostall import __version__
from iostall.bench.load.loads import Loads
from iostall.bench.probe.orders import ProbeOrders
from iostall.bench.ranks.context import Interrupts, OrderSupersededError, RankContext, Setup
from iostall.bench.ranks.placement import configure_connection, connect_to_leader, listen
from iostall.bench.training.driver import Training
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.errors import IostallError
from iostall.recorder.manifest import describe_run
from iostall.system.channel import Channel, Message, StoppedError, error_to_message
from iostall.system.topology import describe_topology

_PROC = Path("/proc")
_SYS = Path("/sys")
_SAMPLE_SECONDS = 0.25
_CLEANUP_AFTER_FAILURE_SECONDS = 5.0  # the storage may hang, and the rank has already waited for one timeout


def follow(setup: Setup) -> int:
    """Serve as a rank that a launcher has started. Returns the leader's exit code."""
    connection = configure_connection(
        connect_to_leader(setup.placement, setup.start_timeout_seconds), setup.timeout_seconds
    )
    code = Member(setup, Channel(connection), setup.placement.rank, Interrupts().check).serve()
    if code is None:
        raise StoppedError(f"rank {setup.placement.rank} has lost rank 0, and has stopped its load")
    return code


def describe_rank(setup: Setup) -> dict[str, Any]:
    command = ["iostall", setup.kind, setup.directory]
    if setup.command:
        command += ["--", *setup.command]
    return describe_run(command, os.environ)


class Member:
    def __init__(self, setup: Setup, leader: Channel, rank: int, check_signals: Callable[[], None]) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._manifest = describe_rank(setup)
        context = RankContext(setup, leader, rank, check_signals)
        self._context = context
        self._loads = Loads(context)
        self._training = Training(context)
        self._host: HostSampler | None = None
        self._sampled = 0.0
        self._finished = False
        orders: list[Callable[..., Message | None]] = [
            self.settle_in,
            self.free_port,
            self.begin,
            self.end,
            self.finish,
        ]
        orders += [*self._loads.orders(), *self._training.orders(), *ProbeOrders(context, self._loads).orders()]
        self._orders = {order.__name__: order for order in orders}

    def serve(self) -> int | None:
        """Carry out orders until told to exit. Returns the leader's exit code, or None if the leader was lost."""
        context = self._context
        context.leader.send(
            {
                "hello": f"{context.setup.kind} {__version__}",
                "rank": context.rank,
                "ranks": context.setup.placement.ranks,
                "manifest": self._manifest,
            }
        )
        try:
            while context.orders or context.leader.is_open:
                try:
                    if not context.orders:
                        context.tick()
                        continue
                    order = context.orders.pop(0)
                    if "exit" in order:
                        return int(order["exit"])
                    result = self._orders[order["order"]](**order["arguments"])
                    context.leader.send({"reply": order["id"], "result": result or {}, "files": self._records()})
                except OrderSupersededError:
                    pass
                except Exception as error:
                    context.stop_load()
                    context.log(f"stopped: {error_to_message(error)['fault']}")
                    context.leader.send(error_to_message(error))
            return None
        finally:
            context.orders.clear()
            self.finish(in_haste=True)

    def settle_in(self, run: str, node: int, local_rank: int, local_ranks: int) -> Message:
        context = self._context
        found = self._loads.make_scratch(run)
        topology = describe_topology(_PROC, _SYS, found["path"])
        context.writer.note(
            "member",
            rank=context.rank,
            node=node,
            host=self._manifest["host"],
            cpus=len(os.sched_getaffinity(0)),
            topology=topology,
        )
        context.writer.declare("ticks", (("time_ns", "i8"),))
        self._training.place(node, local_rank, local_ranks)
        if local_rank == 0:
            self._host = HostSampler(context.writer, host_sources(_PROC, _SYS, link_period_seconds=0))
            context.watchers.append(self._sample_if_due)
        return {**found, "topology": topology}

    def free_port(self) -> Message:
        with listen(self._context.setup.placement.listen_address, 0) as listener:
            return {"port": listener.getsockname()[1]}

    def begin(self, trial: int, name: str) -> None:
        context = self._context
        context.trial = trial
        context.trial_start_ns = time.monotonic_ns()
        context.writer.note("mark", trial=trial, start_ns=context.trial_start_ns)
        context.log(f"trial {trial} begins: {name}")
        self._sample()
        self._training.begin_trial()

    def end(self) -> None:
        self._sample()
        self._loads.stop()
        self._training.end_trial()
        self._sample()
        self._context.trial = 0

    def finish(self, in_haste: bool = False) -> Message:
        """Stop the load and clean up. The answer's ``left`` says what could not be removed."""
        context = self._context
        if self._finished:
            return {}
        self._finished = True
        context.stop_load()
        self._training.close()
        if self._host:
            self._host.close()
        context.writer.note("end", exit_code=0)
        context.cleanup.sweep()
        deadline = time.monotonic() + (_CLEANUP_AFTER_FAILURE_SECONDS if in_haste else context.setup.timeout_seconds)
        try:
            while not context.cleanup.has_swept(0.2):
                context.leader.send({})
                if time.monotonic() > deadline:
                    return {
                        "left": (
                            f"{self._loads.folder} is not removed yet; a background process does that when the "
                            "storage answers"
                        )
                    }
        except IostallError as error:
            return {"left": f"{self._loads.folder} could not be removed: {error}"}
        return {}

    def _sample_if_due(self) -> None:
        if self._context.trial and time.monotonic() - self._sampled >= _SAMPLE_SECONDS:
            self._sample()

    def _sample(self) -> None:
        self._sampled = time.monotonic()
        if self._host:
            self._host.sample()
            self._context.writer.add("ticks", time.monotonic_ns())

    def _records(self) -> dict[str, str]:
        """The new records for the leader. They are held back during a trial, because they would add traffic."""
        files = {} if self._context.trial else self._context.writer.take()
        return {name: base64.b64encode(b"".join(pieces)).decode() for name, pieces in files.items()}
