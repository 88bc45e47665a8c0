"""A rank's storage orders. It starts the clients, and records what they counted."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from iostall.bench.config import Checkpoint, Dataset, Metadata
from iostall.bench.load import scratch
from iostall.bench.load.client import Client, ClientLimits, Lane, aligned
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

_PREPARING_CLIENTS, _PREPARING_DEPTH, _PREPARING_REQUEST_BYTES = 2, 4, 1 << 20
Bodies = list[Callable[[Lane], None]]


class Loads:
    """``limits`` are this rank's ``seconds``, ``bytes_per_second``, ``requests_per_second`` and ``abort_seconds``."""

    def __init__(self, post: RankContext) -> None:
        self._post = post
        self.folder = post.setup.directory
        self.file_sizes: list[int] = []
        self._direct = False
        self._running: list[tuple[int, list[ChildTask]]] = []
        self._checkpoints = 0
        self._litter: list[str] = []
        post.writer.declare("load", schema.LOAD)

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
        post, directory = self._post, os.path.abspath(self._post.setup.directory)
        if not re.fullmatch(r"[0-9a-f]{12}", run):
            raise IostallError(f"{run!r} is not the id of a run")
        self.folder = os.path.join(directory, scratch.PREFIX + run, f"rank-{post.rank}")
        post.janitor.will_remove(os.path.dirname(self.folder), only_if_empty=True)
        post.janitor.will_remove(self.folder)
        found = post.run(partial(scratch.make, directory, self.folder), directory)
        self._direct = found["direct"]
        return found

    def count_ranks(self) -> Message:
        """How many ranks' folders can be seen from here."""
        return self._post.run(lambda: {"ranks": len(os.listdir(os.path.dirname(self.folder)))}, self.folder)

    def prepare(self, dataset: Message, size_bytes: int, limits: Message) -> Message:
        """Writes the dataset, or as much of it as the limits allow."""
        sizes = draw_sizes(self._dataset(dataset).file_sizes, size_bytes)
        lanes = min(len(sizes), _PREPARING_CLIENTS * _PREPARING_DEPTH)
        shares = [[Extent(file, 0, sizes[file]) for file in range(lane, len(sizes), lanes)] for lane in range(lanes)]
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
        if shape.cache == "warm" or (shape.cache, shape.pattern) == ("cold", "random"):  # else each read sees to it
            reader = Reader(f"{self.folder}/dataset", self.file_sizes, shape)
            bodies: Bodies = [partial(reader.set_cache, share) for share in self._shares(shape)]
            self._wait(self._start("iostall-read", bodies, shape.clients, shape.request_bytes, limits))

    def start_reads(self, dataset: Message, limits: Message) -> None:
        shape = self._dataset(dataset)
        reader, shares = Reader(f"{self.folder}/dataset", self.file_sizes, shape), self._shares(shape)
        bodies: Bodies = [
            reader.read_at_random
            if shape.pattern == "random"
            else partial(reader.read_files, shares[lane % len(shares)])
            for lane in range(shape.clients * shape.queue_depth)
        ]
        self._running.append(
            (Operation.READ, self._start("iostall-read", bodies, shape.clients, shape.request_bytes, limits))
        )

    def start_metadata(self, metadata: Message, limits: Message) -> None:
        shape = settings.apply(Metadata(), metadata, "the leader")
        self._litter.append(folder := f"{self.folder}/metadata-{self._post.trial}")
        bodies: Bodies = [
            partial(churn_small_files, folder, str(lane), shape.file_bytes)
            for lane in range(shape.clients * shape.queue_depth)
        ]
        self._running.append(
            (Operation.METADATA, self._start("iostall-files", bodies, shape.clients, shape.file_bytes, limits))
        )

    def await_loads(self) -> None:
        while self._running:
            operation, errands = self._running.pop()
            self._record(operation, self._wait(errands))

    def stop(self) -> None:
        for _, errands in self._running:
            for errand in errands:
                errand.channel.send({"stop": True})
        self.await_loads()

    def write_checkpoint(self, checkpoint: Message, size_bytes: int, limits: Message) -> Message:
        shape = settings.apply(Checkpoint(), checkpoint, "the leader")
        self._checkpoints += 1
        self._litter.append(folder := f"{self.folder}/checkpoint-{self._checkpoints}")
        sizes, request_bytes = (
            even_sizes(size_bytes, shape.clients * shape.files_per_client),
            aligned(shape.request_bytes),
        )
        shares = list(filter(None, divide(sizes, shape.clients * shape.queue_depth, request_bytes)))
        written = self._record(Operation.WRITE, self._write(folder, shares, shape.clients, request_bytes, limits))
        return {**written, "complete": written["bytes"] == sum(sizes)}

    def discard(self) -> None:
        """What the last trial wrote."""
        while self._litter:
            self._post.run(partial(scratch.remove, self._litter[-1]), self._litter.pop())

    def _dataset(self, table: Message) -> Dataset:
        shape = settings.apply(Dataset(), table, "the leader")
        return replace(shape, cache="cold") if shape.cache == "direct" and not self._direct else shape

    def _shares(self, shape: Dataset) -> list[list[Extent]]:
        return list(
            filter(None, divide(self.file_sizes, shape.clients * shape.queue_depth, aligned(shape.request_bytes)))
        )

    def _write(
        self, folder: str, shares: list[list[Extent]], clients: int, request_bytes: int, limits: Message
    ) -> list[Message]:
        writer = Writer(folder, request_bytes, self._direct)
        bodies: Bodies = [partial(writer.write, share) for share in shares]
        return self._wait(
            self._start(
                "iostall-write", bodies, clients, request_bytes, limits, lambda: {"sizes": list(writer.sizes.items())}
            )
        )

    def _start(
        self,
        name: str,
        bodies: Bodies,
        clients: int,
        request_bytes: int,
        limits: Message,
        more: Callable[[], Message] = dict,
    ) -> list[ChildTask]:
        def work(own: Bodies, channel: Channel) -> Message:
            rates = {
                key: limits[key] and limits[key] * len(own) / len(bodies)
                for key in ("bytes_per_second", "requests_per_second")
            }
            terms = ClientLimits(
                start_ns=self._post.trial_start_ns,
                timeout_seconds=self._post.setup.timeout_seconds,
                **{**limits, **rates},
            )
            return {**Client(channel, terms).run(own, request_bytes), **more()}

        return [
            self._post.start(name, partial(work, bodies[client::clients]))
            for client in range(min(clients, len(bodies)))
        ]

    def _wait(self, errands: list[ChildTask]) -> list[Message]:
        self._post.wait(lambda: all(errand.result is not None for errand in errands))
        return [errand.result or {} for errand in errands]

    def _record(self, operation: int, results: list[Message]) -> Message:
        post, counts, sizes = self._post, Counter[tuple[int, int, int]](), Counter[tuple[int, int, int]]()
        for window, kind, bucket, count, size in (row for result in results for row in result["rows"]):
            counts[window, kind, bucket] += count
            sizes[window, kind, bucket] += size
        for key in sorted(counts):
            post.writer.add(
                "load",
                post.trial_start_ns + key[0] * schema.LOAD_WINDOW_NS,
                sizes[key],
                counts[key],
                post.trial,
                key[2],
                key[1],
            )
        fetched = [result["device_bytes"] for result in results]
        summary = {
            "bytes": sum(size for key, size in sizes.items() if key[1] == operation),
            "seconds": max(result["seconds"] for result in results),
            "cached_bytes": sum(result["cached_bytes"] for result in results),
            "device_bytes": None if None in fetched else sum(fetched),
            "cpu_seconds": [result["cpu_seconds"] for result in results],
        }
        post.writer.note("load", trial=post.trial, operation=operation, **summary)
        what = {Operation.READ: "dataset", Operation.WRITE: "checkpoint", Operation.METADATA: "small files"}[operation]
        post.log(
            f"{what}: {plural(counts.total(), 'request')}, {format_size(sizes.total())} in "
            f"{format_duration(summary['seconds'])}"
        )
        return summary
