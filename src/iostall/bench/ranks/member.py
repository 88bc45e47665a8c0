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
from iostall.bench.ranks.context import Interrupts, OverruledError, RankContext, Setup
from iostall.bench.ranks.placement import listen, reach_leader, tune
from iostall.bench.training.driver import Training
from iostall.collect.host.sampler import HostSampler, host_sources
from iostall.errors import IostallError
from iostall.recorder.manifest import describe_run
from iostall.system.channel import Channel, Message, StoppedError, as_fault
from iostall.system.topology import describe_topology

_PROC, _SYS = Path("/proc"), Path("/sys")
_SAMPLE_SECONDS = 0.25
_HASTE_SECONDS = 5.0  # after a failure the storage may hang, and its timeout has been waited out once


def follow(setup: Setup) -> int:
    """Serve as a rank that a launcher has started. Returns the leader's exit code."""
    connection = tune(reach_leader(setup.placement, setup.start_timeout_seconds), setup.timeout_seconds)
    code = Member(setup, Channel(connection), setup.placement.rank, Interrupts().check).serve()
    if code is None:
        raise StoppedError(f"rank {setup.placement.rank} has lost rank 0, and has stopped its load")
    return code


def describe_rank(setup: Setup) -> dict[str, Any]:
    return describe_run(
        ["iostall", setup.kind, setup.directory, *["--"] * bool(setup.command), *setup.command], os.environ
    )


class Member:
    def __init__(self, setup: Setup, leader: Channel, rank: int, check_signals: Callable[[], None]) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._manifest = describe_rank(setup)
        self._post = post = RankContext(setup, leader, rank, check_signals)
        self._loads, self._training = Loads(post), Training(post)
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
        orders += [*self._loads.orders(), *self._training.orders(), *ProbeOrders(post, self._loads).orders()]
        self._orders = {order.__name__: order for order in orders}

    def serve(self) -> int | None:
        """The leader's exit code, or None if it was lost."""
        post = self._post
        post.leader.send(
            {
                "hello": f"{post.setup.kind} {__version__}",
                "rank": post.rank,
                "ranks": post.setup.placement.ranks,
                "manifest": self._manifest,
            }
        )
        try:
            while post.orders or post.leader.is_open:
                try:
                    if not post.orders:
                        post.tick()
                    elif "exit" in (order := post.orders.pop(0)):
                        return int(order["exit"])
                    else:
                        result = self._orders[order["order"]](**order["arguments"])
                        post.leader.send({"reply": order["id"], "result": result or {}, "files": self._records()})
                except OverruledError:
                    pass
                except Exception as error:
                    post.stand_down()
                    post.log(f"stopped: {as_fault(error)['fault']}")
                    post.leader.send(as_fault(error))
            return None
        finally:
            post.orders.clear()
            self.finish(in_haste=True)

    def settle_in(self, run: str, node: int, local_rank: int, local_ranks: int) -> Message:
        post = self._post
        found = self._loads.make_scratch(run)
        topology = describe_topology(_PROC, _SYS, found["path"])
        post.writer.note(
            "member",
            rank=post.rank,
            node=node,
            host=self._manifest["host"],
            cpus=len(os.sched_getaffinity(0)),
            topology=topology,
        )
        post.writer.declare("ticks", (("time_ns", "i8"),))
        self._training.place(node, local_rank, local_ranks)
        if local_rank == 0:
            self._host = HostSampler(post.writer, host_sources(_PROC, _SYS, link_period_seconds=0))
            post.watchers.append(self._sample_now_and_then)
        return {**found, "topology": topology}

    def free_port(self) -> Message:
        with listen(self._post.setup.placement.listen_address, 0) as listener:
            return {"port": listener.getsockname()[1]}

    def begin(self, trial: int, name: str) -> None:
        post = self._post
        post.trial, post.trial_start_ns = trial, time.monotonic_ns()
        post.writer.note("mark", trial=trial, start_ns=post.trial_start_ns)
        post.log(f"trial {trial} begins: {name}")
        self._sample()
        self._training.begin_trial()

    def end(self) -> None:
        self._sample()
        self._loads.stop()
        self._training.end_trial()
        self._sample()
        self._post.trial = 0

    def finish(self, in_haste: bool = False) -> Message:
        """Says what could not be removed."""
        post = self._post
        if self._finished:
            return {}
        self._finished = True
        post.stand_down()
        self._training.close()
        if self._host:
            self._host.close()
        post.writer.note("end", exit_code=0)
        post.janitor.sweep()
        deadline = time.monotonic() + (_HASTE_SECONDS if in_haste else post.setup.timeout_seconds)
        try:
            while not post.janitor.has_swept(0.2):
                post.leader.send({})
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

    def _sample_now_and_then(self) -> None:
        if self._post.trial and time.monotonic() - self._sampled >= _SAMPLE_SECONDS:
            self._sample()

    def _sample(self) -> None:
        self._sampled = time.monotonic()
        if self._host:
            self._host.sample()
            self._post.writer.add("ticks", time.monotonic_ns())

    def _records(self) -> dict[str, str]:
        """Held back during a trial, whose network they would disturb."""
        files = {} if self._post.trial else self._post.writer.take()
        return {name: base64.b64encode(b"".join(pieces)).decode() for name, pieces in files.items()}
