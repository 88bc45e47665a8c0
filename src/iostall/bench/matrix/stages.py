"""Repeats the visits to the phases, and to the groups of the ramp, until they have a verdict."""

from iostall.bench.matrix.evaluation import Evaluation
from iostall.bench.matrix.phases import PHASES, RAMP
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, Check, Phase
from iostall.bench.matrix.trial_runner import Pace, TrialRunner
from iostall.bench.matrix.trials import Trials
from iostall.bench.recorded import Recorded
from iostall.units import plural

_MAX_ROUNDS_FACTOR = 5  # times the rounds asked for
_RAMP_TRIES = 3


class Stages:
    def __init__(self, runner: TrialRunner) -> None:
        self.runner = runner
        self._trials = Trials()

    def evaluate(self) -> Evaluation:
        return Evaluation(Recorded(self.runner.rank_group.parts()), self._trials)

    def run_phases(
        self, stage: str, names: list[str], pace: Pace | None, *, label: str = "", rounds: int | None = None
    ) -> None:
        """Visit the phases in rounds, so that drift affects all alike. With ``rounds``, undecided ones get no more."""
        runner = self.runner
        least = rounds or self.runner.config.run.rounds
        if any(PHASES[name].is_mixed for name in names):  # their visits hold the baselines
            names = [name for name in names if name != "A"]
        names = sorted(names, key=lambda name: PHASES[name].is_mixed)
        most = rounds or least * _MAX_ROUNDS_FACTOR
        for number in range(1, most + 1):
            if number > least:
                evaluation = self.evaluate()
                names = [name for name in names if _needs_more(evaluation.phase(stage, name))]
            for name in names:
                if runner.has_time_for(stage, name):
                    turn = f"round {number} of {least}" if number <= least else "undecided, once more"
                    runner.progress(f"{label}{turn}: {name}, {PHASES[name]}")
                    runner.visit(stage, name, pace)
            if not any(runner.has_time_for(stage, name) for name in names):
                return

    def run_ramp(self, groups: tuple[int, ...], pace: Pace | None) -> bool:
        """Returns False if a group failed. The run must then put no more load on the storage."""
        for nodes in sorted({1, *groups}):
            for _ in range(_RAMP_TRIES):
                self.runner.progress(f"ramp: {plural(nodes, 'node')}")
                self.runner.visit(RAMP, "C", pace, nodes=nodes)
                verdict = self.evaluate().ramp()[-1].verdict
                if verdict == FAIL:
                    return False
                if verdict != INCONCLUSIVE:
                    break
        return True


def _needs_more(phase: Phase) -> bool:
    """More rounds cure noise, but not a warm cache or a checkpoint that the time limit cuts off."""
    if phase.verdict != INCONCLUSIVE or phase.reason:
        return False
    return any(_is_noisy(check) for check in phase.checks)


def _is_noisy(check: Check) -> bool:
    if check.verdict != INCONCLUSIVE or check.value is None or check.name == "recovery_objective":
        return False
    return not (check.is_floor and check.note)  # a floor with a note was missed because the load was held back
