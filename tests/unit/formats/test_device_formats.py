"""The parsers of what drivers and vendors' tools print."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iostall.errors import FormatError
from iostall.formats import amd_smi, gds, lustre, mountstats, nic_counters, nvme
from iostall.formats.nic_counters import Meaning
from tests.support.device_outputs import AMD, CUFILE, DRIVER, NFS

COUNTS = st.integers(0, 2**64 - 1)


def nic_totals(text):
    rows = [line.strip().rsplit(": ", 1) for line in text.splitlines() if ": " in line]
    found = nic_counters.select([name for name, _ in rows])
    return {meaning: sum(int(rows[index][1]) for index in at) for meaning, at in found.items()}


def test_real_nic_statistics(samples):
    found = {path.stem: nic_totals(path.read_text()) for path in (samples / "ethtool_stats").iterdir()}
    assert found["mlx5_pfc_prio3"] == {
        Meaning("pause_frames", "rx", 3): 696,
        Meaning("pause_us", "rx", 3): 608,
        Meaning("pause_frames", "tx", 3): 26,
        Meaning("pause_us", "tx", 3): 114,
    }
    assert found["virtio"] == found["no_stats"] == {}
    assert {name: {one.counter for one in found[name]} for name in ("intel_1g", "mlx5_phy_errors")} == {
        "intel_1g": {"pause_frames", "discards", "errors", "oversize_packets"},
        "mlx5_phy_errors": {"discards", "errors"},
    }
    assert {Meaning("pause_us", "tx", None), Meaning("priority_discards", "rx", 7)} < found["mlx5_global_pause"].keys()


@pytest.mark.parametrize(
    ("text", "priority"),
    [
        ("rx_global_pause: 5\nrx_pause_ctrl_phy: 5", None),
        ("rx_pause_ctrl_phy: 5", None),
        ("rx_pfc_frames: 5\nrx_pfc_ena_frames_pri3: 5", 3),
        ("rx_priority_3_xoff.nic: 5\nrx_priority_3_xon.nic: 4", 3),
    ],
)
def test_a_pause_is_counted_once_under_any_name(text, priority):
    assert nic_totals(text) == {Meaning("pause_frames", "rx", priority): 5}


def test_real_lustre_statistics(samples):
    paths = [path for path in (samples / "lustre").rglob("*stats*") if path.name != "rpc_stats"]
    assert len(paths) == 8
    for text in (path.read_text() for path in paths):
        rows = [line.split() for line in text.splitlines() if " samples " in line]
        expected = {row[0]: lustre.Row(int(row[1]), int(row[6]) if row[6:] else None) for row in rows}
        assert lustre.parse_stats(text) == expected


def test_real_smart_logs(samples):
    nvme_cli, smartctl = (nvme.parse_smart(path.read_text()) for path in sorted((samples / "nvme_smart").iterdir()))
    # That file misspells critical_warning, which is then unknown, and not healthy.
    assert nvme_cli == (None, 33, 100, 0, 0, 14051417 * 512_000, 47217872 * 512_000)
    assert smartctl == (0, 48, 100, 4, 0, 28337502 * 512_000, 76471882 * 512_000)


def test_smart_logs_of_other_releases():
    log = {"critical_warning": {"value": 4}, "temperature": 0, "media_errors": "2", "data_units_read": "1,000"}
    assert nvme.parse_smart(json.dumps(log)) == (4, None, None, None, 2, 512_000_000, None)
    with pytest.raises(FormatError, match="Permission denied"):
        nvme.parse_smart("/dev/nvme0: Permission denied\nUsage: nvme smart-log <device> [OPTIONS]")


def test_real_amd_outputs(samples):
    mi100, radeon = (amd_smi.parse(path.read_text("utf-8")) for path in sorted(samples.glob("amd_smi/*.json")))
    assert (list(mi100), mi100["0"]) == (["0", "1", "2", "3"], (0, None, 6750208, 300, 55, 36000))
    assert radeon == {"0": (0, None, 1622728704, 500, 47, 6000)}


@pytest.mark.parametrize("whole", [AMD, [AMD], {"gpu_data": [AMD]}])
def test_amd_smi_json_after_a_warning(whole):
    text = f"[WARNING] the user is not in the render group\n{json.dumps(whole, indent=4)}\n"
    assert amd_smi.parse(text) == {"3": (41, None, 283 << 20, 2100, 60, 498000)}


def test_real_gds_statistics_that_are_off(samples):
    driver = gds.parse_driver((samples / "gds/nvidia_fs_stats_io_stats_disabled.txt").read_text())
    assert driver == gds.Driver(False, 0, {"read": (None, None, 0, 0), "write": (None, None, 0, 0)})


@given(COUNTS, COUNTS)
def test_counts_come_back_exactly(one, other):
    assert gds.parse_driver(DRIVER.format(one)).directions == {"read": (one, 12, 1, 2), "write": (6, 3, 0, 0)}
    assert gds.parse_cufile(CUFILE.format(0, one, other, 1) + CUFILE.format(1, other, 0, 2)) == {
        "read": (one + other, other, 2, 0, 3),
        "write": (10, 0, 0, 0, 18),
    }
    text = f"snapshot_time 1.0 secs.nsecs\nost_read {one} samples [usecs] 1 2 {other} 4\nopen {one} samples [regs]\n"
    assert lustre.parse_stats(text) == {"ost_read": lustre.Row(one, other), "open": lustre.Row(one, None)}
    assert nvme.parse_smart(json.dumps({"media_errors": one}))[4] == one


SOUND = [
    (gds.parse_driver, DRIVER.format(1)),
    (gds.parse_cufile, CUFILE.format(0, 1, 2, 3)),
    (amd_smi.parse, json.dumps([AMD])),
    (nvme.parse_smart, '{"temperature": 306, "media_errors": 0}'),
    (lustre.parse_stats, "snapshot_time 1.0\nost_read 2 samples [usecs] 1 2 3 4\n"),
    (lustre.parse_import, "import:\n    state: FULL\n    rpcs:\n       inflight: 8\n"),
    (mountstats.parse, NFS),
]


@pytest.mark.parametrize(("parser", "text"), SOUND, ids=[parser.__name__ for parser, _ in SOUND])
@given(start=st.floats(0, 1), length=st.integers(0, 400), junk=st.text('0123456789 \n:=,."[]{}-eN/A²', max_size=8))
def test_damage_gives_a_result_or_a_format_error(parser, text, start, length, junk):
    assert parser(text)
    at = int(start * len(text))
    with contextlib.suppress(FormatError):
        assert parser(text[:at] + junk + text[at + length :]) is not None


@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | st.text(max_size=4),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from([*AMD, "gpu_data", "card0", "value", "media_errors", "edge"]), inner)
        ),
        max_leaves=6,
    )
)
def test_json_of_any_shape_gives_counts_or_a_format_error(whole):
    for parser in (nvme.parse_smart, lambda text: sum(amd_smi.parse(text).values(), ())):
        with contextlib.suppress(FormatError):
            assert all(value is None or value >= 0 for value in parser(json.dumps(whole)))
