"""Many made-up recordings in one view."""

import json
import os
import shutil
from pathlib import Path

import pytest

from iostall.diagnose.diagnosis import diagnose
from iostall.fleet import gathering
from iostall.fleet.digest import Digest
from iostall.fleet.digesting import digest_recording
from iostall.fleet.gathering import gather_fleet
from iostall.render.fleet import describe_mount
from iostall.system.pool import free_cpus
from iostall.units import format_moment
from tests.support.synthetic import WALL
from tests.support.synthetic_bills import attempt, tenant

pytestmark = pytest.mark.usefixtures("own_cache")
TIMES = (20, 60, 100, 140, 180)


def fleet(*folders):
    return gather_fleet([Path(folder) for folder in folders or ["jobs"]], None, lambda *_: None)


def pairs():
    return [(storm.stalled_job, storm.saving_job) for storm in fleet().storms]


def test_jobs_mounts_hosts_and_causes_are_ranked_by_gpu_hours():
    tenant("jobs/team/small", steady_wait=0.3, point="/scratch", server="other")
    tenant("jobs/large", steady_wait=0.1, ranks=4)
    tenant("jobs/elsewhere", steady_wait=0.1, ranks=2)
    tenant("jobs/healthy")
    found = fleet()
    assert [job.name for job in found.jobs] == ["jobs/large", "jobs/elsewhere", "jobs/team/small", "jobs/healthy"]
    assert found.jobs[0].gpu_hours_lost == pytest.approx(diagnose([Path("jobs/large")]).report.verdict.gpu_hours_lost)
    assert [(mount.mount, mount.jobs) for mount in found.mounts] == [
        ("/data", ["jobs/large", "jobs/elsewhere"]),
        ("/scratch", ["jobs/team/small"]),
    ]
    assert [host.host for host in found.hosts] == ["large", "elsewhere", "small"]
    for entries in (found.jobs, found.hosts, found.causes):
        assert sum(entry.gpu_hours_lost for entry in entries) == pytest.approx(found.gpu_hours_lost)
    assert (found.causes[0].storage, found.storms, found.unreadable) == (True, [], [])


def test_a_storm_names_the_pair_and_no_bystander():
    tenant("jobs/reader", stalls=TIMES)
    tenant("jobs/saver", saves=TIMES, point="/checkpoints")
    tenant("jobs/at-other-times", saves=(40, 80, 120, 160))
    tenant("jobs/partly-in-step", saves=(62, 102, 142))
    tenant("jobs/on-another-server", saves=TIMES, server="other")
    tenant("jobs/on-another-day", saves=TIMES, clock=86400)
    assert pairs() == [("jobs/reader", "jobs/saver")]
    storm = fleet().storms[0]
    assert (storm.mount, storm.server, storm.stalled_saves) == ("/data", "nas", 5)
    assert storm.lost_seconds == pytest.approx(20, rel=0.2)


def test_two_savers_at_different_times_are_both_named():
    tenant("jobs/reader", stalls=(*TIMES, 40, 80, 120))
    tenant("jobs/first", saves=TIMES)
    tenant("jobs/second", saves=(40, 80, 120))
    assert pairs() == [("jobs/reader", "jobs/first"), ("jobs/reader", "jobs/second")]


@pytest.mark.parametrize("reader", [{"steady_wait": 0.3}, {"stalls": (20, 45, 75, 125, 165)}, {}])
def test_steady_slowness_and_a_chance_meeting_are_no_storm(reader):
    tenant("jobs/reader", **reader)
    tenant("jobs/saver", saves=TIMES)
    tenant("jobs/once", saves=(20,))
    assert pairs() == []


def test_a_job_is_no_storm_for_itself():
    tenant("jobs/alone", stalls=TIMES, saves=TIMES)
    assert pairs() == []


def test_a_recording_is_divided_into_jobs_and_a_copy_counts_once():
    end = attempt(0, folder="jobs/rec", restart=0, exit_code=-9, steps=17, saves=[(10, "/run/10.pt")])
    end = attempt(end + 5, folder="jobs/rec", restart=1, loads=["/run/10.pt"])
    attempt(end + 5, folder="jobs/rec", script="other.py")
    shutil.copytree("jobs/rec", "jobs/rec-copy")
    os.symlink(".", "jobs/loop")
    jobs = sorted(fleet("jobs", "jobs/rec").jobs, key=lambda job: job.name)
    assert [(job.name, job.attempts) for job in jobs] == [("jobs/rec@2", [1, 2]), ("jobs/rec@3", [3])]
    assert jobs[0].gpu_hours_redone == pytest.approx(7 / 3600, rel=0.01)


def test_damaged_recordings_do_not_stop_the_rest():
    tenant("jobs/good", steady_wait=0.1)
    (tenant("jobs/torn") / "manifest.json").write_text("{")
    (tenant("jobs/emptied") / "journal.jsonl").unlink()
    manifest = tenant("jobs/newer") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    Path("jobs/dataset").mkdir()
    Path("jobs/dataset/manifest.json").write_text("{}")
    found = fleet()
    assert [job.name for job in found.jobs] == ["jobs/good"]
    reasons = {entry.recording: entry.reason for entry in found.unreadable}
    assert list(reasons) == ["jobs/emptied", "jobs/newer", "jobs/torn"]
    assert "upgrade iostall" in reasons["jobs/newer"]


def die_on_one(recording):
    if recording.name == "fatal":
        os._exit(1)
    return digest_recording(recording)


def test_a_recording_that_kills_its_reader_does_not_stop_the_rest(monkeypatch):
    for name in ("a", "fatal", "z"):
        tenant(f"jobs/{name}")
    monkeypatch.setattr(gathering, "digest_recording", die_on_one)
    found = fleet()
    assert sorted(job.name for job in found.jobs) == ["jobs/a", "jobs/z"]
    assert [entry.recording for entry in found.unreadable] == ["jobs/fatal"]


def test_only_what_has_changed_is_diagnosed_again():
    tenant("jobs/reader", stalls=TIMES)
    growing = tenant("jobs/saver", saves=TIMES)
    diagnosed = []

    def again():
        diagnosed.clear()
        return gather_fleet([Path("jobs")], None, lambda done, _: diagnosed.append(done))

    first = again()
    assert (again(), diagnosed) == (first, [])
    (growing / "threads-0.bin").write_bytes(b"")
    assert (again().storms, diagnosed) == ([], [1])
    for entry in Path(os.environ["XDG_CACHE_HOME"], "iostall/fleet").iterdir():
        entry.write_bytes(b"damaged")
    assert (len(again().jobs), diagnosed) == (2, [1, 2])


def test_broken_links_beside_a_recording_hide_neither_it_nor_its_changes():
    end = attempt(0, folder="jobs/rec", restart=0, exit_code=-9)
    Path("jobs/rec/checkpoints").mkdir()
    os.symlink("gone", "jobs/rec/checkpoints/latest")
    os.symlink("loop", "jobs/loop")
    assert [job.attempts for job in fleet().jobs] == [[1]]
    attempt(end + 5, folder="jobs/rec", restart=1)
    assert [job.attempts for job in fleet().jobs] == [[1, 2]]


def test_an_attempt_without_steps_costs_gpu_hours_too():
    first = attempt(0, folder="jobs/rec", restart=0, exit_code=1, steps=0)
    end = attempt(first + 5, folder="jobs/rec", restart=1)
    assert fleet().gpu_hours == pytest.approx((end - 5) / 3600, rel=0.001)


def test_a_bucket_is_one_mount_and_can_have_storms():
    tenant("jobs/reader", stalls=TIMES, point="s3://images")
    tenant("jobs/saver", saves=TIMES, point="s3://images")
    tenant("jobs/elsewhere", saves=TIMES, point="s3://models")
    assert pairs() == [("jobs/reader", "jobs/saver")]
    assert describe_mount(fleet().mounts[0]) == "s3://images"


def say_free_cpus(_recording):
    return Digest([], [str(free_cpus())])


def test_the_workers_start_no_pools_of_their_own(monkeypatch):
    tenant("jobs/one")
    monkeypatch.setattr(gathering, "digest_recording", say_free_cpus)
    assert [entry.reason for entry in fleet().unreadable] == ["1"]


def test_the_command(cli):
    tenant("jobs/[red]\x1b[2Jold", steady_wait=0.1)
    tenant("jobs/new", steady_wait=0.1, clock=86400)
    printed = cli("fleet", "jobs").out
    assert "[red]" in printed
    assert "\x1b" not in printed
    result = json.loads(cli("fleet", "jobs", "--json", "--since", format_moment(WALL + 3600)).out)
    assert [job["name"] for job in result["jobs"]] == ["jobs/new"]
    Path("empty").mkdir()
    for arguments, message in (
        (["absent"], "does not exist"),
        (["empty"], "no recording"),
        (["jobs", "--since=x"], "7d"),
    ):
        refused = cli("fleet", *arguments)
        assert (refused.code, message in refused.err) == (2, True)
