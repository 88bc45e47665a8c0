"""Start-up, logs and caches, on recordings whose truth is known exactly. The steps take 20 s."""

import json

import numpy as np
import pytest

from iostall.bench.handoff.contents import copy_recording
from iostall.diagnose.diagnosis import diagnose
from iostall.diagnose.scope import scope_of
from iostall.formats.file_kinds import kinds_of
from iostall.recording import schema
from iostall.recording.reader import open_parts
from iostall.recording.schema import Flag, Kind, State
from iostall.render.html.pages import job_page
from iostall.render.summary import show_summary
from iostall.render.terminal import make_console
from iostall.stage.counters import COUNTERS
from tests.support.synthetic import START_NS, FakePart, events, table
from tests.support.synthetic_jobs import REC, STEPS, diagnosis

WEIGHTS = "/data/llama/model.safetensors"


class Job:
    """Its ranks import for ``import_seconds``, and take their first step at ``startup_seconds``."""

    def __init__(self, startup_seconds, import_seconds=5, *, ranks=1, fstype="nfs4", wait=0.0, run_queue_seconds=0):
        self.part = FakePart(REC)
        self.target = self.part.mount(fstype=fstype)
        self.part.note("table", name="startup", columns=schema.STARTUP)
        waits = np.full(STEPS + 1, wait)
        compute = np.full(STEPS + 1, 0.1 - wait)
        compute[0] = startup_seconds - 1 - wait
        for rank in range(ranks):
            self.owner = self.part.rank(rank, ranks, wait=waits, compute=compute, cpu=4 * wait, collective=1e-6)
            pauses = [int(import_seconds * 1000), int(startup_seconds * 1000)]
            times = {"start_ns": START_NS, "run_queue_ns": int(run_queue_seconds * 1e9), "between_imports_ms": pauses}
            self.part.note("startup", owner=self.owner, **times)

    def file(self, path, written=False):
        kind = kinds_of(path, "/data")[written].value
        return self.part.define("file", target=self.target, path=path, kind=kind, written=written)

    def sampled(self, start, end, state, path=None, *, pid=100, main=True, share=1.0, written=False):
        file = self.file(path, written) if path else 0
        times = START_NS + np.arange(start, end) * 10**9
        values = {"window_seconds": 1, "seconds": share, "pid": pid, "file": file, "main": main, "state": state}
        self.part.writer.add_packed("startup", table(schema.STARTUP, len(times), time_ns=times, **values).tobytes())
        return file

    def took_batches(self, start, count, *, each, between):
        starts = start + np.arange(count) * (each + between)
        flags = np.where(np.arange(count), 0, Flag.FIRST)
        rows = events(Kind.WAIT, starts, each, tid=1, label=1, flags=flags)
        self.part.writer.add_packed("events", rows.tobytes(), self.owner)

    def report(self):
        return diagnosis(self.part)


@pytest.mark.parametrize(
    ("path", "state", "cause", "advice"),
    [
        (WEIGHTS, State.FAULT, "startup.weights", "`iostall stage fill /data/llama --include '*.safetensors'`"),
        ("/data/a run/checkpoint-9/optimizer.pt", State.READ, "startup.restore", "only its own shard"),
        ("/data/env/lib/python3.11/site-packages/a.py", State.METADATA, "startup.imports", "packages in /data/env on"),
        ("/data/.triton/cache/a/b.ptx", State.WRITE, "startup.cache", "export TRITON_CACHE_DIR=/var/tmp/"),
        ("/data/.cache/matplotlib/a.json", State.WRITE, "startup.cache", "copy your matplotlibrc"),
        ("/data/imagenet/n01", State.METADATA, "startup.data", "List the dataset once"),
        ("/data/corpus/a/b.parquet", State.READ, "startup.data", "--stage /data/corpus "),
    ],
)
def test_each_kind_of_file_has_its_cause_and_remedy(path, state, cause, advice):
    job = Job(40)
    job.sampled(5, 35, state, path, written=state == State.WRITE)
    report = job.report()
    (finding,) = report.findings
    assert (report.verdict.cause, report.verdict.storage, report.verdict.mount) == (cause, True, "/data")
    assert (finding.path, advice in finding.remedy) == (path, True)
    # The 5 s of imports are left out, and the other 5 s of start-up are not.
    assert (finding.lost_seconds, finding.lost_fraction) == pytest.approx((30, 30 / 55), rel=0.03)
    assert report.verdict.lost_fraction == pytest.approx(finding.lost_fraction, abs=0.001)


@pytest.mark.parametrize(("path", "state"), [("/data/site-packages/a.so", State.READ), ("/data/ld.map", State.FAULT)])
def test_imports_from_a_cold_local_disk_are_not_lost(path, state):
    job = Job(61, import_seconds=60, fstype="ext4")
    job.sampled(0, 60, state, path)
    assert job.report().verdict.cause == "healthy"


def test_folders_that_an_import_searches_belong_to_it():
    job = Job(31, import_seconds=30)
    job.sampled(0, 30, State.METADATA, "/data/project")
    assert job.report().verdict.cause == "startup.imports"


def test_ranks_that_load_at_once_lose_the_time_once():
    job = Job(26, ranks=4)
    for rank in range(3):
        job.sampled(5, 25, State.READ, WEIGHTS, pid=100 + rank)
    job.sampled(5, 25, State.LOCK, pid=103)
    (finding,) = job.report().findings
    assert (finding.lost_seconds, finding.ranks) == (pytest.approx(20), [0, 1, 2])


@pytest.mark.parametrize(("state", "seconds"), [(State.LOCK, 15), (State.RUNNING, 0)])
def test_other_threads_count_only_while_the_main_one_waits(state, seconds):
    job = Job(26, import_seconds=25)
    job.sampled(5, 25, state)
    job.sampled(5, 25, State.READ, WEIGHTS, main=False, share=3)
    job.sampled(5, 25, State.RUNNING, main=False)
    assert job.report().verdict.lost_seconds == pytest.approx(seconds, abs=0.1)


def test_a_script_that_copies_before_python_starts():
    job = Job(26, import_seconds=25)
    job.sampled(0, 20, State.READ, "/data/images.tar", pid=7)
    job.sampled(20, 26, State.RUNNING)
    verdict = job.report().verdict
    assert (verdict.cause, verdict.lost_seconds) == ("startup.data", pytest.approx(20, abs=1))


@pytest.mark.parametrize("path", [WEIGHTS, "/data/images.tar"])
@pytest.mark.parametrize("is_python", [False, True])
def test_staging_is_advised_only_for_a_child_that_runs_python(path, is_python):
    job = Job(26)
    job.sampled(5, 25, State.PIPE)
    file = job.sampled(5, 25, State.READ, path, pid=7)
    if is_python:
        job.part.note("line", file=file, path="/home/prepare.py", line=1, function="main")
    (finding,) = job.report().findings
    assert ("iostall run --stage" in finding.remedy, "rsync" in finding.remedy) == (is_python, not is_python)


def test_a_compilers_cache_is_not_sent_where_its_libraries_cannot_be_loaded():
    job = Job(26, fstype="ext4")
    job.sampled(5, 25, State.READ, "/data/.triton/cache/a/b.so")
    (finding,) = job.report().findings
    assert "not mounted noexec: set TRITON_CACHE_DIR" in finding.remedy


def test_several_hangs_in_start_up_all_count_and_the_shares_add_up():
    job = Job(36)
    job.sampled(5, 35, State.READ, WEIGHTS)
    hang = {"owner": 0, "tid": 1, "target": job.target, "state": State.READ, "path": WEIGHTS}
    for start, end in ((5, 17), (17, 26), (26, 35)):
        job.part.note("hung", end, since_ns=START_NS + start * 10**9, ended=True, **hang)
    report = job.report()
    seconds = {finding.cause: finding.lost_seconds for finding in report.findings}
    assert seconds == pytest.approx({"startup.weights": 18, "storage.hung": 12}, abs=0.3)
    shares = sum(finding.lost_fraction for finding in report.findings)
    assert shares == pytest.approx(report.verdict.lost_fraction, abs=0.005)


def test_a_hang_in_start_up_counts_once():
    job = Job(26)
    job.sampled(5, 25, State.READ, WEIGHTS)
    hang = {"owner": 0, "tid": 1, "target": job.target, "state": State.READ, "path": WEIGHTS}
    job.part.note("hung", 25, since_ns=START_NS + 5 * 10**9, ended=True, **hang)
    verdict = job.report().verdict
    assert (verdict.cause, verdict.lost_seconds) == ("storage.hung", pytest.approx(20, abs=0.2))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"startup_seconds": 45}, "startup.other"),
        ({"startup_seconds": 12}, "healthy"),
        ({"startup_seconds": 45, "import_seconds": 44}, "healthy"),
        ({"startup_seconds": 45, "run_queue_seconds": 36}, "healthy"),  # a loaded machine
        ({"startup_seconds": 45, "wait": 0.03}, "loader.cpu"),  # a short trial is about its steps
        ({"startup_seconds": 600, "wait": 0.03}, "startup.other"),
    ],
)
def test_a_long_start_without_files(settings, cause):
    verdict = Job(**settings).report().verdict
    assert (verdict.cause, verdict.storage) == (cause, False)
    if cause == "loader.cpu":
        assert verdict.lost_fraction == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(("between", "cause"), [(0.001, "startup.skip"), (0.08, "startup.data")])
def test_batches_are_skipped_only_if_the_loop_does_not_work_on_them(between, cause):
    job = Job(26, import_seconds=1)
    job.took_batches(1.01, 240, each=0.1 - between, between=between)
    job.sampled(5, 25, State.READ, "/data/images/1.jpg", share=1 - 10 * between)
    report = job.report()
    assert cause in [finding.cause for finding in report.findings]
    if cause == "startup.skip":
        assert (report.verdict.storage, report.verdict.lost_seconds) == (False, pytest.approx(24, abs=0.3))


@pytest.mark.parametrize(
    ("state", "advice"), [(State.FAULT, "`iostall stage fill /data/set`"), (State.READ, "smaller shuffle buffer")]
)
def test_a_first_batch_that_waits_for_the_copy_of_a_map_is_told_to_fill_first(state, advice):
    job = Job(26, import_seconds=1)
    job.took_batches(1.01, 1, each=24, between=0)
    job.sampled(2, 25, state, "/data/set/data.mdb")
    moved = {"sources": ["/data/set"], "missed_bytes": 10**9, "background_bytes": 10**9}
    job.part.note("stage", **dict.fromkeys(COUNTERS, 0) | moved)
    (finding,) = [finding for finding in job.report().findings if finding.cause == "startup.data"]
    assert advice in finding.remedy


def test_a_start_that_waits_for_the_cache_is_told_to_fill_it_and_not_to_change_its_code():
    job = Job(40)
    job.sampled(5, 35, State.READ, "/data/set/train.bin")
    job.part.note("stage", **dict.fromkeys(COUNTERS, 0) | {"sources": ["/data/set"], "missed_bytes": 10**9})
    (finding,) = job.report().findings
    assert finding.remedy.startswith("These files are staged: fill the cache before the job")


def test_an_evaluation_before_the_first_step_is_not_lost():
    job = Job(45, import_seconds=1)
    job.took_batches(1.01, 430, each=0.001, between=0.099)
    assert job.report().verdict.cause == "healthy"


@pytest.mark.parametrize(("loaded", "cause"), [("last.pt", "startup.skip"), ("model.pt", "startup.other")])
def test_a_slow_first_fetch_is_skipping_only_after_a_restore(loaded, cause):
    job = Job(26, import_seconds=1)
    times = {"start_ns": START_NS, "run_queue_ns": 0, "between_imports_ms": [1000, 26000]}
    job.part.note("startup", owner=job.owner, **times)
    job.part.note("loaded", owner=job.owner, path=loaded, key=1, start_ns=START_NS, duration_ns=1000)
    rows = [events(Kind.LOADER_START, [2], 0.01, tid=1, label=1), events(Kind.FETCH, [2.1], 23, tid=2)]
    job.part.writer.add_packed("events", np.concatenate(rows).tobytes(), job.owner)
    assert job.report().verdict.cause == cause


def test_an_option_that_is_in_use_is_not_advised():
    job, _ = blocked_in_loop("/data/out/history", written_bytes=10**7)
    job.part.note("checkpoints", path="/data/out", saves=[], direct=[])
    assert "did not take this file over" in job.report().findings[0].remedy


def test_since_leaves_start_up_out():
    job = Job(26)
    job.sampled(5, 25, State.READ, WEIGHTS)
    job.part.finish()
    assert diagnose([REC], since=26).report.verdict.cause == "healthy"


def blocked_in_loop(path, *, written_bytes, written=True):
    """The loop's own code is blocked on one file for half of the time, mostly in opens."""
    job = Job(2, import_seconds=1)
    file = job.file(path, written)
    times = START_NS + np.arange(2, 22) * 10**9
    where = {"time_ns": times, "window_seconds": 1, "tid": 1, "target": job.target, "file": file}
    opens = table(schema.THREADS, 20, seconds=0.4, state=State.METADATA, **where)
    others = table(schema.THREADS, 20, seconds=0.1, state=State.WRITE if written else State.METADATA, **where)
    others["written_bytes"] = written_bytes
    job.part.writer.flush()
    (job.part.path / f"threads-{job.owner}.bin").write_bytes(np.column_stack([opens, others]).tobytes())
    return job, file


@pytest.mark.parametrize(
    ("path", "written_bytes", "cause", "advice"),
    [
        ("/data/out/metrics.csv", 100, "storage.log", "Write logs"),
        ("/data/out/events.out.tfevents.1", 10**7, "storage.log", "log_dir"),
        ("/data/out/history", 100, "storage.log", "Write logs"),
        ("/data/out/history", 10**7, "checkpoint.write", "iostall.Checkpointer"),
        ("/data/.triton/cache/a/b", 10**7, "storage.cache", "TRITON_CACHE_DIR"),
        ("/data/a b/checkpoint-9/rng.pth", 100, "checkpoint.write", "`iostall run --checkpoints '/data/a b' -- ...`"),
        ("/data/out/stop", 0, "storage.metadata", "Touch fewer files"),
        ("/data/project/model.py", 0, "storage.metadata", "imports or inspects code"),
    ],
)
def test_files_in_the_loop(path, written_bytes, cause, advice):
    job, _ = blocked_in_loop(path, written_bytes=written_bytes, written=written_bytes > 0)
    (finding,) = job.report().findings
    assert (finding.cause, finding.mounts, finding.path) == (cause, ["/data"], path)
    assert (finding.lost_fraction, advice in finding.remedy) == (pytest.approx(0.5, abs=0.03), True)


def test_a_wait_of_which_only_the_mount_is_known_names_no_file():
    job, _ = blocked_in_loop("/data", written_bytes=0, written=False)
    (finding,) = job.report().findings
    assert (finding.cause, finding.mounts, finding.path) == ("storage.metadata", ["/data"], None)


def test_the_file_and_the_line_are_shown_as_text_and_can_be_masked(capsys, tmp_path):
    job, file = blocked_in_loop("/data/<b>secret/[red]a.log", written_bytes=100)
    job.part.note("line", file=file, path="/home/secret/<i>.py", line=42, function="secret_name")
    job.part.finish()
    result = diagnose([REC])
    show_summary(make_console(stderr=False), result.report)
    shown = capsys.readouterr().out
    assert "/data/<b>secret/[red]a.log" in shown
    assert "/home/secret/<i>.py:42, in secret_name" in shown
    page = job_page(result, scope_of(result))
    assert "/data/&lt;b&gt;secret/[red]a.log" in page
    assert "/home/secret/&lt;i&gt;.py:42" in page

    copy_recording(open_parts([REC])[0], tmp_path / "masked", redact=True)
    (masked,) = open_parts([tmp_path / "masked"])[0]
    assert "secret" not in json.dumps(masked.all_records())
    (finding,) = diagnose([tmp_path / "masked"]).report.findings
    assert (finding.cause, finding.code.line) == ("storage.log", 42)
