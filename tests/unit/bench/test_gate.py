"""The matrix's verdicts and remedies, on recordings whose figures are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from iostall.bench.matrix.evaluation import Evaluation
from iostall.bench.matrix.stages import Stages
from iostall.bench.matrix.training_figures import bus_factor
from iostall.bench.matrix.trial_runner import Pace
from iostall.bench.matrix.tuning import Tuner
from iostall.bench.recorded import Recorded
from tests.support.synthetic_matrix import CHECKPOINT_BYTES, COLLECTIVE_BYTES, SECONDS, TWO_RAILS, FakeMatrix


def breaches(result):
    return {(name, c.name) for name, phase in result.phases.items() for c in phase.checks if c.verdict == "fail"}


@pytest.mark.parametrize(("samples", "degradation", "verdict"), [(36_800, 0.08, "fail"), (39_200, 0.02, "pass")])
def test_degradation_from_40_000_samples_a_second(samples, degradation, verdict):
    result = FakeMatrix(training={"samples_per_step": 2000}).run(E={"slower": 1 - samples / 40_000})
    speeds = [result.phases[name].training.samples_per_second for name in "AE"]
    assert speeds == pytest.approx([40_000, samples], rel=0.001)
    assert result.phases["E"].training_degradation == pytest.approx(degradation, abs=0.001)
    assert (result.verdict, result.phases["E"].verdict, result.phases["D"].verdict) == (verdict, verdict, "pass")
    assert result.qualifies_cluster == (verdict == "pass")


def test_a_tail_fails_though_the_median_holds():
    result = FakeMatrix().run(D={"steps": [0.1] * 4 + [0.15]})
    assert breaches(result) == {("D", "step_p95_increase")}
    assert result.phases["D"].step_p95_increase == pytest.approx(0.5, abs=0.01)


def test_a_short_burst_cannot_hide_in_the_median():
    steps = [0.1] * 40 + [0.125] * 3 + [0.1] * 60
    result = FakeMatrix().run(E={"steps": steps, "writing": (4.02, 4.35)})
    assert result.phases["E"].training_degradation == pytest.approx(0.2, abs=0.005)
    assert result.phases["E"].verdict == "fail"


def test_noise_across_the_limit_is_inconclusive():
    run = FakeMatrix(run={"phases": ["E"]})
    run.visit("C")
    for slower in (0.03, 0.07, 0.04, 0.06):
        run.visit("E", slower=slower)
    result = run.finish()
    low, high = result.phases["E"].intervals["training_degradation"]
    assert low < 0.05 < high
    assert result.verdict == "inconclusive"


def test_drift_is_not_mistaken_for_noise():
    run = FakeMatrix(run={"phases": ["E"]})
    run.visit("C")
    for step in (0.1, 0.14, 0.12):
        run.visit("E", steps=[step / 0.9], baseline=[step])
    assert run.finish().phases["E"].intervals["training_degradation"] == pytest.approx((0.1, 0.1), abs=0.003)


def test_too_few_steps_cannot_pass():
    phase = FakeMatrix().run(E={"writing": (1, 2)}).phases["E"]
    assert phase.verdict == "inconclusive"
    assert "steps" in phase.checks[0].note


def test_cached_reads_and_a_single_node_qualify_nothing():
    result = FakeMatrix().run(D={"cached": 0.9, "slower": 0.3})
    assert (result.phases["D"].verdict, result.qualifies_cluster) == ("inconclusive", False)
    assert "page cache" in result.phases["D"].reason
    alone = FakeMatrix("alone", nodes=1).run()
    assert (alone.verdict, alone.qualifies_cluster) == ("pass", False)
    assert alone.caveats[0] == "this run qualifies no cluster: it ran on a single node"


@pytest.mark.parametrize(
    ("gate", "terms", "expected"),
    [
        ({"min_write_throughput": "20GB/s"}, {"rate": 3e9}, "write_throughput"),
        ({"min_read_throughput": "150MB/s"}, {"rate": 5e7}, "read_throughput"),
        ({"storage_p99": "50ms"}, {"latency": 0.08}, "read_p99"),
        ({"storage_p99_increase": "50%"}, {"latency": 0.002}, "storage_p99_increase"),
        ({"storage_degradation": "20%"}, {"rate": 7e7}, "storage_degradation"),
        ({"retries": 0}, {"retransmits": 1}, "retries"),
        ({"gpu_idle": "31%"}, {"slower": 0.04}, "gpu_idle"),
        ({"all_reduce_factor": 1.1}, {"slower": 0.04}, "all_reduce_factor"),
        ({"waits_over_1s": "1%"}, {"latency": 1.5}, "waits_over_1s"),
        ({"recovery_objective": "20s"}, {"checkpoint": {"end_seconds": 21}}, "recovery_objective"),
        ({"min_read_iops": 1000}, {}, "read_iops"),
    ],
)
def test_each_settable_limit_can_fail(gate, terms, expected):
    assert ("F", expected) in breaches(FakeMatrix(gate=gate).run(F=terms))
    if terms and expected != "write_throughput":
        assert FakeMatrix("calm", gate=gate).run().verdict == "pass"


def test_a_floor_above_the_ceiling_proves_nothing():
    result = FakeMatrix(gate={"min_read_throughput": "1GB/s"}, safety={"max_read_rate": "200MB/s"}).run()
    assert result.verdict == "inconclusive"


def test_a_policy_hides_no_floor_and_a_time_limit_gives_no_pass():
    paced = {"pace": Pace(2, 2e8)}
    result = FakeMatrix(gate={"min_write_throughput": "20GB/s"}).run(C=paced, E=paced, F=paced)
    assert (result.verdict, result.phases["C"].checks[-1].name) == ("inconclusive", "write_throughput")
    cut = FakeMatrix("cut")
    cut.note("stopped", reason="the time limit was reached", cause="time_limit")
    assert cut.run().verdict == "inconclusive"


def test_bandwidths_are_those_of_nccl_tests():
    assert [bus_factor(name, 8) for name in ("all_reduce", "all_gather", "reduce_scatter")] == [1.75, 0.875, 0.875]
    (call,) = FakeMatrix(nodes=4).run().phases["A"].training.collectives
    assert call.algorithm_bytes_per_second == pytest.approx(COLLECTIVE_BYTES / 0.03, rel=0.01)
    assert call.bus_bytes_per_second == pytest.approx(1.5 * call.algorithm_bytes_per_second)


ONE_SLOT = {"pcie_root_port": "0000:00:01.0", "pcie_bytes_per_second": 1e9}


@pytest.mark.parametrize(
    ("links", "terms", "code", "remedy"),
    [
        (None, {}, "link.saturated", "VLANs and QoS add no bandwidth"),
        ({"eth0": {"bytes_per_second": None}}, {}, "path.unknown", "not ruled out"),
        (TWO_RAILS, {}, "link.hot", "idle interface"),
        (TWO_RAILS, {"link": "eth1"}, "path.tail", "QoS"),
        (TWO_RAILS, {"link": "eth1", "retransmits": 300}, "path.loss", "Stagger"),
        (TWO_RAILS, {"link": "eth1", "busy": 87}, "host.cpu", "CPU contention"),
        (TWO_RAILS, {"link": "eth1", "busy": 83, "retransmits": 80}, "path.tail", "QoS"),
        ({"eth0": ONE_SLOT, "eth1": ONE_SLOT}, {"link": "eth1", "rate": 6e8}, "pcie.hot", "root port"),
    ],
)
def test_the_remedy_matches_the_constraint(links, terms, code, remedy):
    (constraint,) = FakeMatrix(links=links).run(E={"slower": 0.2, **terms}).constraints
    assert (constraint.code, constraint.phases) == (code, ["E"])
    assert remedy in constraint.remedy
    assert "run the matrix again" in constraint.remedy


class Model:
    """Stands in for the trial runner. ``harm`` gives the degradation for some writers and their rate."""

    FREE_RATE = 4e8

    def __init__(self, harm, **settings):
        self.run, self.harm = FakeMatrix(nodes=4, run={"phases": ["E"], "rounds": 1}, **settings), harm
        self.config, self.progress = self.run.config, lambda _: None
        self.rank_group = SimpleNamespace(nodes=self.run.parts, parts=self.run.opened, note=self.run.note)
        self.has_time_for, self.launch_loop = lambda *_: True, lambda: None

    def visit(self, stage, phase, pace=None, *, nodes=4, whole=True):
        writers, rate = pace.writers if pace else nodes, (pace and pace.bytes_per_second) or self.FREE_RATE
        finished = {"complete": True, "bytes": 4 * CHECKPOINT_BYTES, "end_seconds": 4 * CHECKPOINT_BYTES / rate}
        terms = {
            "rate": rate / nodes,
            "slower": self.harm(writers, rate),
            "checkpoint": finished if whole and pace else {},
        }
        self.run.visit(phase, stage=stage, pace=pace, nodes=nodes, **terms)


def test_tuning_finds_the_highest_rate_with_a_margin():
    policy = Tuner(Stages(Model(lambda _, rate: 0.05 * rate / 1e8))).tune()
    assert (policy.writes.max_writers, policy.writes.free_bytes_per_second) == (4, Model.FREE_RATE)
    assert 0.6e8 < policy.writes.continuous_bytes_per_second < 0.8e8
    assert (policy.overlaps.writes, policy.overlaps.reads, policy.fingerprint.nodes) == (True, False, 4)


def test_tuning_takes_fewer_writers_where_many_always_hurt():
    policy = Tuner(Stages(Model(lambda writers, _: 0.2 if writers > 2 else 0))).tune()
    assert (policy.writes.max_writers, policy.writes.continuous_bytes_per_second) == (2, Model.FREE_RATE)


def test_no_policy_where_the_safe_rate_misses_the_recovery_objective():
    model = Model(lambda _, rate: 0.05 * rate / 1e8, gate={"recovery_objective": "20s"})
    assert Tuner(Stages(model)).tune() is None
    tuning = Evaluation(Recorded(model.run.opened())).result().tuning
    assert not tuning.confirmed
    assert "recovery objective" in tuning.summary


def test_the_ramp_stops_at_the_first_group_that_fails():
    run = FakeMatrix(nodes=8)
    runner = SimpleNamespace(
        rank_group=SimpleNamespace(parts=run.opened),
        progress=lambda _: None,
        visit=lambda stage, phase, _, nodes: run.visit(phase, stage=stage, nodes=nodes, rate=min(1e8, 2e8 / nodes)),
    )
    assert not Stages(runner).run_ramp((2, 4, 8), None)
    result = run.finish()
    assert [(group.nodes, group.verdict) for group in result.ramp] == [(1, "pass"), (2, "pass"), (4, "fail")]
    assert np.allclose(list(result.ramp[-1].node_bytes_per_second.values()), [5e7] * 4)
    assert (result.ramp[-1].checkpoint_seconds, result.constraints[0].code) == (SECONDS, "uplink.saturated")
