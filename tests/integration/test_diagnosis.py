"""`iostall report` and `iostall compare`, on recordings whose truth is known exactly."""

import json
from pathlib import Path

import numpy as np
import pytest

from iostall.recording.schema import State
from tests.support.running import iostall, report
from tests.support.synthetic import WALL, FakePart
from tests.support.synthetic_jobs import REC, STEPS, cluster, diagnosis, steady


def test_several_directories_are_joined_and_a_copy_counts_once():
    for part in cluster(directories=(Path("a"), Path("b"))):
        part.finish()
    result = report("a", "b", "a")
    assert (len(result["ranks"]), result["run"]["attempts"], result["verdict"]["rank"]) == (4, 1, 3)
    assert any("rank 2-3 of 4" in gap for gap in report("a")["missing"])


def test_a_requeued_job_is_a_new_attempt():
    for part in cluster(job={"slurm_job_id": "17"}):
        part.finish()
    again = FakePart(REC, "node9", clock=1, job={"slurm_job_id": "17", "slurm_restart_count": "1"})
    again.rank(wait=steady(0.0)[:50])
    again.finish()
    latest, first = report(), report("rec", "--attempt", 1)
    assert (latest["run"]["attempt"], latest["run"]["slurm_job_id"], latest["steps"]["count"]) == (2, "17", 50)
    assert (first["run"]["attempts"], len(first["ranks"])) == (2, 4)
    assert "no attempt 3" in iostall("report", "rec", "--attempt", 3).stderr


def test_since_and_until():
    part = FakePart(REC)
    part.rank(wait=np.where(np.arange(STEPS) < 100, 0.0, 0.1), cpu=0.8)
    part.finish()
    assert report("rec", "--until", "11s")["verdict"]["cause"] == "healthy"
    late = report("rec", "--since", "2027-01-15T08:00:20Z")
    assert late["run"]["started_unix_seconds"] == WALL
    assert (late["verdict"]["lost_fraction"], late["steps"]["count"]) == (
        pytest.approx(0.5, abs=0.02),
        pytest.approx(59, abs=1),
    )
    for option, message in (("2027-01-15T08:00:20", "time zone"), ("soon", "is not a time"), ("3h", "leave nothing")):
        result = iostall("report", "rec", "--since", option)
        assert (result.returncode, message in result.stderr) == (2, True)


def test_the_summary_fits_one_screen_and_names_stay_text():
    parts = [FakePart(REC, f"[red]\x1b[2Jnode{number}") for number in range(2)]
    for rank in range(8):
        part, state = parts[rank // 4], [State.READ, State.METADATA, State.SLEEP, State.FAULT][rank % 4]
        part.note("limit", text=f"limit number {rank}")
        part.rank(
            rank,
            8,
            wait=steady(0.1),
            collective=0.01,
            cpu=0.2,
            blocked=0.6,
            on=(state, part.mount(f"/[bold]/{'long/' * 9}{rank}")),
            request_bytes=4096,
        )
    diagnosis(*parts)
    terminal = iostall(
        "report", "rec", env={"COLUMNS": "80", "FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm"}
    ).stdout
    assert len(terminal.splitlines()) <= 24
    everything = iostall("report", "rec", "--all").stdout
    assert all(piece in everything for piece in ("[red]\\x1b[2Jnode", "/[bold]/", "limit number 7", "Cause 3"))
    assert "\x1b" not in everything


def compare(before, after, ranks=(1, 1)):
    for seed, (name, compute, world) in enumerate(zip("ab", (before, after), ranks, strict=True)):
        part, noise = FakePart(Path(name)), np.random.default_rng(seed).uniform(0.8, 1.2, STEPS)
        for rank in range(world):
            part.rank(rank, world, wait=steady(0.001), compute=compute * noise, collective=0.001)
        part.finish()
    assert "95% interval" in iostall("compare", "a", "b").stdout
    return json.loads(iostall("compare", "a", "b", "--json").stdout)


@pytest.mark.parametrize(("after", "outcome"), [(0.1, "faster"), (0.2, "indistinguishable"), (0.25, "slower")])
def test_compare(after, outcome):
    result = compare(0.2, after)
    speed = result["metrics"]["steps_per_second"]
    assert (result["schema"], result["outcome"]) == (1, outcome)
    assert speed["ratio_low"] < 0.202 / (after + 0.002) < speed["ratio_high"] < 1.1 * speed["ratio_low"]


def test_compare_one_gpu_with_many():
    metrics = compare(0.2, 0.25, ranks=(1, 4))["metrics"]
    assert metrics["samples_per_second"]["ratio"] == pytest.approx(3.2, rel=0.03)
    assert metrics["samples_per_second_per_rank"]["ratio"] == pytest.approx(0.8, rel=0.03)


def test_too_few_steps_cannot_be_compared():
    part = FakePart(REC)
    part.rank(wait=steady(0.1)[:5])
    part.finish()
    result = iostall("compare", "rec", "rec")
    assert (result.returncode, "5 steps" in result.stderr) == (3, True)
