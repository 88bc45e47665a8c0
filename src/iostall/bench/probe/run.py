"""A probe from start to end, as the leader sees it. Only rank 0 loads the storage."""

import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from iostall.bench import requests
from iostall.bench.config import Dataset, build_config
from iostall.bench.load.client import aligned
from iostall.bench.load.scratch import DEFAULT_SIZE_FRACTION, check_space
from iostall.bench.probe.evaluation import evaluate_probe
from iostall.bench.probe.fio_jobs import FILES
from iostall.bench.probe.result import Job, Point, Probe
from iostall.bench.ranks.leader import RankGroup
from iostall.bench.recorded import Recorded, member
from iostall.bench.workload import derive_workload
from iostall.errors import IostallError, NotMeasurableError
from iostall.formats.settings import as_table
from iostall.recording import schema
from iostall.system.channel import Message, StoppedError
from iostall.units import plural, spell_size

JOB_FILE = "probe.fio"
_LARGEST_DEFAULT_BYTES = 4 << 30
_PREPARING_SECONDS = 6.0
_LONGEST_LATENCY_SECONDS = 1.0  # at which a deeper queue would only burden the storage
_MAX_CLIENTS = 32


@dataclass(frozen=True, kw_only=True)
class Sweep:
    request_sizes: list[int]
    depths: list[int]
    seconds: float  # of each point
    size_bytes: int | None
    write: bool
    engine: str
    interface: str | None
    job: Job | None

    def __post_init__(self) -> None:
        if self.engine == "fio" and not shutil.which("fio"):
            raise IostallError("--engine fio needs fio on the PATH; install it, or leave the option out")


def job_like(recording: Path) -> Job:
    table = derive_workload(recording).table
    if not table["dataset"]:
        raise NotMeasurableError(f"{recording} shows no reads of a dataset to probe like")
    dataset = build_config([(str(recording), table)]).dataset
    return Job(dataset.request_bytes, dataset.clients * dataset.queue_depth, dataset.rank_bytes_per_second)


def run_probe(
    rank_group: RankGroup, sweep: Sweep, progress: Callable[[str], None]
) -> tuple[Probe, StoppedError | None]:
    """Returns the result, and the error that stopped the probe early, if any."""
    rank_group.settle_in()
    check_space(rank_group.setup.directory, sweep.size_bytes or 0, rank_group.ranks[0].about["free_bytes"], 1)
    prober = _Prober(rank_group, sweep, progress)
    stop = None
    rank_group.start_recording(refuse=JOB_FILE)
    try:
        prober.run()
    except StoppedError as error:
        stop = error
        rank_group.note("stopped", reason=str(error), cause=error.cause)
    progress("cleaning up")
    rank_group.finish(in_haste=stop is not None)
    result = evaluate_probe(Recorded(rank_group.parts()))
    output = rank_group.save()
    if result.points:
        rank_group.leave_file(JOB_FILE, result.fio_job)
    return replace(result, recording=str(output)), stop


class _Prober:
    def __init__(self, rank_group: RankGroup, sweep: Sweep, progress: Callable[[str], None]) -> None:
        self._rank_group = rank_group
        self._sweep = sweep
        self._progress = progress
        self._first = rank_group.ranks[:1]
        self._leaders = [node[0] for node in rank_group.nodes]
        self._direct: bool = rank_group.ranks[0].about["direct"]
        self._trial = 0
        several = len(self._leaders) > 1
        self._addresses = rank_group.ask("own_address", self._leaders, interface=sweep.interface) if several else []

    def run(self) -> None:
        sweep = self._sweep
        job = self._sweep.job
        self._note("sweep", engine=sweep.engine, direct=self._direct, seconds=sweep.seconds)
        if job:
            self._note("job", **asdict(job))
        if self._addresses:
            self._measure_network()
        smallest_file = self._prepare()
        sizes = sorted({aligned(size) for size in sweep.request_sizes} | ({job.request_bytes} if job else set()))
        operations = ["read", "write"] if sweep.write else ["read"]
        for operation in operations:
            for size in sizes:
                if size > smallest_file:
                    self._rank_group.note(
                        "caveat", text=f"{spell_size(size)} {operation}s need larger files; raise --size"
                    )
                else:
                    own = {job.depth} if job and size == job.request_bytes else set()
                    self._sweep_depths(operation, size, sorted({*sweep.depths, *own}))
        if found := self._rank_group.ask("measure_gpu", self._first)[0]:
            self._note("gpu", **found)

    def _measure_network(self) -> None:
        """Each node sends to the next. No node is in two tests at once."""
        rank_group = self._rank_group
        leaders = self._leaders
        token = os.urandom(8).hex()
        self._progress(f"the network between {plural(len(leaders), 'node')}")
        ports = rank_group.ask("free_port", leaders)
        endpoints = [{**address, **port} for address, port in zip(self._addresses, ports, strict=True)]
        servers = [(rank, {**port, "token": token}) for rank, port in zip(leaders, ports, strict=True)]
        rank_group.ask_each("serve_peers", servers)
        even = len(leaders) - len(leaders) % 2
        for senders in (range(0, even, 2), range(1, even, 2), range(even, len(leaders))):
            pairs = [(sender, (sender + 1) % len(leaders)) for sender in senders]
            arguments = {"token": token, "seconds": 2 * self._sweep.seconds}
            tasks = [(leaders[sender], {**endpoints[receiver], **arguments}) for sender, receiver in pairs]
            answers = rank_group.ask_each("measure_link", tasks)
            for pair, answer in zip(pairs, answers, strict=True):
                source, destination = (leaders[node].manifest["host"] for node in pair)
                self._note("link", source=source, destination=destination, **answer)

    def _prepare(self) -> int:
        """Write the files to read. Returns the size of the smallest."""
        self._progress("writing the files to read")
        asked = self._sweep.size_bytes
        free = self._rank_group.ranks[0].about["free_bytes"]
        size = asked or min(_LARGEST_DEFAULT_BYTES, DEFAULT_SIZE_FRACTION * (free or float("inf")))
        file_bytes = aligned(size / FILES)
        found = self._rank_group.ask(
            "prepare",
            self._first,
            dataset=as_table(Dataset(file_sizes=((file_bytes, 1.0),))),
            size_bytes=FILES * file_bytes,
            limits=_limits(None if asked else _PREPARING_SECONDS),
        )[0]
        if found["files"] < FILES:
            raise StoppedError("the storage is too slow to size the files by time; set --size")
        self._note("files", working_set_bytes=found["bytes"])
        return int(found["smallest_bytes"])

    def _sweep_depths(self, operation: str, size: int, depths: list[int]) -> None:
        self._progress(f"{spell_size(size)} {operation}s at {plural(len(depths), 'depth')}")
        for depth in depths:
            self._trial += 1
            self._rank_group.ask(
                "begin", self._first, trial=self._trial, name=f"{spell_size(size)} {operation}s, depth {depth}"
            )
            if self._sweep.engine == "fio":
                point = self._by_fio(operation, size, depth)
            else:
                point = self._by_clients(operation, size, depth)
            self._note("point", **asdict(point))
            if (point.p50_seconds or 0) > _LONGEST_LATENCY_SECONDS:
                break

    def _by_fio(self, operation: str, size: int, depth: int) -> Point:
        arguments = {"request_bytes": size, "depth": depth, "seconds": self._sweep.seconds, "direct": self._direct}
        found = self._rank_group.ask("run_fio", self._first, operation=operation, **arguments)[0]
        self._rank_group.ask("end", self._first)
        figures = {key: found[key] for key in ("bytes_per_second", "iops", "p50_seconds", "p99_seconds")}
        return Point(operation, size, depth, **figures, cached_fraction=None, engine_limited=False)

    def _by_clients(self, operation: str, size: int, depth: int) -> Point:
        rank_group = self._rank_group
        cpus = len(os.sched_getaffinity(0))
        clients = max(count for count in range(1, min(cpus, _MAX_CLIENTS) + 1) if not depth % count)
        shape = Dataset(
            clients=clients,
            queue_depth=depth // clients,
            request_bytes=size,
            pattern="random",
            write_share=1.0 if operation == "write" else 0.0,
        )
        rank_group.ask("set_cache", self._first, dataset=as_table(shape), limits=_limits(None))
        rank_group.ask("start_reads", self._first, dataset=as_table(shape), limits=_limits(self._sweep.seconds))
        rank_group.ask("await_loads", self._first)
        rank_group.ask("end", self._first)
        part = rank_group.parts()[0]
        load = part.records("load")[-1]
        rows = part.rows("load", columns=schema.LOAD)
        rows = rows[rows["trial"] == self._trial]
        if not len(rows):
            raise StoppedError("no request was made in the time of one point; raise --time")
        histogram = requests.Requests.of(np.zeros(len(rows), np.int64), rows).histogram
        return Point(
            operation=operation,
            request_bytes=size,
            depth=depth,
            bytes_per_second=float(rows["bytes"].sum()) / load["seconds"],
            iops=float(rows["count"].sum()) / load["seconds"],
            p50_seconds=requests.latency_seconds(histogram, 0.5),
            p99_seconds=requests.latency_seconds(histogram, 0.99),
            cached_fraction=requests.cached_fraction([(load, member(part)["topology"])]) if load["bytes"] else None,
            engine_limited=requests.is_engine_limited([load], cpus),
        )

    def _note(self, section: str, **result: object) -> None:
        self._rank_group.note("probe", section=section, result=result)


def _limits(seconds: float | None) -> Message:
    return {"seconds": seconds, "bytes_per_second": None, "requests_per_second": None, "abort_seconds": None}
