"""Which recordings are one job, and that no attempt's loss hides behind another's verdict."""

import shutil
from pathlib import Path

import pytest

from iostall.diagnose.diagnosis import diagnose
from iostall.errors import IostallError
from iostall.recording.attempts import group_attempts
from iostall.recording.reader import open_parts
from tests.support.synthetic import FakePart
from tests.support.synthetic_attempts import record

SLURM = {"slurm_job_id": "17"}
REQUEUED = {**SLURM, "slurm_restart_count": "1"}
STEP = {**SLURM, "slurm_step_id": "0"}


def hosts_by_attempt():
    return [sorted(part.host for part in attempt.parts) for attempt in group_attempts(open_parts([Path("rec")])[0])]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"clock": 100}),
        ({}, {"clock": 1}),
        ({}, {"clock": 1, "host": "node1"}),
        ({"job": SLURM}, {"clock": 100, "job": {"slurm_job_id": "18"}}),
        ({"job": STEP}, {"clock": 100, "job": {**SLURM, "slurm_step_id": "1"}}),
        ({"job": SLURM}, {"clock": 100, "job": REQUEUED, "script": "evaluate.py"}),
        ({"world": 2}, {"clock": 1, "host": "node1", "rank": 1, "world": 4}),
        ({"world": 2, "master": "a:1"}, {"clock": 1, "host": "node1", "rank": 1, "world": 2, "master": "b:2"}),
    ],
)
def test_unrelated_recordings_are_refused(first, second):
    record("jobA", slow=True, **first)
    record("jobB", **second)
    with pytest.raises(IostallError, match="`iostall report jobA`, `iostall report jobB`, or `iostall compare jobA"):
        diagnose([Path("jobA"), Path("jobB")])


def test_the_folders_of_a_jobs_nodes_and_restarts_are_one_recording():
    for clock in (0, 100):
        for rank in range(2):
            record(f"node{rank}", f"node{rank}", slow=not clock, rank=rank, world=2, clock=clock, job=SLURM)
    record("node9", "node9", clock=200, job=REQUEUED)
    shutil.copytree("node9", "copy")
    result = diagnose(map(Path, ["node0", "node1", "node9", "copy"])).report
    assert [(other.relation, other.verdict.storage) for other in result.other_attempts] == [
        ("restart", True),
        ("restart", False),
    ]
    assert "but attempt 1 lost 67% to storage." in result.verdict.summary


@pytest.mark.parametrize(
    ("second", "relation"),
    [({"clock": 100}, "rerun"), ({"clock": 1}, "other_job"), ({"clock": 100, "script": "evaluate.py"}, "other_job")],
)
def test_jobs_in_one_folder_are_kept_apart(second, relation):
    record("rec", slow=True)
    record("rec", **second)
    result = diagnose([Path("rec")]).report
    (other,) = result.other_attempts
    assert (result.verdict.cause, len(result.ranks), other.relation) == ("healthy", 1, relation)
    assert other.verdict.lost_fraction == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize("difference", ["script", "master"])
def test_jobs_that_start_together_keep_their_own_nodes(difference):
    for clock, (job, rank) in enumerate([("a", 0), ("b", 1), ("b", 0), ("a", 1)]):
        record("rec", f"{job}{rank}", rank=rank, world=2, clock=clock / 10, **{difference: f"{job}.py"})
    assert hosts_by_attempt() == [["a0", "a1"], ["b0", "b1"]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"world": 2, "master": "localhost:1"}, {"world": 2, "rank": 1, "master": "node0:1", "script": "critic.py"}),
        ({"world": 0}, {"world": 0, "rank": 1}),
        ({"job": STEP}, {"job": STEP}),
        ({}, {"watched": "this node"}),
    ],
)
def test_the_parts_of_one_launch_are_one_attempt(first, second):
    record("rec", "node0", **first)
    record("rec", "node1", clock=1, **second)
    assert hosts_by_attempt() == [["node0", "node1"]]


def test_a_node_that_failed_before_it_had_a_rank_belongs_to_its_job():
    record("rec", world=2)
    FakePart(Path("rec"), "node1").finish()
    assert hosts_by_attempt() == [["node0", "node1"]]
