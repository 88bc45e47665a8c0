"""Large files that a job needs whole: who waits for the copy, and how a live map gets onto it."""

import contextlib
import mmap
import os
import signal
import threading
import time
from pathlib import Path

import pyarrow
import pytest

from iostall import Stage
from iostall.stage import counters, large_file, live_maps, ranges, remap, source_file, waiting
from iostall.stage.fill import link
from iostall.stage.fill.copying import Copier
from iostall.stage.fill.link import Link
from iostall.stage.fill.pace import FillPace
from iostall.stage.fill.patience import Patience
from iostall.stage.fill.window import Window
from iostall.stage.hooks import maps
from iostall.stage.store.blocks import Claim
from iostall.stage.store.records import key_of
from iostall.stage.store.source_cache import SourceCache
from iostall.stage.use import Use
from tests.support.running import wait_for
from tests.support.staging import LARGE, connect, content, counts, exit_code, free_ports, in_child, make_source, replace

pytestmark = [pytest.mark.usefixtures("no_filler"), pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]
CONTENT = content("big", LARGE)


@pytest.fixture
def big(monkeypatch):
    """The path of a file that is too large to be copied at once."""
    monkeypatch.setattr(large_file, "AT_ONCE_BYTES", 0)
    return str(make_source("data", {"big": LARGE}) / "big")


@pytest.fixture
def stage(big, monkeypatch):
    with Stage("data", "local") as stage:
        monkeypatch.setattr(mmap, "mmap", mmap.mmap)  # so that the hook is undone
        maps.hook_mmap(stage._job.reader)
        yield stage


def map_big(stage, **options):
    with stage.open("big") as file:
        return mmap.mmap(file.fileno(), 0, **{"access": mmap.ACCESS_READ, **options})


def file_behind(mapped):
    address = remap.address_of(mapped)
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line.split(maxsplit=5)[5]
    raise AssertionError("not mapped")


def is_on_copy(mapped):
    return "iostall-stage" in file_behind(mapped)


def test_only_a_reader_of_the_whole_file_waits_for_its_copy(stage, big):
    reader = stage._job.reader
    assert reader.path(big, Use.MAPPED) is None
    assert reader.path(big, Use.UNKNOWN) is None
    assert stage._job.cache.used_bytes() < 10_000
    assert Path(reader.path(big, Use.WHOLE)).read_bytes() == CONTENT
    assert reader.path(big, Use.MAPPED) == reader.path(big, Use.WHOLE)


@pytest.fixture
def patient(monkeypatch):
    """However busy the machine is, no process is taken for stuck, and no disk for slow."""
    monkeypatch.setattr("iostall.stage.dataset.PATIENCE_SECONDS", 600)
    monkeypatch.setattr("iostall.stage.store.source_cache._USAGE_LOCK_SECONDS", 600)
    monkeypatch.setattr(ranges, "PATIENCE_SECONDS", 600)
    monkeypatch.setattr(waiting, "_STUCK_SECONDS", 600)
    monkeypatch.setattr(waiting, "SILENT_SECONDS", 600)


def test_a_copy_that_another_process_is_making_whole_is_waited_for(stage, big, monkeypatch, patient):
    """The other one has taken the block map away, and has not written the new record yet."""
    (dataset,) = stage._job.reader.datasets
    seal = SourceCache._seal
    claim = SourceCache.claim
    has_no_map = threading.Event()
    may_finish = threading.Event()

    def paused_seal(path, record):
        has_no_map.set()
        may_finish.wait()
        return seal(path, record)

    def noted_claim(*args):
        may_finish.set()
        return claim(*args)

    with contextlib.closing(dataset.find("big")) as ours, contextlib.closing(dataset.find("big")) as theirs:
        for piece in ranges.missing_pieces(dataset, ours, 0, LARGE):
            assert ranges.fill(dataset, ours, *piece)
        monkeypatch.setattr(SourceCache, "_seal", staticmethod(paused_seal))
        other = threading.Thread(target=ranges.seal, args=(dataset, theirs))
        other.start()
        has_no_map.wait()
        monkeypatch.setattr(SourceCache, "claim", noted_claim)
        is_whole = large_file.is_whole(dataset, ours, Use.MAPPED)
        may_finish.set()
        other.join()
    assert is_whole


def test_eight_processes_read_the_source_once(stage, big, monkeypatch, patient):
    original = source_file.SourceFile.read

    def counted_read(file, start, end):
        with open("reads", "a") as log:
            log.write(f"{end - start}\n")
        return original(file, start, end)

    def load():
        assert Path(stage._job.reader.path(big, Use.WHOLE)).read_bytes() == CONTENT

    monkeypatch.setattr(source_file.SourceFile, "read", counted_read)
    assert [exit_code(pid) for pid in [in_child(load) for _ in range(8)]] == [0] * 8
    assert sum(map(int, Path("reads").read_text().split())) == LARGE
    assert [counts(stage)[key] for key in ("missed_bytes", "hit_bytes", "failures")] == [LARGE, 7 * LARGE, 0]


def test_a_process_that_is_stuck_or_killed_in_its_copy_holds_nobody_up(stage, big, monkeypatch):
    def stop_in_copy():
        monkeypatch.setattr(Claim, "fill", lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
        stage._job.reader.path(big, Use.WHOLE)

    monkeypatch.setattr(waiting, "_TURN_SECONDS", 0.01)
    monkeypatch.setattr(waiting, "_STUCK_SECONDS", 0.05)
    pid = in_child(stop_in_copy)
    os.waitpid(pid, os.WUNTRACED)
    assert stage._job.reader.path(big, Use.WHOLE) is None
    os.kill(pid, signal.SIGKILL)
    exit_code(pid)
    assert Path(stage._job.reader.path(big, Use.WHOLE)).read_bytes() == CONTENT


def test_a_file_that_changes_in_its_copy_is_read_from_the_source(stage, big, monkeypatch):
    original = source_file.SourceFile.read

    def read_and_change(file, start, end):
        if end == LARGE:
            Path(big).write_bytes(content("new", LARGE))
        return original(file, start, end)

    monkeypatch.setattr(source_file.SourceFile, "read", read_and_change)
    assert stage._job.reader.path(big, Use.WHOLE) is None


def test_a_signal_ends_the_wait_and_spoils_nothing(stage, big, monkeypatch):
    original = ranges.fill
    interrupted = threading.Event()

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def fill(dataset, found, start, end):
        if end == LARGE:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            interrupted.wait()
        return original(dataset, found, start, end)

    earlier = signal.signal(signal.SIGUSR1, interrupt)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ranges, "fill", fill)
        stage._job.reader.path(big, Use.WHOLE)
    signal.signal(signal.SIGUSR1, earlier)
    assert Path(stage._job.reader.path(big, Use.WHOLE)).read_bytes() == CONTENT


def test_a_slow_disk_is_not_waited_for_and_the_wait_is_shown(stage, big, monkeypatch, capfd):
    original = Claim.fill
    disk = threading.Lock()

    def slow_fill(claim, data, position):
        with disk:
            if not stage._job.shared.words[counters.IS_DISK_SLOWER]:
                time.sleep(0.1)
            original(claim, data, position)

    monkeypatch.setattr(Claim, "fill", slow_fill)
    monkeypatch.setattr(waiting, "SILENT_SECONDS", 0)
    monkeypatch.setattr(waiting, "_LONG_WAIT_SECONDS", 0.01)
    assert stage._job.reader.path(big, Use.WHOLE) is None
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"iostall: staging {big}: ")
    assert " left" in line


def test_two_nodes_read_the_source_once_between_them(big, filler, monkeypatch):
    monkeypatch.setenv("IOSTALL_PEER_KEY", "0123456789abcdef")
    peers = [f"127.0.0.1:{port}" for port in free_ports(2)]
    with contextlib.ExitStack() as stack:
        stages = [stack.enter_context(Stage("data", f"local{n}", peers=peers, listen=peers[n])) for n in range(2)]
        for address in peers:
            wait_for(lambda address=address: connect(address)).close()
        for one in stages:
            assert Path(one._job.reader.path(big, Use.WHOLE)).read_bytes() == CONTENT
        assert counts(stages[0])["missed_bytes"] + counts(stages[1])["background_bytes"] == LARGE
        assert counts(stages[1])["peer_bytes"] == counts(stages[0])["missed_bytes"]


def test_a_job_that_opens_a_file_for_every_sample_gets_its_copy(filler):
    source = make_source("data", {"video": 1})
    os.truncate(source / "video", 160 << 20)  # timing the link leaves more than an open would wait for
    time.sleep(0.03)
    with Stage(source, "local", keep="job") as stage:
        path = wait_for(lambda: (path := stage.path("video")) != str(source / "video") and path)
        assert os.path.getsize(path) == 160 << 20


def test_the_link_is_timed_after_earlier_jobs_have_copied_the_end_of_the_file(stage, monkeypatch):
    monkeypatch.setattr(link, "SCANNED_BYTES", 1 << 20)
    (dataset,) = stage._job.datasets
    copier = Copier(
        dataset, FillPace(stage._job, dataset.names.prefix, lambda: False), Window(dataset.shared, yields=True)
    )
    with contextlib.closing(dataset.find("big")) as found:
        assert ranges.fill(dataset, found, 4 << 20, LARGE)
        assert link.measure_link(copier, found).bytes_per_second > 0
        assert ranges.lacking_bytes(found) < 4 << 20
        assert ranges.fill(dataset, found, 0, LARGE)
        assert link.measure_link(copier, found) is None


def test_a_live_map_moves_to_the_copy_in_the_job_and_in_its_worker(stage, big):
    mapped = map_big(stage)
    mapped.madvise(mmap.MADV_RANDOM, 0, 1 << 20)  # which splits it in two
    window = map_big(stage, offset=1 << 20)
    writable = map_big(stage, access=mmap.ACCESS_COPY)
    writable[:3] = b"own"
    assert file_behind(mapped) == big
    worker = in_child(lambda: wait_for(lambda: is_on_copy(mapped) and mapped[:] == CONTENT))
    copy = stage._job.reader.path(big, Use.WHOLE)
    wait_for(lambda: is_on_copy(window))
    assert exit_code(worker) == 0
    assert sorted(b"rr" in area.flags for area in remap.movable_areas({copy})) == [False, False, True]
    assert (file_behind(writable), writable[:3]) == (big, b"own")
    del writable
    os.truncate(big, 0)  # which a map of the source would not survive
    is_same = mapped[:] == CONTENT and window[:] == CONTENT[1 << 20 :]
    assert is_same


def test_a_map_of_an_earlier_version_stays_where_it_is(stage, big):
    old = map_big(stage)
    replace(big, content("new", LARGE))
    stage._job.reader.path(big, Use.WHOLE)
    wait_for(lambda: not stage._job.reader.live_maps()._thread_turn.locked())
    is_old = old[:] == CONTENT
    assert is_old


def test_a_map_is_closed_and_freed_as_usual(stage, big):
    closed = map_big(stage)
    closed.close()
    map_big(stage)
    assert big not in Path("/proc/self/maps").read_text()
    assert type(closed) is mmap.mmap
    with pytest.raises(TypeError):
        mmap.mmap()
    assert len(mmap.mmap(fileno=-1, length=10)) == 10


def test_a_map_is_not_moved_once_its_addresses_hold_another_file(big):
    Path("other").write_bytes(content("other", LARGE))
    with open(big) as file, open("other") as other:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        (area,) = remap.movable_areas({big})
        assert remap.move(area, other.fileno(), mapped.__len__)
        assert not remap.move(area, file.fileno(), mapped.__len__)
        assert mapped[:100] == content("other", LARGE)[:100]
        mapped.close()
        with pytest.raises(ValueError, match="closed"):
            remap.move(area, file.fileno(), mapped.__len__)


def test_a_copy_through_a_page_cache_that_goes_by_name_serves_only_its_job(big, monkeypatch):
    monkeypatch.setattr(source_file.SourceFile, "_set_direct", lambda *_: None)
    monkeypatch.setattr(source_file, "file_system_of", lambda *_: source_file.FileSystem(goes_by_name=True))
    os.utime(big, (0, 0))
    monkeypatch.setattr(source_file, "LONG_TICK_NS", 0)
    with Stage("data", "local") as first:
        (dataset,) = first._job.reader.datasets
        with contextlib.closing(dataset.find("big")) as found:
            dataset.share_pages(found)
            assert ranges.fill(dataset, found, 0, 1 << 20)
            with Stage("data", "local", immutable=True) as later, later.open("big") as file:
                assert not ranges.fill(dataset, found, 1 << 20, 2 << 20)
                assert not dataset.source_cache.read_record(key_of("big")).is_for_one_job
                file.read(100)
                assert counts(later)["hit_bytes"] == 0


@pytest.mark.parametrize(
    ("waited_seconds", "epoch_left", "is_over"),
    [
        (1, None, False),
        (3, None, True),
        (1, 100, False),  # the job may yet stop after a few steps
        (3, 100, True),
        (3, 0.5, False),
        (11, 0, True),
    ],
)
def test_a_copy_of_ten_seconds_gets_the_link_only_if_the_job_waits_long_enough(waited_seconds, epoch_left, is_over):
    patience = Patience(Link(request_seconds=0.01, bytes_per_second=100e6))
    patience.add_faults(10**6, within_seconds=waited_seconds / 2)  # many workers at once
    patience.add_faults(50 * waited_seconds, within_seconds=3600)
    assert patience.is_over(10**9, epoch_left) == is_over


def test_a_window_that_takes_the_place_of_another_keeps_its_own_offset(stage, big, monkeypatch):
    """The job slides its window just after the kernel has listed the maps."""
    length = 1 << 20
    original = remap.movable_areas
    windows = []

    def list_and_slide(paths):
        areas = list(original(paths))
        if len(windows) == 1:
            windows[0].close()
            windows.append(mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=length))
        return areas

    monkeypatch.setattr(remap, "movable_areas", list_and_slide)
    with stage.open("big") as file:
        windows.append(mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ))
        stage._job.reader.path(big, Use.WHOLE)
        wait_for(lambda: not stage._job.reader.live_maps()._thread_turn.locked())
    is_right = windows[1][:] == CONTENT[length : 2 * length]
    assert is_right
    assert is_on_copy(windows[1])


def test_a_map_survives_a_copy_that_cannot_be_mapped(big):
    """Like some FUSE mounts, /proc refuses a map only after the kernel has removed what was in its place."""

    def try_to_move():
        with open(big) as file, open("/proc/version") as unmappable:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            (area,) = remap.movable_areas({big})
            assert not remap.move(area, unmappable.fileno(), mapped.__len__)
            assert file_behind(mapped) == big

    assert exit_code(in_child(try_to_move)) == 0


def test_only_so_many_closed_arrow_files_stay_mapped(stage, big, monkeypatch):
    monkeypatch.setattr(live_maps, "_MOST_FILES", 1)
    second = str(make_source("data", {"second": LARGE}) / "second")
    for path in (big, second):
        assert stage._job.reader.path(path, Use.MAPPED) is None
        with pyarrow.memory_map(path) as opened:
            maps.follow_arrow(stage._job.reader, path, opened)
    assert {area.path for area in remap.list_areas()} & {big, second} == {big}
