"""A matrix run from start to end, as the leader sees it."""

import datetime
import importlib.util
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from iostall.bench.config import Config
from iostall.bench.matrix.phases import MAIN, with_baselines
from iostall.bench.matrix.result import Matrix
from iostall.bench.matrix.sizing import Sizer, needs
from iostall.bench.matrix.stages import Stages
from iostall.bench.matrix.trial_runner import Pace, TrialRunner
from iostall.bench.matrix.tuning import Tuner
from iostall.bench.ranks.leader import RankGroup
from iostall.errors import IostallError
from iostall.formats import settings
from iostall.formats.redact import redact_program
from iostall.pacing.policy import Policy
from iostall.system.channel import StoppedError
from iostall.units import plural

POLICY_FILE = "policy.toml"


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    policy: Policy | None = None
    tune: bool = False
    command: tuple[str, ...] = ()
    sets_interval: bool = False  # then the interval is the recovery objective, and not that of the policy

    def __post_init__(self) -> None:
        if self.tune and self.policy:
            raise IostallError("--tune writes a policy, so it takes none")
        if self.tune and "E" not in self.config.run.phases:
            raise IostallError("--tune needs phase E in run.phases")
        if self.command and not shutil.which(self.command[0]):
            program = redact_program(self.command[0])
            raise IostallError(f"cannot run {program!r} as the training command: command not found")
        if not self.command and needs(self.config).training and not importlib.util.find_spec("torch"):
            raise IostallError(
                "the built-in collectives need PyTorch in iostall's environment; install it, or give a training "
                "command after --"
            )

    @property
    def pace(self) -> Pace | None:
        if not self.policy:
            return None
        return Pace(self.policy.writes.max_writers, self.policy.writes.continuous_bytes_per_second)

    def sized_by_policy(self) -> Config:
        """The configuration, with the sizes that it leaves open taken from the run that measured the policy."""
        config = self.config
        if not self.policy:
            return config
        measured = self.policy.fingerprint
        checkpoint = config.checkpoint
        training = config.training
        if not (checkpoint.total_bytes or checkpoint.bytes_per_node):
            checkpoint = replace(checkpoint, bytes_per_node=measured.checkpoint_bytes_per_node)
        if not (training.collective_bytes or training.collective_seconds):
            training = replace(training, collective_bytes=measured.collective_bytes)
        tuned_for = None if self.sets_interval else self.policy.writes.recovery_objective_seconds
        objective = config.gate.recovery_objective_seconds or tuned_for
        return replace(
            config,
            checkpoint=checkpoint,
            training=training,
            gate=replace(config.gate, recovery_objective_seconds=objective),
        )


def run_matrix(
    rank_group: RankGroup, request: Request, started: float, progress: Callable[[str], None]
) -> tuple[Matrix, StoppedError | None]:
    """Returns the result, and the error that stopped the run early, if any.

    The time limit counts from ``started``, a monotonic time.
    """
    config = request.sized_by_policy()
    largest = max(config.ramp.groups or [0])
    nodes = len(rank_group.nodes)
    if largest > nodes:
        raise IostallError(f"ramp.groups asks for {largest} nodes, and the run has {plural(nodes, 'node')}")
    rank_group.settle_in()
    runner = TrialRunner(rank_group, config, progress)
    sizer = Sizer(runner)
    stages = Stages(runner)
    rank_group.start_recording(refuse=POLICY_FILE if request.tune else None)
    sizer.record()
    rank_group.deadline = started + config.run.time_limit_seconds if config.run.time_limit_seconds else None
    policy = None
    stop = None
    try:
        policy = _run_stages(request, sizer, stages)
    except StoppedError as error:
        stop = error
        stage, phase = runner.current or (None, None)
        rank_group.note("stopped", reason=str(error), cause=error.cause, stage=stage, phase=phase)
    progress("cleaning up")
    left = runner.seconds_left
    rank_group.finish(in_haste=stop is not None or (left is not None and left < rank_group.setup.timeout_seconds))
    result = stages.evaluate().result()
    output = rank_group.save()
    if policy:
        rank_group.leave_file(POLICY_FILE, settings.as_text(policy))
    return replace(result, recording=str(output)), stop


def _run_stages(request: Request, sizer: Sizer, stages: Stages) -> Policy | None:
    runner = stages.runner
    groups = stages.runner.config.ramp.groups
    sizer.size_checkpoint()
    if groups and not stages.run_ramp(groups, request.pace):
        return None
    if needs(runner.config).training:
        runner.launch_loop()
    sizer.prepare_dataset()
    sizer.size_collectives()
    if request.tune:
        return Tuner(stages).tune()
    if request.policy:
        _note_if_stale(request.policy, stages)
    stages.run_phases(MAIN, with_baselines(runner.config.run.phases), request.pace)
    return None


def _note_if_stale(policy: Policy, stages: Stages) -> None:
    reasons = policy.stale_reasons(stages.evaluate().fingerprint(), datetime.date.today())
    if reasons:
        # The policy's storage is not named: a handoff could not know that name to mask it.
        reasons = ["the storage is another" if reason.startswith("storage ") else reason for reason in reasons]
        stages.runner.rank_group.note("caveat", text=f"the policy must be measured again: {'; '.join(reasons)}")
