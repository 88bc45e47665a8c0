"""A rank's storage orders. It starts the clients, and records what they counted."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from iostall.bench.config import Checkpoint, Dataset, Metadata
from iostall.bench.load import scratch
from iostall.bench.load.client import Client, ClientLimits, Worker, aligned
from iostall.bench.load.layout import Extent, divide, draw_sizes, even_sizes
from iostall.bench.load.reading import Reader
from iostall.bench.load.writing import Writer, churn_small_files
from iostall.bench.ranks.context import RankContext
from iostall.errors import IostallError
from iostall.formats import settings
from iostall.recording import schema
from iostall.recording.schema import Operation
from iostall.system.channel import Channel, Message
from iostall.system.child_task import ChildTask
from iostall.units import format_duration, format_size, plural

_PREPARING_CLIENTS = 2
_PREPARING_DEPTH = 4
_PREPARING_REQUEST_BYTES = 1 << 20
_LOAD_NAMES: dict[int, str] = {
    Operation.READ: "dataset",
    Operation.WRITE: "checkpoint",
    Operation.METADATA: "small files",
}
Routines = list[Callable[[Worker], None]]


class Loads:
    """``limits`` are this rank's ``seconds``, ``bytes_per_second``, ``requests_per_second`` and ``abort_seconds``."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.folder = context.setup.directory
        self.file_sizes: list[int] = []
        self._direct = False
        self._running: list[tuple[int, list[ChildTask]]] = []
        self._checkpoints = 0
        self._folders_to_discard: list[str] = []
        context.writer.declare("load", schema.LOAD)

    def orders(self) -> list[Callable[..., Message | None]]:
        return [
            self.count_ranks,
            self.prepare,
            self.set_cache,
            self.start_reads,
            self.start_metadata,
            self.await_loads,
            self.write_checkpoint,
            self.discard,
        ]

    def make_scratch(self, run: str) -> Message:
        context = self._context
        directory = os.path.abspath(self._context.setup.directory)
        if not re.fullmatch(r"[0-9a-f]{12}", run):
            raise IostallError(f"{run!r} is not the id of a run")
        self.folder = os.path.join(directory, scratch.PREFIX + run, f"rank-{context.rank}")
        context.cleanup.will_remove(os.path.dirname(self.folder), only_if_empty=True)
        context.cleanup.will_remove(self.folder)
        found = context.run(partial(scratch.make, directory, self.folder), directory)
        self._direct = found["direct"]
        return found

    def count_ranks(self) -> Message:
        """How many ranks' folders can be seen from here."""
        return self._context.run(lambda: {"ranks": len(os.listdir(os.path.dirname(self.folder)))}, self.folder)

    def prepare(self, dataset: Message, size_bytes: int, limits: Message) -> Message:
        """Writes the dataset, or as much of it as the limits allow."""
        sizes = draw_sizes(self._dataset(dataset).file_sizes, size_bytes)
        workers = min(len(sizes), _PREPARING_CLIENTS * _PREPARING_DEPTH)
        whole_files = [Extent(file, 0, size) for file, size in enumerate(sizes)]
        shares = [whole_files[worker::workers] for worker in range(workers)]
        results = self._write(f"{self.folder}/dataset", shares, _PREPARING_CLIENTS, _PREPARING_REQUEST_BYTES, limits)
        written = {file: size for result in results for file, size in result["sizes"]}
        self.file_sizes = [written.get(file, 0) for file in range(max(written, default=-1) + 1)]
        return {
            "bytes": sum(self.file_sizes),
            "files": len(written),
            "smallest_bytes": min(written.values(), default=0),
        }

    def set_cache(self, dataset: Message, limits: Message) -> None:
        shape = self._dataset(dataset)
        # Direct reads bypass the page cache, and cold sequential ones evict each file as they open it.
        if shape.cache == "warm" or (shape.cache == "cold" and shape.pattern == "random"):
            reader = Reader(f"{self.folder}/dataset", self.file_sizes, shape)
            routines: Routines = [partial(reader.set_cache, share) for share in self._shares(shape)]
            self._wait(self._start("iostall-read", routines, shape.clients, shape.request_bytes, limits))

    def start_reads(self, dataset: Message, limits: Message) -> None:
        shape = self._dataset(dataset)
        reader = Reader(f"{self.folder}/dataset", self.file_sizes, shape)
        shares = self._shares(shape)
        workers = shape.clients * shape.queue_depth
        routines: Routines
        if shape.pattern == "random":
            routines = [reader.read_at_random] * workers
        else:
            routines = [partial(reader.read_files, shares[worker % len(shares)]) for worker in range(workers)]
        tasks = self._start("iostall-read", routines, shape.clients, shape.request_bytes, limits)
        self._running.append((Operation.READ, tasks))

    def start_metadata(self, metadata: Message, limits: Message) -> None:
        shape = settings.apply(Metadata(), metadata, "the leader")
        folder = f"{self.folder}/metadata-{self._context.trial}"
        self._folders_to_discard.append(folder)
        routines: Routines = [
            partial(churn_small_files, folder, str(worker), shape.file_bytes)
            for worker in range(shape.clients * shape.queue_depth)
        ]
        tasks = self._start("iostall-files", routines, shape.clients, shape.file_bytes, limits)
        self._running.append((Operation.METADATA, tasks))

    def await_loads(self) -> None:
        while self._running:
            operation, tasks = self._running.pop()
            self._record(operation, self._wait(tasks))

    def stop(self) -> None:
        for _, tasks in self._running:
            for task in tasks:
                task.channel.send({"stop": True})
        self.await_loads()

    def write_checkpoint(self, checkpoint: Message, size_bytes: int, limits: Message) -> Message:
        shape = settings.apply(Checkpoint(), checkpoint, "the leader")
        self._checkpoints += 1
        folder = f"{self.folder}/checkpoint-{self._checkpoints}"
        self._folders_to_discard.append(folder)
        sizes = even_sizes(size_bytes, shape.clients * shape.files_per_client)
        request_bytes = aligned(shape.request_bytes)
        shares = list(filter(None, divide(sizes, shape.clients * shape.queue_depth, request_bytes)))
        written = self._record(Operation.WRITE, self._write(folder, shares, shape.clients, request_bytes, limits))
        return {**written, "complete": written["bytes"] == sum(sizes)}

    def discard(self) -> None:
        """Remove what the last trial wrote."""
        while self._folders_to_discard:
            folder = self._folders_to_discard.pop()
            self._context.run(partial(scratch.remove, folder), folder)

    def _dataset(self, table: Message) -> Dataset:
        shape = settings.apply(Dataset(), table, "the leader")
        return replace(shape, cache="cold") if shape.cache == "direct" and not self._direct else shape

    def _shares(self, shape: Dataset) -> list[list[Extent]]:
        shares = divide(self.file_sizes, shape.clients * shape.queue_depth, aligned(shape.request_bytes))
        return [share for share in shares if share]

    def _write(
        self, folder: str, shares: list[list[Extent]], clients: int, request_bytes: int, limits: Message
    ) -> list[Message]:
        writer = Writer(folder, request_bytes, self._direct)
        routines: Routines = [partial(writer.write, share) for share in shares]

        def written_sizes() -> Message:
            return {"sizes": list(writer.sizes.items())}

        return self._wait(self._start("iostall-write", routines, clients, request_bytes, limits, written_sizes))

    def _start(
        self,
        name: str,
        routines: Routines,
        clients: int,
        request_bytes: int,
        limits: Message,
        extra_result: Callable[[], Message] = dict,
    ) -> list[ChildTask]:
        """Deal the routines out to client processes, each with its share of the rate limits."""

        def work(own_routines: Routines, channel: Channel) -> Message:
            own_limits = dict(limits)
            for key in ("bytes_per_second", "requests_per_second"):
                if limits[key]:
                    own_limits[key] = limits[key] * len(own_routines) / len(routines)
            client_limits = ClientLimits(
                start_ns=self._context.trial_start_ns, timeout_seconds=self._context.setup.timeout_seconds, **own_limits
            )
            return {**Client(channel, client_limits).run(own_routines, request_bytes), **extra_result()}

        return [
            self._context.start(name, partial(work, routines[client::clients]))
            for client in range(min(clients, len(routines)))
        ]

    def _wait(self, tasks: list[ChildTask]) -> list[Message]:
        self._context.wait(lambda: all(task.result is not None for task in tasks))
        return [task.result or {} for task in tasks]

    def _record(self, operation: int, results: list[Message]) -> Message:
        context = self._context
        counts = Counter[tuple[int, int, int]]()
        sizes = Counter[tuple[int, int, int]]()
        for result in results:
            for window, kind, bucket, count, size in result["rows"]:
                counts[window, kind, bucket] += count
                sizes[window, kind, bucket] += size
        for key in sorted(counts):
            window, kind, bucket = key
            time_ns = context.trial_start_ns + window * schema.LOAD_WINDOW_NS
            context.writer.add("load", time_ns, sizes[key], counts[key], context.trial, bucket, kind)
        fetched = [result["device_bytes"] for result in results]
        summary = {
            "bytes": sum(size for key, size in sizes.items() if key[1] == operation),
            "seconds": max(result["seconds"] for result in results),
            "cached_bytes": sum(result["cached_bytes"] for result in results),
            "device_bytes": None if None in fetched else sum(fetched),
            "cpu_seconds": [result["cpu_seconds"] for result in results],
        }
        context.writer.note("load", trial=context.trial, operation=operation, **summary)
        context.log(
            f"{_LOAD_NAMES[operation]}: {plural(counts.total(), 'request')}, {format_size(sizes.total())} in "
            f"{format_duration(summary['seconds'])}"
        )
        return summary
