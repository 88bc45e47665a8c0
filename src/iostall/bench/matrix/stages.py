"""Series of visits that go on until they have an answer: the phases, and the ramp."""

from iostall.bench.matrix.evaluation import Evaluation
from iostall.bench.matrix.phases import PHASES, RAMP
from iostall.bench.matrix.result import FAIL, INCONCLUSIVE, Phase
from iostall.bench.matrix.trial_runner import Pace, TrialRunner
from iostall.bench.matrix.trials import Trials
from iostall.bench.recorded import Recorded
from iostall.units import plural

_PATIENCE = 5  # times the rounds asked for
_RAMP_TRIES = 3


class Stages:
    def __init__(self, conductor: TrialRunner) -> None:
        self.conductor, self._trials = conductor, Trials()

    def evaluate(self) -> Evaluation:
        return Evaluation(Recorded(self.conductor.crew.parts()), self._trials)

    def run_phases(
        self, stage: str, names: list[str], pace: Pace | None, *, label: str = "", rounds: int | None = None
    ) -> None:
        """Round after round, so that drift meets all phases alike. With ``rounds``, just so many, decided or not."""
        conductor, least = self.conductor, rounds or self.conductor.config.run.rounds
        if any(PHASES[name].is_mixed for name in names):  # their visits hold the baselines
            names = [name for name in names if name != "A"]
        names = sorted(names, key=lambda name: PHASES[name].is_mixed)
        for number in range(1, (rounds or least * _PATIENCE) + 1):
            if number > least:
                evaluation = self.evaluate()
                names = [name for name in names if _needs_more(evaluation.phase(stage, name))]
            for name in names:
                if conductor.has_time_for(stage, name):
                    turn = f"round {number} of {least}" if number <= least else "undecided, once more"
                    conductor.progress(f"{label}{turn}: {name}, {PHASES[name]}")
                    conductor.visit(stage, name, pace)
            if not any(conductor.has_time_for(stage, name) for name in names):
                return

    def run_ramp(self, groups: tuple[int, ...], pace: Pace | None) -> bool:
        """False if a group failed, after which no more load is due."""
        for nodes in sorted({1, *groups}):
            for _ in range(_RAMP_TRIES):
                self.conductor.progress(f"ramp: {plural(nodes, 'node')}")
                self.conductor.visit(RAMP, "C", pace, nodes=nodes)
                verdict = self.evaluate().ramp()[-1].verdict
                if verdict == FAIL:
                    return False
                if verdict != INCONCLUSIVE:
                    break
        return True


def _needs_more(phase: Phase) -> bool:
    """More rounds cure noise, but not a warm cache or a checkpoint that the time limit cuts off."""
    noisy = [
        one
        for one in phase.checks
        if one.verdict == INCONCLUSIVE
        and one.name != "recovery_objective"
        and one.value is not None
        and not (one.is_floor and one.note)
    ]
    return phase.verdict == INCONCLUSIVE and not phase.reason and bool(noisy)
