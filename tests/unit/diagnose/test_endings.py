"""How frameworks end a job: a checkpoint in several files, and then one more evaluation."""

from pathlib import Path

import numpy as np
import pytest

from iostall.diagnose.comparison import compare
from iostall.diagnose.diagnosis import diagnose
from iostall.recording.schema import Kind
from tests.support.synthetic import FakePart, events

STEPS, FILE_SECONDS, EVALUATION_WAIT_SECONDS = 12, np.array([1.5, 2.4, 0.1]), 2.0


def trained(*, saves_midway):
    """Steps of 100 ms. Each checkpoint is three files and 3 GB."""
    part, compute = FakePart(Path("rec")), np.full(STEPS, 0.1)
    compute[5] += FILE_SECONDS.sum() * saves_midway
    owner = part.rank(wait=np.zeros(STEPS), compute=compute)
    part.note("label", owner=owner, label=2, name="torch.save")
    file_starts = 0.01 + np.cumsum(FILE_SECONDS) - FILE_SECONDS
    start = np.concatenate([end + file_starts for end in part.step_end[[4] * saves_midway + [-1]]])
    seconds = np.resize(FILE_SECONDS, len(start))
    saves = events(Kind.CHECKPOINT, start, seconds, tid=1, label=2, cpu_ns=seconds * 1e9, bytes=10**9)
    evaluation = events(Kind.WAIT, start[-1:] + 0.11, EVALUATION_WAIT_SECONDS, tid=1, label=1)
    part.writer.add_packed("events", np.concatenate([saves, evaluation]).tobytes(), owner)
    part.seconds += 8
    part.finish()
    return diagnose([Path("rec")])


def test_the_only_checkpoint_is_not_lost_time_though_a_stall_follows_it():
    report = trained(saves_midway=False).report
    assert report.verdict.lost_seconds == pytest.approx(EVALUATION_WAIT_SECONDS, abs=0.05)
    assert report.steps.total_seconds == pytest.approx(1.1 + EVALUATION_WAIT_SECONDS, abs=0.05)


def test_the_files_of_one_checkpoint_are_one_pause():
    finding = trained(saves_midway=True).report.findings[0]
    assert (finding.cause, finding.lost_seconds) == ("checkpoint.serialize", pytest.approx(8))
    assert finding.evidence[0] == "2 pauses in torch.save took 4 s each on average, for 3 GB"


def test_a_comparison_does_not_take_the_ending_for_a_step():
    side = "rec", trained(saves_midway=False)
    assert compare(side, side).metrics["step_p95_seconds"].before == pytest.approx(0.1)
