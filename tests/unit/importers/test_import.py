"""Times, counters, recordings, and files as people save them."""

import contextlib
import dataclasses
import gzip
import json
import os
import re
import time
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iostall.errors import IostallError
from iostall.formats import text as saved_text
from iostall.importers.mapping import parse_mapping
from iostall.importers.options import parse_moment, parse_zone
from iostall.importers.saved.clock import Clock
from iostall.recording.attempts import group_attempts
from iostall.recording.reader import open_parts
from iostall.recording.writer import PartWriter
from tests.support import saved_outputs as saved
from tests.support.importing import NOON, imported, marks, mean, named, noted, recorded, series

READS = {(0, 2): 100, (2, 4): 200}


def start_recording(host="node1", start=NOON):
    manifest = {"host": host, "node": host, "monotonic_ns": 0, "wall_ns": start * 10**9, "job": {}, "command": []}
    writer = PartWriter.create(Path("rec"), manifest)
    writer.note("end", time_ns=60 * 10**9, exit_code=0)
    writer.flush()


def figures(file):
    return [dataclasses.replace(one, host=None) for one in file.series], file.events, file.start_unix_seconds


def paged(text):
    lines = text.splitlines(keepends=True)
    marks = ["\x1b[7m--More--\x1b[m\r\x1b[K", " --More-- " + "\b" * 10 + " " * 10 + "\b" * 10, "--More--(45%)\n"]
    return "".join(marks[number % 3] * (number > 0) + line for number, line in enumerate(lines)) + "\n(END)"


WAYS_TO_SAVE = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "prompt": lambda text: f"(venv) kim@node1:~/run 1$ tool --flag\n{text}\n[kim@node1 ~]$ ",
    "pager": paged,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_saved_file_reads_like_a_clean_one(way):
    for name, text in saved.EVERY.items():
        assert figures(imported(WAYS_TO_SAVE[way](text))) == figures(imported(text)), name


@pytest.mark.parametrize("name", ["IOSTAT", "SAR", "SADF", "NFSIOSTAT", "NVIDIA_CSV", "NCCL", "PERFTEST_LATENCY"])
def test_decimal_commas(name):
    commas = re.sub(r"(?<=[ ;])(\d+)\.(\d+)(?=[\s;e])", r"\1,\2", saved.EVERY[name])
    assert commas != saved.EVERY[name]
    assert figures(imported(commas)) == figures(imported(saved.EVERY[name]))


@pytest.mark.parametrize(
    "form",
    [
        "03/14/2026 12:00:0{} PM",
        "14/03/26 12:00:0{}",
        "14.03.2026 12:00:0{}",
        "2026-03-14T13:00:0{}+0100",
        "2026年03月14日 12時00分0{}秒",
        "Sat 14 Mar 2026 05:00:0{} AM PDT",
    ],
)
def test_dates_in_any_locale(form):
    imported(saved.iostat(*map(form.format, (0, 2, 4)), banner="Linux 6.1.0 (node1) \t\n"), into="rec")
    assert recorded("disk_reads_per_second") == [READS]


def test_an_ambiguous_date_needs_an_option_or_a_recording():
    text = saved.IOSTAT.replace("03/14/26", "03/04/26")
    with pytest.raises(IostallError, match=r"2026-03-04 or 2026-04-03.*--date-order"):
        imported(text)
    assert imported(text, date_order="dmy").start_unix_seconds == NOON + 20 * 86400
    start_recording(start=NOON - 10 * 86400)
    file = imported(text, into="rec")
    assert file.start_unix_seconds == NOON - 10 * 86400
    assert noted(file, "was read as 2026-03-04")


def test_times_without_a_zone_stay_as_written_and_say_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        file = imported(saved.IOSTAT)
    time.tzset()
    assert file.start_unix_seconds == NOON
    assert noted(file, "--timezone")
    file = imported(saved.IOSTAT, zone=parse_zone("-08:00"))
    assert file.start_unix_seconds == NOON + 8 * 3600
    assert not noted(file, "--timezone")
    assert imported(saved.VMSTAT, zone=parse_zone("-08:00")).end_unix_seconds == NOON + 1  # it names its own
    with pytest.raises(IostallError, match="no time zone"):
        parse_moment("--start", "2026-03-14 12:00", None, None)


def test_the_hour_that_comes_twice():
    clock = Clock(zone=parse_zone("Europe/Berlin"))
    moments = [clock.moment(f"2026-10-25 {time}") for time in ("02:20", "02:50", "02:20", "02:50", "03:20")]
    assert [moment - moments[0] for moment in moments] == [0, 1800, 3600, 5400, 7200]


def test_the_first_report_is_since_boot_unless_the_command_says_otherwise():
    assert series(imported(saved.IOSTAT), "disk_reads_per_second").count == 2
    assert series(imported(f"$ iostat -xty 2\n{saved.IOSTAT}"), "disk_reads_per_second").count == 3
    alone = series(imported(saved.iostat("03/14/26 12:00:00")), "disk_busy_fraction")
    assert (alone.kind, alone.on_timeline) == ("average", False)


def test_reports_without_times_need_a_start_and_an_interval():
    text = saved.iostat("", "", "")
    assert noted(imported(text, into="rec"), "--start")
    assert recorded("disk_reads_per_second") == []
    imported(text, into="rec", start_unix_seconds=NOON, interval_seconds=2)
    assert recorded("disk_reads_per_second") == [READS]


@pytest.mark.parametrize("cut", range(2, 70, 3))
def test_a_cut_off_row_is_left_out(cut):
    assert series(imported(saved.IOSTAT[:-cut]), "disk_busy_fraction").count == 1


def test_a_cut_off_document_or_archive_gives_what_came_before():
    file = imported(saved.RANGE_QUERY[:-40])
    assert noted(file, "cut off")
    assert series(file, "gpu_busy_fraction").max == 1
    packed = gzip.compress(saved.iostat(*[f"03/14/26 12:{n:02}:00" for n in range(60)]).encode())
    assert 20 < series(imported(packed[:-100]), "disk_busy_fraction").count < 59


def test_one_snapshot_is_no_rate_and_two_are():
    first, second = saved.ethtool(10, 500), saved.ethtool(30, 2_000_500)
    for file in (imported(first), imported(first, second)):
        assert {one.kind for one in file.series} == {"counter"}
        assert noted(file, "--interval")
    file = imported(first, second, interval_seconds=10)
    assert mean(file, "link_paused_fraction", direction="rx", priority="3") == pytest.approx(0.2)
    assert mean(file, "link_bytes_per_second") == 2000  # exactly, though the readings are past 2**53
    assert mean(file, "rxq0: rx_pkts_per_second") == 2


def test_a_reset_gives_a_gap():
    readings = [(10, 500), (30, 900), (2, 5000), (12, 6000)]  # the duration has passed its old reading again
    log = "".join(f"Sat Mar 14 12:00:{10 * n:02} UTC 2026\n{saved.ethtool(*one)}" for n, one in enumerate(readings))
    imported(log, into="rec")
    assert recorded("link_pauses_per_second") == [{(0, 10): 2, (20, 30): 1}]
    assert recorded("link_paused_fraction") == [{(0, 10): 0.00004, (20, 30): 0.0001}]


def test_a_wrap_of_known_width_is_corrected():
    file = imported(saved.diskstats(100, 2**32 - 50), saved.diskstats(200, 250), interval_seconds=1)
    assert mean(file, "disk_read_await_seconds") == pytest.approx(0.003)


def test_a_terminal_session_keeps_its_commands_apart():
    session = "".join(
        f"root@node7:~# date +%s\n{NOON + 10 * n}\n"
        + "".join(f"root@node7:~# ethtool -S eth{k}\n{saved.ethtool(100 * n * k, 0)}" for k in (1, 2))
        for n in (0, 1)
    )
    found = named(imported(session), "link_pauses_per_second")
    assert {(one.host, one.labels["interface"], one.mean) for one in found} == {
        ("node7", "eth1", 10),
        ("node7", "eth2", 20),
    }


def test_a_switch_gives_rates_by_its_clock():
    clock = "leaf1# show clock\nTime source is NTP\n12:00:{}.000 UTC Sat Mar 14 2026\n".format
    start_recording()
    file = imported(clock(10) + saved.NXOS_PFC, clock(30) + saved.NXOS_PFC.replace("1200", "5200"), into="rec")
    pauses = series(file, "link_pauses_per_second", interface="Ethernet1/1", direction="rx", role="switch")
    assert (pauses.host, pauses.mean) == ("leaf1", 200)
    assert {(10, 30): 200} in recorded("link_pauses_per_second")


def test_missed_scrapes_give_a_gap_and_two_exporters_count_once():
    values = [0, 15, 30, 45, None, None, None, 900, 915, 930]
    labels = {"device": "sda", "instance": "10.0.0.7:9100"}
    answer = saved.range_query(
        ({"__name__": "node_disk_reads_completed_total", **labels}, values),
        ({"__name__": "iostall_disk_reads_total", **labels, "instance": "10.0.0.7:9747"}, values),
        ({"__name__": "node_uname_info", "nodename": "node7", **labels}, [1]),
    )
    assert series(imported(answer, into="rec"), "disk_reads_per_second").host == "node7"
    assert recorded("disk_reads_per_second") == [{(start, start + 15): 1 for start in (0, 15, 30, 105, 120)}]


def test_columns_are_mapped_to_signals():
    mappings = dict(map(parse_mapping, ["depth=target_queue_requests", "p99 [ms]=target_tail_latency_seconds"]))
    file = imported(saved.CSV, into="rec", mappings=mappings)
    assert {one.host for one in file.series} == {"filer1"}
    assert recorded("target_queue_requests") == [{(0, 10): 4, (20, 30): 64}]
    assert recorded("target_tail_latency_seconds") == [{(0, 10): 0.0005, (10, 20): 0.0015, (20, 30): 0.0205}]
    assert parse_mapping("net=target_bytes_per_second:Gbit/s")[1].scale == 125e6
    with pytest.raises(IostallError, match=r"no series is named 'deep'.*'depth'"):
        imported(saved.CSV, mappings=dict([parse_mapping("deep=target_queue_requests")]))
    for text, words in [("a=target_queue", "target_queue_requests"), ("a=target_latency_seconds:MB", "not a unit")]:
        with pytest.raises(IostallError, match=words):
            parse_mapping(text)


def test_a_spreadsheet_csv():
    german = 'Filer export\n\nDatum;Zeit;IOPS\n14.03.2026;12:00:00;"1.234,5"\n;;\n14.03.2026;12:00:10;765,5\n'
    assert mean(imported(german), "IOPS") == 1000
    assert mean(imported(f"time;iops;ms\n{NOON};6.400;0,5\n"), "iops") == 6400
    with pytest.raises(IostallError, match=r"1,234 is ambiguous: it is 1234 or 1.234"):
        imported(f'time,iops\n{NOON},"1,234"\n')


def test_importing_again_replaces_and_never_doubles():
    start_recording()
    imported(saved.IOSTAT, saved.SACCT, into="rec", zone=parse_zone("+01:00"))
    imported(gzip.compress(saved.IOSTAT.replace("\n", "\r\n").encode()), saved.SACCT, saved.SACCT, into="rec")
    assert recorded("disk_reads_per_second") == [READS]
    imported(saved.SACCT + "74|later|kim|FAILED|2026-03-14T13:00:00|2026-03-14T13:01:00|00:01:00|gpu01|\n", into="rec")
    assert sorted(mark.details["id"] for mark in marks()) == ["71", "72", "74"]
    parts, problems = open_parts([Path("rec")])
    assert not problems
    assert not any(part.damage for part in parts)
    assert [[part.host for part in attempt.parts] for attempt in group_attempts(parts)] == [["node1"]]


def test_a_file_joins_the_recording_by_host_and_time():
    start_recording(host="node1.cluster")
    assert {one.host for one in imported(saved.IOSTAT, into="rec").series} == {"node1.cluster"}
    file = imported(saved.DMON, into="rec", zone=parse_zone("-02:00"))
    assert {one.host for one in file.series} == {"node1.cluster"}
    assert noted(file, "--host")
    assert noted(file, "after the recording")
    file = imported(saved.ethtool(1, 1), host="node9", labels={"interface": "eth3"})
    assert series(file, "rx_bytes", interface="eth3").host == "node9"


def test_nothing_is_written_unless_every_file_is_read():
    with pytest.raises(IostallError, match=r"saved1: it is no output.*saved2: it is empty.*Nothing was imported"):
        imported(saved.IOSTAT, "Dear colleague,\n", "", into="rec")
    assert not Path("rec").exists()


def test_files_past_the_limit_are_refused(monkeypatch):
    with open("huge", "wb") as file:
        file.truncate(saved_text.LIMIT_BYTES + 1)
    with pytest.raises(IostallError, match="limit of 256 MiB"):
        imported(Path("huge"))
    monkeypatch.setattr(saved_text, "LIMIT_BYTES", 1 << 20)
    with pytest.raises(IostallError, match="limit of 1 MiB"):
        imported(gzip.compress(b"1" * (4 << 20)) + os.urandom(99))  # before the damage is reached


def test_xml_expands_no_entity():
    text = '<!DOCTYPE x [<!ENTITY a "99 %">]><nvidia_smi_log><gpu><fan_speed>&a;</fan_speed></gpu></nvidia_smi_log>'
    with pytest.raises(IostallError, match="undefined entity"):
        imported(text)


PIECES = st.sampled_from(["", "\n", " ", "-", "N/A", ",", "1e999", "nan", "0", "9" * 30, '"', "[", "{}", "null", "²"])
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), PIECES), max_size=4)


@settings(max_examples=300)
@given(st.sampled_from(sorted(saved.EVERY)), EDITS, st.floats(0.5, 1.5))
def test_a_damaged_file_is_read_soundly_or_refused(name, edits, kept):
    text = saved.EVERY[name]
    for where, length, piece in edits:
        at = int(where * len(text))
        text = text[:at] + piece + text[at + length :]
    with contextlib.suppress(IostallError):
        file = imported(text[: int(kept * len(text))], start_unix_seconds=NOON, interval_seconds=1)
        json.dumps(dataclasses.asdict(file), allow_nan=False)
        assert all(one.count and one.min <= one.mean <= one.max for one in file.series)


@given(st.permutations(range(4)), st.lists(st.integers(1, 10**7), min_size=4, max_size=4), st.sampled_from(".,"))
def test_columns_are_found_by_name(order, hundredths, point):
    columns = [("r/s", "disk_reads_per_second", 1), ("rMB/s", "disk_read_bytes_per_second", 2**20)]
    columns += [("r_await", "disk_read_await_seconds", 1e-3), ("unheard-of", "unheard-of", 1)]
    header = " ".join(columns[at][0] for at in order)
    row = " ".join(f"{hundredths[at] / 100:.2f}".replace(".", point) for at in order)
    file = imported(f"Device {header}\nsda {row}\n")
    for (_, name, scale), value in zip(columns, hundredths, strict=True):
        assert mean(file, name) == pytest.approx(value / 100 * scale)


@given(st.integers(0, 2**63), st.lists(st.none() | st.integers(0, 1000), min_size=1, max_size=12))
def test_no_reset_gives_a_spike(first, steps):
    readings = [first + 1]
    for step in steps:
        readings.append(0 if step is None else readings[-1] + step)
    log = "".join(f"{NOON + n}\nNIC statistics:\n  rx_prio3_pause: {value}\n" for n, value in enumerate(readings))
    rises = [later - earlier for earlier, later in pairwise(readings) if later >= earlier]
    found = [(one.count, one.max) for one in named(imported(log), "link_pauses_per_second")]
    assert found == ([(len(rises), max(rises))] if rises else [])


def test_a_table_in_windows_1252_is_refused_if_its_cells_would_be_misread():
    table = "Übersicht\ntime,host,{column}\n2026-03-14T12:00:00Z,{host},5\n"
    assert mean(imported(table.format(column="queue", host="filer").encode("cp1252")), "queue") == 5
    assert series(imported(table.format(column="Größe", host="zürich")), "Größe").host == "zürich"
    for column, host in (("Größe", "filer"), ("queue", "zürich")):
        with pytest.raises(IostallError, match="save the file as UTF-8"):
            imported(table.format(column=column, host=host).encode("cp1252"))
