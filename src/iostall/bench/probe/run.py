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
from iostall.bench.load.scratch import USABLE_UNASKED, check_space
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
_LARGEST_UNASKED_BYTES, _PREPARING_SECONDS = 4 << 30, 6.0
_LONGEST_LATENCY_SECONDS = 1.0  # at which a deeper queue would only burden the storage
_MOST_CLIENTS = 32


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


def run_probe(crew: RankGroup, sweep: Sweep, progress: Callable[[str], None]) -> tuple[Probe, StoppedError | None]:
    """Also what cut it short, if anything did."""
    crew.settle_in()
    check_space(crew.setup.directory, sweep.size_bytes or 0, crew.ranks[0].about["free_bytes"], 1)
    prober, stop = _Prober(crew, sweep, progress), None
    crew.start_recording(refuse=JOB_FILE)
    try:
        prober.run()
    except StoppedError as error:
        stop = error
        crew.note("stopped", reason=str(error), cause=error.cause)
    progress("cleaning up")
    crew.finish(in_haste=stop is not None)
    result = evaluate_probe(Recorded(crew.parts()))
    output = crew.save()
    if result.points:
        crew.leave_file(JOB_FILE, result.fio_job)
    return replace(result, recording=str(output)), stop


class _Prober:
    def __init__(self, crew: RankGroup, sweep: Sweep, progress: Callable[[str], None]) -> None:
        self._crew, self._sweep, self._progress = crew, sweep, progress
        self._first, self._leaders = crew.ranks[:1], [node[0] for node in crew.nodes]
        self._direct: bool = crew.ranks[0].about["direct"]
        self._trial = 0
        several = len(self._leaders) > 1
        self._places = crew.ask("own_address", self._leaders, interface=sweep.interface) if several else []

    def run(self) -> None:
        sweep, job = self._sweep, self._sweep.job
        self._note("sweep", engine=sweep.engine, direct=self._direct, seconds=sweep.seconds)
        if job:
            self._note("job", **asdict(job))
        if self._places:
            self._measure_network()
        smallest_file = self._prepare()
        sizes = sorted({aligned(size) for size in sweep.request_sizes} | ({job.request_bytes} if job else set()))
        for operation in ("read", "write")[: 1 + sweep.write]:
            for size in sizes:
                if size > smallest_file:
                    self._crew.note("caveat", text=f"{spell_size(size)} {operation}s need larger files; raise --size")
                else:
                    own = {job.depth} if job and size == job.request_bytes else set()
                    self._deepen(operation, size, sorted({*sweep.depths, *own}))
        if found := self._crew.ask("measure_gpu", self._first)[0]:
            self._note("gpu", **found)

    def _measure_network(self) -> None:
        """Each node sends to the next. No node is in two tests at once."""
        crew, leaders, token = self._crew, self._leaders, os.urandom(8).hex()
        self._progress(f"the network between {plural(len(leaders), 'node')}")
        places = [{**one, **port} for one, port in zip(self._places, crew.ask("free_port", leaders), strict=True)]
        crew.ask_each(
            "serve_peers", [(r, {"port": p["port"], "token": token}) for r, p in zip(leaders, places, strict=True)]
        )
        even = len(leaders) - len(leaders) % 2
        for senders in (range(0, even, 2), range(1, even, 2), range(even, len(leaders))):
            pairs = [(sender, (sender + 1) % len(leaders)) for sender in senders]
            terms = {"token": token, "seconds": 2 * self._sweep.seconds}
            answers = crew.ask_each(
                "measure_link", [(leaders[one], {**places[other], **terms}) for one, other in pairs]
            )
            for pair, answer in zip(pairs, answers, strict=True):
                source, destination = (leaders[node].manifest["host"] for node in pair)
                self._note("link", source=source, destination=destination, **answer)

    def _prepare(self) -> int:
        """The size of the smallest file."""
        self._progress("writing the files to read")
        asked, free = self._sweep.size_bytes, self._crew.ranks[0].about["free_bytes"]
        size = asked or min(_LARGEST_UNASKED_BYTES, USABLE_UNASKED * (free or float("inf")))
        file_bytes = aligned(size / FILES)
        found = self._crew.ask(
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

    def _deepen(self, operation: str, size: int, depths: list[int]) -> None:
        self._progress(f"{spell_size(size)} {operation}s at {plural(len(depths), 'depth')}")
        for depth in depths:
            self._trial += 1
            self._crew.ask(
                "begin", self._first, trial=self._trial, name=f"{spell_size(size)} {operation}s, depth {depth}"
            )
            point = (self._by_fio if self._sweep.engine == "fio" else self._by_clients)(operation, size, depth)
            self._note("point", **asdict(point))
            if (point.p50_seconds or 0) > _LONGEST_LATENCY_SECONDS:
                break

    def _by_fio(self, operation: str, size: int, depth: int) -> Point:
        terms = {"request_bytes": size, "depth": depth, "seconds": self._sweep.seconds, "direct": self._direct}
        found = self._crew.ask("run_fio", self._first, operation=operation, **terms)[0]
        self._crew.ask("end", self._first)
        figures = {key: found[key] for key in ("bytes_per_second", "iops", "p50_seconds", "p99_seconds")}
        return Point(operation, size, depth, **figures, cached_fraction=None, engine_limited=False)

    def _by_clients(self, operation: str, size: int, depth: int) -> Point:
        crew, cpus = self._crew, len(os.sched_getaffinity(0))
        clients = max(count for count in range(1, min(cpus, _MOST_CLIENTS) + 1) if not depth % count)
        shape = Dataset(
            clients=clients,
            queue_depth=depth // clients,
            request_bytes=size,
            pattern="random",
            write_share=float(operation == "write"),
        )
        crew.ask("set_cache", self._first, dataset=as_table(shape), limits=_limits(None))
        crew.ask("start_reads", self._first, dataset=as_table(shape), limits=_limits(self._sweep.seconds))
        crew.ask("await_loads", self._first)
        crew.ask("end", self._first)
        part = crew.parts()[0]
        load, rows = part.records("load")[-1], part.rows("load", columns=schema.LOAD)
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
        self._crew.note("probe", section=section, result=result)


def _limits(seconds: float | None) -> Message:
    return {"seconds": seconds, "bytes_per_second": None, "requests_per_second": None, "abort_seconds": None}
