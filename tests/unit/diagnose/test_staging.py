"""What the report says of a cache, and which remedies it gives, for each kind of reader."""

import numpy as np
import pytest

from iostall.formats.readers import reader_of
from iostall.recording import schema
from iostall.recording.schema import Kind, State
from iostall.stage.counters import COUNTERS
from tests.support.synthetic import START_NS, FakePart, table
from tests.support.synthetic_jobs import REC, diagnosis, steady

PACKAGES = "/opt/env/lib/python3.12/site-packages"


def slow_job(path, *, state=State.READ, reader=None, workers=2, cores=64, **cache):
    """Its workers wait for the mount nearly all the time. ``reader`` is its name, and whether it writes."""
    part = FakePart(REC)
    mount = part.mount()
    blocked = {"blocked": 0.5 * workers, "on": (state, mount), "request_bytes": 4096 * (state == State.READ)}
    owner = part.rank(wait=steady(0.49), compute=0.01, workers=workers, **blocked)
    part.note("cpus", owner=owner, allowed=cores)
    file = part.define("file", target=mount, path=path, kind="data", written=False)
    part.note("path", target=mount, state=state, activity=Kind.FETCH, path=path)
    times = START_NS + np.arange(int(part.seconds), int(part.seconds) + 1) * 10**9 - 3 * 10**9
    values = {"window_seconds": 1, "seconds": 1, "target": mount, "state": state, "activity": Kind.FETCH, "file": file}
    part.writer.add_packed("threads", table(schema.THREADS, 1, time_ns=times, **values).tobytes(), owner)
    if reader:
        name, writable = reader
        stageable = name in ("cv2", "lmdb") and not writable
        part.note("reader", file=file, name=name, writable=writable, stageable=stageable)
    if cache:
        part.note("stage", **dict.fromkeys(COUNTERS, 0) | {"sources": ["/data/set"], "immutable": False} | cache)
    return diagnosis(part)


@pytest.mark.parametrize(
    ("reader", "words"),
    [
        (None, "then `iostall run --stage /data/set"),
        (("cv2", False), "then `iostall run --stage /data/set"),
        (("nvidia.dali", False), "`iostall stage fill /data/set --tree`"),
        (("lmdb", True), "open the data read-only"),
    ],
)
def test_staging_is_advised_in_the_form_that_serves_the_reader(reader, words):
    remedy = slow_job("/data/set/1.jpg", reader=reader).findings[0].remedy
    assert words in remedy
    assert "--tree" not in remedy or "run --stage" not in remedy


def test_the_summary_starts_with_the_reader_that_went_past_the_cache():
    report = slow_job("/data/set/1.jpg", reader=("nvidia.dali", False), hit_bytes=540)
    assert report.staging.summary.startswith("little was served (540 B): nvidia.dali read about 6.55 MB past the cache")
    assert (report.staging.bypassed_by, report.staging.hit_fraction) == ("nvidia.dali", pytest.approx(0, abs=0.001))
    assert "--tree" in report.findings[0].remedy


def test_a_map_past_the_cache_leaves_the_share_of_hits_unknown():
    staging = slow_job("/data/set/data.mdb", state=State.FAULT, reader=("lmdb", True), hit_bytes=540).staging
    assert "lmdb read mapped files past the cache, since it opens them for writing" in staging.summary
    assert staging.hit_fraction is None


def test_a_reader_that_was_given_the_source_is_told_to_fill_first():
    report = slow_job("/data/set/1.mp4", reader=("cv2", False), passed_bytes=80_000_000)
    assert report.staging.summary.startswith("little was served (0 B): cv2 read 80 MB")
    assert "fill the cache before the job" in report.findings[0].remedy


def test_a_map_that_has_moved_to_its_copy_did_not_go_past_the_cache():
    moved = {"missed_bytes": 9_000_000, "background_bytes": 9_000_000}
    report = slow_job("/data/set/data.mdb", state=State.FAULT, reader=("lmdb", False), **moved)
    assert report.staging.bypassed_by is None
    assert "fill the cache before the job" in report.findings[0].remedy


def test_an_unknown_reader_that_the_cache_never_saw_is_given_the_tree():
    assert "--tree" in slow_job("/data/set/data.mdb", state=State.FAULT, hit_bytes=0).findings[0].remedy


def test_a_job_that_stages_another_folder_is_given_the_right_one():
    assert "--stage /data/other" in slow_job("/data/other/1.jpg", hit_bytes=540).findings[0].remedy


def test_a_cache_that_served_much_claims_no_time_saved():
    staging = slow_job("/data/set/1.jpg", hit_bytes=10**10, timed_bytes=1000, timed_ns=10**7).staging
    assert (staging.summary, staging.saved_seconds) == ("100% of 10 GB from the cache", None)


@pytest.mark.parametrize(
    ("workers", "cores", "words"),
    [(2, 64, "num_workers from 2 to 34"), (2, 2, "num_workers from 2 to 4"), (4, 2, "no room for more workers")],
)
def test_workers_fit_the_cores(workers, cores, words):
    assert words in slow_job("/data/set/1.jpg", workers=workers, cores=cores).findings[0].remedy


@pytest.mark.parametrize("state", [State.READ, State.METADATA])
@pytest.mark.parametrize("name", ["1.jpg", "1.tar", "train-01.parquet", "rows.h5", "shard_3.bin"])
def test_shards_are_advised_only_for_data_that_is_not_in_shards(name, state):
    assert ("shards" in slow_job(f"/data/set/{name}", state=state).findings[0].remedy) == (name == "1.jpg")


@pytest.mark.parametrize(
    ("code", "reader"),
    [
        ("/usr/lib/x86_64-linux-gnu/libc.so.6", None),
        ("/opt/env/lib/libstdc++.so.6.0.33", None),
        ("/opt/env/bin/python3.12", "Python"),
        ("/usr/lib/libpython3.12.so.1.0", "Python"),
        ("/opt/env/lib/python3.12/lib-dynload/mmap.cpython-312-x86_64-linux-gnu.so", "Python"),
        ("/opt/env/lib/python3.12/lib-dynload/_sqlite3.cpython-312-x86_64-linux-gnu.so", "sqlite3"),
        (f"{PACKAGES}/nvidia/dali/libdali.so", "nvidia.dali"),
        (f"{PACKAGES}/opencv_python_headless.libs/libavformat-1a.so.61", "cv2"),
        (f"{PACKAGES}/av.libs/libavformat-1a.so.61", "av"),
        ("/usr/bin/cat", "cat"),
    ],
)
def test_a_reader_is_named_by_its_code(code, reader):
    assert reader_of(code) == reader


def test_a_map_that_has_moved_to_its_copy_is_not_called_a_miss():
    moved = dict.fromkeys(("missed_bytes", "background_bytes", "moved_bytes"), 9_000_000)
    staging = slow_job("/data/set/data.mdb", state=State.FAULT, reader=("lmdb", False), **moved).staging
    assert staging.summary == "9 MB of mapped files came from the cache, once copied"
    assert staging.hit_fraction is None
