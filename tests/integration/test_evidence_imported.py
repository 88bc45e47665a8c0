"""From files as tools write them, through `iostall import`, to the report."""

from datetime import datetime, timezone
from pathlib import Path

from tests.support.running import iostall, report
from tests.support.synthetic import WALL
from tests.support.synthetic_counters import STORM, job


def moment(second):
    return datetime.fromtimestamp(WALL + second, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S")


def bring_in(*files):
    result = iostall("import", *files, "-o", "rec", "--timezone", "UTC")
    assert result.returncode == 0, result.stderr


def write_iostat():
    lines = ["Linux 6.8.0 (node0.example.org) \t2027-01-15 \t_x86_64_\t(8 CPU)", ""]
    for second, slow in enumerate(STORM, 1):
        lines += [f"{moment(second)}+0000", "Device r/s rkB/s r_await w/s wkB/s w_await aqu-sz %util"]
        lines += [
            f"nvme0n1 {'4000.00 16000.00 9.00' if slow else '900.00 3600.00 0.20'} 0.00 0.00 0.00 36.00 99.00",
            "",
        ]
    Path("iostat.txt").write_text("\n".join(lines))


def test_iostat_explains_a_stall():
    job("nvme")
    write_iostat()
    bring_in("iostat.txt")
    result = report()
    assert (result["verdict"]["cause"], result["notes"]) == ("storage.latency", [])
    assert any("r_await of 9 ms at a queue size of 36" in line for line in result["findings"][0]["evidence"])


def test_iostat_alone_is_a_note_on_the_screen():
    write_iostat()
    bring_in("iostat.txt")
    screen = " ".join(iostall("report", "rec").stdout.split())
    assert "Verdict unknown" in screen
    assert "Note disk.await: on node0.example.org" in screen
    assert "no trace of a job" in screen


def test_iostat_without_times_is_judged_by_its_means():
    header = "Device r/s rkB/s r_await aqu-sz %util"
    Path("iostat.txt").write_text(f"{header}\nnvme0n1 4000.00 16000.00 9.00 36.00 99.00\n\n" * 3)
    bring_in("iostat.txt")
    result = report()
    assert "r_await of 9 ms at a queue size of 36, on average" in result["notes"][0]["evidence"]
    assert "has no times" in result["missing"][1]


def test_pauses_and_the_job_behind_them():
    job()
    rows = [f"{moment(second)},{0.4 * paused}" for second, paused in enumerate(STORM, 1)]
    Path("nic.csv").write_text("\n".join(["time,link_paused_fraction", *rows]) + "\n")
    Path("sacct.txt").write_text(f"JobID|JobName|User|Start|End\n77|unpack|u1|{moment(40)}|{moment(70)}\n")
    bring_in("nic.csv", "--label", "interface=eth0")
    bring_in("sacct.txt")
    (finding,) = report()["findings"]
    assert finding["cause"] == "fabric.congestion"
    assert "eth0 was paused for 40%" in finding["evidence"][0]
    assert any("Slurm job 77 unpack of u1 was running" in line for line in finding["evidence"])


def test_a_real_profile_shows_waits_but_blames_no_storage(samples):
    bring_in(samples / "kineto/resnet50_workers0.pt.trace.json.gz")
    result = report()
    assert (result["verdict"]["storage"], result["steps"]["counted_by"]) == (None, "profiler")
    assert result["verdict"]["lost_fraction"] > 0.05
