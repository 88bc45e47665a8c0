"""The parsers, on small texts of our own and on real outputs."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iostall import units
from iostall.errors import FormatError, IostallError
from iostall.formats import diskstats, keyed, mountinfo, mountstats, net_dev, net_snmp, net_tcp, pressure, proc_stat

MOUNTS = """\
1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:50 / /data\\040set rw shared:1 master:2 - nfs4 server:/export rw
3 1 0:51 / /data rw - tmpfs none rw
4 1 0:52 / /data rw - fuse.sshfs me@host:/ rw
"""


def test_mountinfo():
    mounts = mountinfo.parse(MOUNTS)
    found = [mountinfo.containing(mounts, path) for path in ("/data set/a", "/data", "/database")]
    assert [(mount.mount_id, mount.remote) for mount in found] == [(2, True), (4, True), (1, False)]
    assert not mounts[2].is_storage


def test_small_kernel_files():
    assert proc_stat.parse_process("7 (a) b (c) S 3 7 7 0 -1 0 0 0 0 0 10 20 30 40 20 0 1") == ("a) b (c", 3, 100)
    assert proc_stat.parse("cpu  1 2 3 4 5 6 7 8 9 10\ncpu0 1") == (1, 2, 3, 4, 5, 6, 7, 8)
    assert keyed.parse("SwapCached: 1 kB\nCached: 2 kB\nDirty:\t3 kB\n", ("Dirty", "Cached")) == (3, 2)
    assert pressure.parse("some avg10=0.10 avg60=0.00 avg300=0.00 total=17\n") == {"some": 17}
    assert net_dev.parse("Inter-|\n face |\n eth0:1 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0\n") == {
        "eth0": (1, 2, 3, 4, 5, 6, 7, 8)
    }
    assert net_snmp.parse("Tcp: A B\nTcp: -1 2\nTcpExt: B\nTcpExt: 9\n", "Tcp", ("B",)) == (2,)
    assert net_tcp.parse_peers("header\n 1: 0100007F:A3D2 0200007F:2328 01 0:0 0:0 0 0 0 48211\n") == {
        48211: "127.0.0.2:9000"
    }


def test_real_diskstats(samples):
    paths = list((samples / "diskstats").iterdir())
    assert paths
    for path in paths:
        lines = [line.split() for line in path.read_text().splitlines() if line.strip()]
        parsed = diskstats.parse(path.read_text())
        assert all(parsed[line[2], f"{line[0]}:{line[1]}"][10] == int(line[13]) for line in lines)


def test_real_network_and_pressure_files(samples):
    for name in ("docker_host", "old_kernel_t1"):
        assert "lo" in net_dev.parse((samples / f"net_dev/{name}.txt").read_text())
    assert net_snmp.parse((samples / "net_snmp/node_exporter.txt").read_text(), "Tcp", ("OutSegs", "RetransSegs")) == (
        54915039,
        227,
    )
    assert len(net_snmp.parse((samples / "net_netstat/linux5.4.txt").read_text(), "TcpExt", ("TCPOFOQueue",))) == 1
    assert set(pressure.parse((samples / "pressure/io.txt").read_text())) == {"some", "full"}


def test_real_mountstats(samples):
    def parse(name):
        return mountstats.parse((samples / f"mountstats/{name}.txt").read_text())

    assert parse("no_nfs_mounts") == []
    first = parse("v4_tcp_and_v3_udp")[0]
    assert (first.point, first.operations) == (
        "/mnt/nfs/test",
        {"READ": (1298, 1298, 0, 207680, 1210292152, 6, 79386, 79407)},
    )
    for name in ("v3_rdma_nconnect16", "v3_v4.2_mixed"):
        text = (samples / f"mountstats/{name}.txt").read_text()
        assert len(parse(name)) == text.count("statvers=")
        assert any("GETATTR" in mount.operations for mount in parse(name))


@given(st.text("0123456789 :\n-()=abcpusometl", max_size=120))
def test_parsers_raise_only_their_own_error(text):
    parsers = [
        diskstats.parse,
        mountinfo.parse,
        mountstats.parse,
        net_dev.parse,
        net_tcp.parse_peers,
        pressure.parse,
        proc_stat.parse,
        proc_stat.parse_process,
    ]
    for parser in parsers:
        with contextlib.suppress(FormatError):
            assert parser(text) is not None


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("15min", 900), ("1.5 s", 1.5), ("1h30m", 5400), (" 250MS", 0.25)]
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5s", "1,5s", "5 parsecs", "1h30", "nan", "1.2.3"])
def test_what_is_no_duration(text):
    with pytest.raises(IostallError, match="not a duration"):
        units.parse_duration(text)


@given(st.floats(1e-6, 1e6))
def test_a_shown_duration_reads_back(seconds):
    assert units.parse_duration(units.format_duration(seconds).replace(",", "")) == pytest.approx(seconds, rel=0.01)
