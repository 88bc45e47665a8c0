"""Runs single trials on a crew. One visit to a mixed phase is a baseline, the load, and a baseline again."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from iostall.bench.config import Config
from iostall.bench.matrix.phases import PHASES, Traffic
from iostall.bench.ranks.leader import Rank, RankGroup
from iostall.formats.settings import as_table
from iostall.pacing.pacer import piece_bytes
from iostall.system.channel import Message

_SETTLE_SECONDS = 0.25  # for queues to drain, after a load and between checkpoints
_BASELINE_STEPS, _LOADED_STEPS = 4, 20
_WINDING_UP_SECONDS = 8.0


@dataclass(frozen=True)
class Pace:
    writers: int  # nodes at once
    bytes_per_second: float | None = None  # of all of them together


class TrialRunner:
    def __init__(self, crew: RankGroup, config: Config, progress: Callable[[str], None]) -> None:
        self.crew, self.config, self.progress = crew, config, progress
        self.current: tuple[str, str] | None = None  # the stage and phase of the trial in progress
        self._trials = self._visits = 0
        self._visit_seconds: dict[tuple[str, str], float] = {}

    @property
    def seconds_left(self) -> float | None:
        return None if self.crew.deadline is None else self.crew.deadline - _WINDING_UP_SECONDS - time.monotonic()

    def has_time_for(self, stage: str, phase: str) -> bool:
        usual = self._visit_seconds.get((stage, phase), self.config.run.trial_seconds)
        return self.seconds_left is None or self.seconds_left > usual

    def limits(
        self,
        kind: str,
        ranks: int,
        *,
        beside: Traffic | None = None,
        seconds: float | None = None,
        rate: float | None = None,
    ) -> Message:
        """One rank's share of the ceilings, which loads that run side by side split evenly."""
        safety, dataset, beside = self.config.safety, self.config.dataset, beside or Traffic()
        write_rate = safety.max_write_bytes_per_second
        if write_rate and beside.reads and beside.writes and dataset.write_share:
            write_rate /= 2
        ceilings = {
            "reads": [
                safety.max_read_bytes_per_second,
                write_rate / dataset.write_share if write_rate and dataset.write_share else None,
            ],
            "writes": [write_rate],
            "metadata": [safety.max_read_bytes_per_second, write_rate],
        }[kind]
        iops = safety.max_iops and safety.max_iops / ranks / (2 if beside.reads and beside.writes else 1)
        own_iops = self.config.metadata.rank_operations_per_second if kind == "metadata" else None
        return {
            "seconds": seconds,
            "bytes_per_second": min(
                filter(None, [rate, *(ceiling / ranks for ceiling in ceilings if ceiling)]), default=None
            ),
            "requests_per_second": min(filter(None, [iops, own_iops]), default=None),
            "abort_seconds": safety.abort_latency_seconds,
        }

    def launch_loop(self) -> None:
        if not self.crew.setup.command:
            training = self.config.training
            self.crew.ask(
                "launch_loop",
                port=self._free_port(),
                compute_seconds=training.compute_seconds,
                collectives=training.collectives,
            )

    def visit(
        self, stage: str, phase: str, pace: Pace | None = None, *, nodes: int | None = None, whole: bool = True
    ) -> None:
        """With ``nodes``, only so many write. Unless ``whole``, a checkpoint is cut off when the trial is over."""
        started, traffic, seconds = time.monotonic(), PHASES[phase], self.config.run.trial_seconds
        self._visits += 1
        self.current = (stage, phase)
        if not traffic.training:
            self._trial(stage, phase, seconds / 2, pace, nodes, whole)
        else:
            training = self.config.training
            answers = self.crew.ask(
                "start_training",
                port=self._free_port(),
                collective_bytes=training.collective_bytes,
                warm_up_steps=training.warm_up_steps,
            )
            step_seconds = max(answer["step_seconds"] for answer in answers)
            baseline_seconds, seconds = (
                max(seconds / 4, _BASELINE_STEPS * step_seconds),
                max(seconds, _LOADED_STEPS * step_seconds),
            )
            if traffic.has_storage:
                self._trial(stage, "A", baseline_seconds)
                self._trial(stage, phase, seconds, pace, nodes, whole)
            self._trial(stage, "A", baseline_seconds if traffic.has_storage else seconds)
            self.crew.ask("expect_stop")
            self.crew.ask("stop_training")
        self.current = None
        self._visit_seconds[stage, phase] = time.monotonic() - started

    def write_checkpoint(
        self,
        nodes: list[list[Rank]],
        pace: Pace | None,
        traffic: Traffic,
        seconds: float | None,
        bytes_per_node: int | None = None,
    ) -> Message:
        """In waves, if fewer nodes may write at once than there are."""
        checkpoint, answers = self.config.checkpoint, list[Message]()
        writers = min(pace.writers if pace else len(nodes), len(self.crew.nodes))
        node_rate = pace.bytes_per_second / writers if pace and pace.bytes_per_second else None
        if node_rate:
            checkpoint = replace(checkpoint, request_bytes=piece_bytes(node_rate, checkpoint.request_bytes))
        waves = [
            [rank for node in nodes[first : first + writers] for rank in node]
            for first in range(0, len(nodes), writers)
        ]
        for wave in waves:
            tasks = [
                {
                    "checkpoint": as_table(checkpoint),
                    "size_bytes": (bytes_per_node or checkpoint.bytes_per_node or 0) / rank.local_ranks,
                    "limits": self.limits(
                        "writes",
                        len(wave),
                        beside=traffic,
                        seconds=seconds and seconds / len(waves),
                        rate=node_rate and node_rate / rank.local_ranks,
                    ),
                }
                for rank in wave
            ]
            answers += self.crew.ask_each("write_checkpoint", list(zip(wave, tasks, strict=True)))
        return {
            "bytes": sum(answer["bytes"] for answer in answers),
            "complete": all(answer["complete"] for answer in answers),
        }

    def _trial(
        self,
        stage: str,
        phase: str,
        seconds: float,
        pace: Pace | None = None,
        nodes: int | None = None,
        whole: bool = True,
    ) -> None:
        crew, config, traffic, ranks = self.crew, self.config, PHASES[phase], len(self.crew.ranks)
        self._trials += 1
        if traffic.reads:
            crew.ask("set_cache", dataset=as_table(config.dataset), limits=self.limits("reads", ranks))
        start, start_unix, checkpoints = time.monotonic(), time.time(), list[Message]()
        crew.ask("begin", trial=self._trials, name=f"{stage}, phase {phase} ({traffic})")
        if traffic.reads:
            limits = self.limits("reads", ranks, beside=traffic, rate=config.dataset.rank_bytes_per_second)
            crew.ask("start_reads", dataset=as_table(config.dataset), limits=limits)
        if traffic.metadata:
            crew.ask("start_metadata", metadata=as_table(config.metadata), limits=self.limits("metadata", ranks))
        while traffic.writes:
            began, left = time.monotonic(), self.seconds_left
            longest = min(filter(None, [None if whole else seconds, left and max(seconds, left / 4)]), default=None)
            written = self.write_checkpoint(crew.nodes[:nodes], pace, traffic, longest)
            ended = time.monotonic()
            checkpoints.append({"start_seconds": began - start, "end_seconds": ended - start, **written})
            if ended - start + (ended - began) / 2 > seconds:
                break
            crew.ask("discard")
            crew.pause(min(_SETTLE_SECONDS, began + config.checkpoint.interval_seconds - time.monotonic()))
        if not traffic.writes:
            crew.pause(start + seconds - time.monotonic())
        seconds = time.monotonic() - start
        crew.ask("end")
        paced = pace if traffic.writes else None
        crew.note(
            "trial",
            trial=self._trials,
            stage=stage,
            phase=phase,
            visit=self._visits,
            start_unix_seconds=start_unix,
            seconds=seconds,
            checkpoints=checkpoints,
            nodes=len(crew.nodes[:nodes]),
            writers=paced and paced.writers,
            bytes_per_second=paced and paced.bytes_per_second,
        )
        if traffic.has_storage:
            crew.ask("discard")
            crew.pause(_SETTLE_SECONDS)

    def _free_port(self) -> int:
        return int(self.crew.ask("free_port", self.crew.ranks[:1])[0]["port"])
