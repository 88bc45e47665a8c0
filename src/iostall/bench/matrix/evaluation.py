"""From a recording to the result. It needs nothing else, so it replays anywhere."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from iostall.bench.config import Config
from iostall.bench.matrix.constraints import find_constraints, interfaces_by_traffic
from iostall.bench.matrix.gate import judge_group, judge_phase
from iostall.bench.matrix.measures import Measures
from iostall.bench.matrix.phases import MAIN, PHASES, RAMP, with_baselines
from iostall.bench.matrix.result import (
    FAIL,
    INCONCLUSIVE,
    PASS,
    Attempt,
    Check,
    Cluster,
    Matrix,
    Phase,
    RampGroup,
    Storage,
    Tuning,
    worst,
)
from iostall.bench.matrix.trials import Trials
from iostall.bench.recorded import Recorded, member
from iostall.errors import RecordingError
from iostall.formats import settings
from iostall.pacing.policy import Fingerprint, fingerprint_of
from iostall.units import format_rate, format_share, format_size, plural

_MAX_STOLEN_FRACTION = 0.03


class Evaluation:
    def __init__(self, recorded: Recorded, trials: Trials | None = None, seed: int = 0) -> None:
        self.recorded = recorded
        self._workload = recorded.last("workload")
        if not self._workload:
            raise RecordingError(f"{recorded.parts[0].path} is empty: the run ended before it had a workload")
        self.config = settings.apply(Config(), self._workload["config"], recorded.parts[0].path, lenient=True)
        self._trials = (trials or Trials()).update(recorded)
        self._seed = seed
        self._measures: dict[tuple[str, str], Measures] = {}
        self._own_command = bool(recorded.last("bench").get("own_command"))
        self._nodes = list({member(part)["node"]: member(part) for part in recorded.parts}.values())
        self.stage: str = recorded.last("tuning").get("stage", MAIN)  # the one that the result is about

    def measures(self, stage: str, phase: str) -> Measures:
        if (stage, phase) not in self._measures:
            self._measures[stage, phase] = Measures(
                self._trials.select(stage, phase), self.config, self._seed + ord(phase)
            )
        return self._measures[stage, phase]

    def phase(self, stage: str, name: str) -> Phase:
        phase = judge_phase(
            name, lambda other: self.measures(stage, other), self.measures(MAIN, "C"), self.config, self._own_command
        )
        stop = self.recorded.last("stopped")
        if stop.get("cause") == "latency" and (stop.get("stage"), stop.get("phase")) == (stage, name):
            return replace(phase, verdict=FAIL, reason=stop["reason"], checks=[*phase.checks, self._abort_check()])
        return phase

    def ramp(self) -> list[RampGroup]:
        trials = self._trials.select(RAMP, "C")
        sizes = sorted({trial.record["nodes"] for trial in trials})
        groups = []
        for size in sizes:
            same_size = [trial for trial in trials if trial.record["nodes"] == size]
            groups.append(Measures(same_size, self.config, self._seed + size))
        return [judge_group(group, groups[0], self.config) for group in groups]

    def fingerprint(self) -> Fingerprint:
        return replace(
            fingerprint_of([node["topology"] for node in self._nodes]),
            nodes=len(self._nodes),
            ranks=len(self.recorded.parts),
            backend=self._workload.get("backend"),
            collective_bytes=None if self._own_command else self.config.training.collective_bytes,
            checkpoint_bytes_per_node=self.config.checkpoint.bytes_per_node,
            workers=self.config.dataset.clients,
        )

    def result(self) -> Matrix:
        asked = with_baselines(self.config.run.phases)
        stop = self.recorded.last("stopped")
        phases = {}
        for name, traffic in PHASES.items():
            if name in asked:
                phases[name] = self.phase(self.stage, name)
            else:
                phases[name] = Phase(str(traffic), INCONCLUSIVE, "not asked for")
        ramp = self.ramp()
        tuning = self._tuning()
        storage = self._storage()
        verdicts = [*(phases[name].verdict for name in asked), *(group.verdict for group in ramp)]
        if stop.get("cause") == "latency":
            verdicts.append(FAIL)
        elif tuning and not tuning.confirmed:
            verdicts.append(INCONCLUSIVE if stop or self.recorded.last("tuning").get("undecided") else FAIL)
        stopped = stop.get("reason") or None
        if not stopped and not self.recorded.parts[0].finished:
            stopped = "the recording ends before the run did"
        if stopped:
            verdicts.append(INCONCLUSIVE)
        verdict = worst(verdicts)
        disqualified = ", and ".join(self._disqualifications(phases, storage))
        caveats = list(self._caveats(phases, storage))
        if disqualified:
            caveats.insert(0, f"this run qualifies no cluster: {disqualified}")
        first = self.recorded.parts[0]
        words = [str(word) for word in self.recorded.parts[0].manifest["command"]]
        return Matrix(
            verdict=verdict,
            summary=_summary(verdict, {name: phases[name] for name in asked}, ramp, stopped),
            qualifies_cluster=verdict == PASS and not disqualified,
            stopped=stopped,
            phases=phases,
            ramp=ramp,
            constraints=find_constraints(phases, ramp, [node["topology"] for node in self._nodes]),
            interfaces=interfaces_by_traffic(phases),
            caveats=caveats,
            tuning=tuning,
            storage=storage,
            cluster=Cluster(
                ranks=len(self.recorded.parts),
                hosts=[node["host"] for node in self._nodes],
                backend=self._workload.get("backend"),
                command=words[4:] if self._own_command else None,
                started_unix_seconds=first.extent[0],
                wall_seconds=first.extent[1] - first.extent[0],
            ),
            fingerprint=settings.as_table(self.fingerprint()),
            config=self._workload["config"],
        )

    def _abort_check(self) -> Check:
        limit = self.config.safety.abort_latency_seconds or 0.0
        return Check(
            "abort_latency",
            FAIL,
            None,
            None,
            None,
            limit,
            False,
            "seconds",
            "one request took longer, which ended the run",
        )

    def _tuning(self) -> Tuning | None:
        record = self.recorded.last("tuning")
        if not record:
            return None
        attempts = []
        for attempt in record.get("attempts", []):
            attempts.append(Attempt(*(attempt.get(name) for name in Attempt.__dataclass_fields__)))
        unpaced = {name: self.phase(MAIN, name).verdict for name in PHASES if self.measures(MAIN, name).trials}
        return Tuning(record["confirmed"], record.get("summary", ""), attempts, record.get("policy"), unpaced)

    def _storage(self) -> Storage:
        topology: dict[str, Any] = self._nodes[0]["topology"]
        cache = self.config.dataset.cache
        size = self.config.checkpoint.bytes_per_node
        return Storage(
            path=self.recorded.last("bench")["path"],
            mount=topology["mount"],
            fstype=topology["fstype"],
            source=topology["source"],
            shared=self._workload.get("shared") if len(self._nodes) > 1 else None,
            data_path="cold" if cache == "direct" and not self._workload.get("direct") else cache,
            working_set_bytes=self._workload.get("dataset_bytes"),
            files=self._workload.get("dataset_files"),
            checkpoint_bytes=None if size is None else size * len(self._nodes),
        )

    def _disqualifications(self, phases: dict[str, Phase], storage: Storage) -> list[str]:
        reasons = []
        if len(self._nodes) == 1:
            reasons.append("it ran on a single node")
        if any("page cache" in (phase.reason or "") for phase in phases.values()):
            reasons.append("it had a warm page cache")
        if storage.shared is False:
            reasons.append(f"the nodes do not share {storage.path}")
        if not set("ABCDEF") <= set(with_baselines(self.config.run.phases)):
            reasons.append("it left phases out")
        return reasons

    def _caveats(self, phases: dict[str, Phase], storage: Storage) -> Iterator[str]:
        yield from (record["text"] for record in self.recorded.parts[0].records("caveat"))
        if storage.working_set_bytes and self._nodes[0]["topology"]["remote"]:
            yield (
                "the server's cache cannot be seen, and may hold the whole working set of "
                f"{format_size(storage.working_set_bytes)} (dataset.size_per_node)"
            )
        if storage.data_path != self.config.dataset.cache:
            yield "the file system refuses direct I/O, so the load went through the page cache, with eviction and syncs"
        limited = [name for name, phase in phases.items() if _is_engine_limited(phase)]
        if limited:
            yield (
                f"in {', '.join(limited)} the built-in load generator was itself the limit; add clients, or measure "
                "with fio (`iostall probe --engine fio`)"
            )
        hosts = [host for phase in phases.values() for host in phase.hosts]
        stolen = max((host.cpu_stolen_fraction or 0 for host in hosts), default=0)
        if stolen > _MAX_STOLEN_FRACTION:
            yield f"the hypervisor took up to {format_share(stolen)} of the CPU time, which makes the steps noisy"
        checkpoints = [phase.checkpoint for phase in phases.values() if phase.checkpoint]
        paced = next((checkpoint for checkpoint in checkpoints if checkpoint.max_writers), None)
        if paced:
            rate = format_rate(paced.paced_bytes_per_second or 0)
            yield f"a policy held the writes to {plural(paced.max_writers or 0, 'node')} at once and {rate}"
        safety = self.config.safety
        if safety.max_read_bytes_per_second or safety.max_write_bytes_per_second or safety.max_iops:
            yield "the load was held under the safety ceilings, and nothing is proved above them"
        if self._workload.get("backend") == "gloo" and len(self._nodes) > 1:
            yield "the collectives used gloo over TCP; NCCL may take another path"
        yield from sorted(
            {f"the recording is damaged: {damage}" for part in self.recorded.parts for damage in part.damage}
        )


def _is_engine_limited(phase: Phase) -> bool:
    return any(load and load.engine_limited for load in (phase.reads, phase.writes, phase.metadata))


def _summary(verdict: str, phases: dict[str, Phase], ramp: list[RampGroup], stopped: str | None) -> str:
    if ramp and ramp[-1].verdict == FAIL:
        return f"the ramp stopped at {plural(ramp[-1].nodes, 'node')}"
    if verdict == PASS:
        return "every phase kept every limit"
    names = [name for name, phase in phases.items() if phase.verdict == verdict]
    if verdict == FAIL and names:
        return f"{_listed(names)} broke a limit"
    if stopped:
        return "the run was cut short"
    if verdict == FAIL:
        return "no policy passes"
    return f"{_listed(names)} could not be decided" if names else "the ramp or the tuning could not be decided"


def _listed(names: list[str]) -> str:
    return f"phases {', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else f"phase {names[0]}"
