"""Fills in the sizes that the configuration leaves open, from what the storage and the network can do."""

import math
import time
from dataclasses import replace

from iostall.bench.config import Config
from iostall.bench.load.client import aligned
from iostall.bench.load.scratch import USABLE_UNASKED, check_space
from iostall.bench.load.writing import SMALL_FILES_KEPT
from iostall.bench.matrix.phases import PHASES, Traffic, with_baselines
from iostall.bench.matrix.trial_runner import TrialRunner
from iostall.formats.settings import as_table
from iostall.system.channel import Message, StoppedError

_MIB = 1 << 20
_FASTEST_RANK_BYTES_PER_SECOND = 500 * _MIB  # bounds what is written unasked
_SMALLEST_COLLECTIVE_BYTES = 64 << 10
# Between the ranks of one host, gloo is a copy by the CPU. More of it would measure only that.
_LARGEST_COLLECTIVE_BYTES = {"nccl": 1024 * _MIB, "gloo": 256 * _MIB, "loopback": 2 * _MIB}


def needs(config: Config) -> Traffic:
    """All that a run does, in one phase or another."""
    phases = [PHASES[name] for name in with_baselines(config.run.phases)]
    return Traffic(
        training=any(phase.training for phase in phases),
        reads=any(phase.reads for phase in phases),
        writes=any(phase.writes for phase in phases) or bool(config.ramp.groups),
        metadata=any(phase.metadata for phase in phases),
    )


def per_node(config: Config, nodes: int) -> Config:
    if total := config.checkpoint.total_bytes:
        return replace(
            config, checkpoint=replace(config.checkpoint, total_bytes=None, bytes_per_node=aligned(total / nodes))
        )
    return config


def fixed_bytes_per_node(config: Config) -> int:
    """One checkpoint is removed before the next is written."""
    traffic = needs(config)
    return traffic.reads * (config.dataset.bytes_per_node or 0) + traffic.writes * (
        config.checkpoint.bytes_per_node or 0
    )


def small_files_bytes(config: Config) -> int:
    """Of one rank."""
    shape = config.metadata
    return needs(config).metadata * (SMALL_FILES_KEPT + 1) * shape.clients * shape.queue_depth * shape.file_bytes


class Sizer:
    """It changes the conductor's configuration, and records the result."""

    def __init__(self, conductor: TrialRunner) -> None:
        self._conductor, self._crew = conductor, conductor.crew
        crew, nodes = self._crew, len(self._crew.nodes)
        conductor.config = per_node(conductor.config, nodes)
        # A directory may be cached for a minute, so a remote mount is taken to be shared.
        shared = all(rank.about["topology"]["remote"] for rank in crew.ranks)
        shared = shared or crew.ask("count_ranks", crew.ranks[:1])[0]["ranks"] == len(crew.ranks)
        sharers = nodes if shared else 1
        free = min(
            (rank.about["free_bytes"] for rank in crew.ranks if rank.about["free_bytes"] is not None), default=None
        )
        fixed = (
            fixed_bytes_per_node(conductor.config) + small_files_bytes(conductor.config) * crew.ranks[0].local_ranks
        ) * sharers
        check_space(crew.setup.directory, fixed, free, sharers * crew.ranks[0].local_ranks)
        self._spare_bytes_per_node = math.inf if free is None else USABLE_UNASKED * (free - fixed) / sharers
        self._found: Message = {"shared": shared, "direct": all(rank.about["direct"] for rank in crew.ranks)}

    def record(self) -> None:
        self._crew.note("workload", config=as_table(self._conductor.config), **self._found)

    def size_checkpoint(self) -> None:
        conductor, config = self._conductor, self._conductor.config
        if needs(config).writes and not config.checkpoint.bytes_per_node:
            conductor.progress("sizing the checkpoint")
            seconds, start = config.run.trial_seconds / 2, time.monotonic()
            nodes = self._crew.nodes[: 1 if config.ramp.groups else None]  # no storm before the canary
            written = conductor.write_checkpoint(
                nodes, None, Traffic(), seconds / 2, self._most_bytes_per_node(seconds)
            )
            size = min(
                written["bytes"] / len(nodes) / (time.monotonic() - start) * seconds, self._most_bytes_per_node(seconds)
            )
            self._crew.ask("discard")
            # A power of two, so that runs on the same storage mostly agree.
            size = min(2 ** round(math.log2(max(size, 64 << 10))), self._most_bytes_per_node(seconds))
            conductor.config = replace(config, checkpoint=replace(config.checkpoint, bytes_per_node=aligned(size)))
        self.record()

    def prepare_dataset(self) -> None:
        conductor, config, ranks = self._conductor, self._conductor.config, self._crew.ranks
        if not needs(config).reads:
            return
        conductor.progress("writing the dataset")
        asked, seconds = config.dataset.bytes_per_node, config.run.trial_seconds
        size, left = asked or self._most_bytes_per_node(seconds), conductor.seconds_left
        limits = conductor.limits("writes", len(ranks), seconds=(left and max(seconds, left / 3)) if asked else seconds)
        answers = self._crew.ask_each(
            "prepare",
            [
                (rank, {"dataset": as_table(config.dataset), "size_bytes": size / rank.local_ranks, "limits": limits})
                for rank in ranks
            ],
        )
        if not all(answer["bytes"] for answer in answers):
            raise StoppedError("no data could be written in the time of one trial; raise run.trial or the ceilings")
        self._found |= {
            "dataset_bytes": sum(a["bytes"] for a in answers),
            "dataset_files": sum(a["files"] for a in answers),
        }
        if asked and self._found["dataset_bytes"] < asked * len(self._crew.nodes):
            self._crew.note(
                "caveat", text="the dataset is smaller than dataset.size_per_node, because of the time limit"
            )
        self.record()

    def size_collectives(self) -> None:
        conductor, training = self._conductor, self._conductor.config.training
        if not needs(conductor.config).training or self._crew.setup.command:
            return
        conductor.progress("starting PyTorch and sizing the collectives")
        size = training.collective_bytes or _SMALLEST_COLLECTIVE_BYTES
        seconds = self._time(size)
        if not training.collective_bytes:
            backend = self._found["backend"]
            copying = backend == "gloo" and len(self._crew.nodes) == 1 and not training.collective_seconds
            largest = _LARGEST_COLLECTIVE_BYTES["loopback" if copying else backend]
            target = training.collective_seconds or training.compute_seconds * 2 / 3
            while size < largest and seconds < target:
                doubled = self._time(2 * size)
                if doubled > target:  # a time that was asked for is met closely. Else a power of two repeats better
                    size += (
                        aligned(size * (target - seconds) / (doubled - seconds)) if training.collective_seconds else 0
                    )
                    break
                size, seconds = 2 * size, doubled
        conductor.config = replace(conductor.config, training=replace(training, collective_bytes=size))
        self.record()

    def _time(self, size_bytes: int) -> float:
        answers = self._crew.ask("time_collectives", size_bytes=size_bytes)
        self._found |= {"backend": answers[0]["backend"], "torch": answers[0]["torch"]}
        return float(max(answer["seconds"] for answer in answers))

    def _most_bytes_per_node(self, seconds: float) -> int:
        return int(
            min(self._spare_bytes_per_node, _FASTEST_RANK_BYTES_PER_SECOND * seconds * self._crew.ranks[0].local_ranks)
        )
