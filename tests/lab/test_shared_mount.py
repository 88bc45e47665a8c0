"""Real waits on a real shared mount."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab.host import members
from tests.support.running import IOSTALL, PIPES, ROOT, RUN, iostall, job, python, report, wait_for, warnings


@pytest.fixture
def slow(make_lab):
    lab = make_lab(1, latency_seconds=0.01)
    (lab.export / "data").write_bytes(os.urandom(1 << 25))
    return lab


def impatient_reader(lab, steps):
    """The command for a job that reads a small shared file, and whose hangs are reported after a second."""
    (lab.export / "data").write_bytes(bytes(1000))
    reader = job("reader", "whole", lab.shared / "data", steps)
    return [*IOSTALL, "run", "-o", "rec", "--hung-after", "1s", "--", *reader]


def verdict():
    found = report()["verdict"]
    return found["cause"], found["storage"], found["mount"]


def test_the_lab_leaves_nothing_even_when_its_owner_is_killed(make_lab):
    code = (
        "import sys; from lab import Lab\nwith Lab() as lab, lab.hung_storage():\n"
        "  lab.nodes[0].start('stat', lab.shared / 'x')\n"
        "  print(lab.folder, *(host.namespace for host in (lab.switch, lab.storage, *lab.nodes)), flush=True); input()"
    )
    with subprocess.Popen(python(code), cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        folder, *namespaces = owner.stdout.readline().split()
        assert len(members(set(namespaces))) >= 8
        assert folder not in Path("/proc/self/mountinfo").read_text()
        owner.kill()
    wait_for(lambda: not os.path.exists(folder))
    assert members(set(namespaces)) == []


def test_the_lab_as_one_command(make_lab):
    script = (
        "echo $RANK > $LAB_SHARED/$(hostname); until [ -s $LAB_SHARED/node$((1 - RANK)) ]; do sleep 0.1; done; "
        "cat $LAB_SHARED/node?; exit 5"
    )
    result = subprocess.run([sys.executable, "-m", "lab", "--", "sh", "-c", script], cwd=ROOT, timeout=60, **PIPES)
    assert (result.returncode, sorted(result.stdout.split())) == (5, ["0", "0", "1", "1"])


@pytest.mark.parametrize(
    ("how", "cause", "evidence"),
    [
        ("small", "storage.latency", "4.1 kB reads"),
        ("mmap", "storage.latency", "page faults"),
        ("stat", "storage.metadata", "stats"),
    ],
)
def test_the_kind_of_wait_and_its_mount(slow, how, cause, evidence):
    Path("link").symlink_to(slow.shared)
    slow.nodes[0].run(*RUN, *job("reader", how, "link/data", 15))
    assert verdict() == (cause, True, str(slow.shared))
    assert evidence in report()["findings"][0]["evidence"][0]


def test_a_full_link_is_bandwidth(make_lab):
    lab = make_lab(1, rate="80mbit")
    (lab.export / "data").write_bytes(os.urandom(2 << 20))
    lab.nodes[0].run(*RUN, *job("reader", "whole", lab.shared / "data", 12))
    assert verdict() == ("storage.bandwidth", True, str(lab.shared))
    (link,) = report()["hosts"][0]["interfaces"]
    assert (link["name"], link["capacity_bytes_per_second"]) == ("eth0", 10_000_000)


def test_without_system_calls_the_mount_is_still_named(slow):
    blind = python("from iostall.collect.threads.syscalls import TABLES; TABLES.clear(); import iostall.__main__")
    slow.nodes[0].run(*blind, *RUN[len(IOSTALL) :], *job("reader", "small", slow.shared / "data", 15))
    assert verdict()[1:] == (True, str(slow.shared))
    assert any("wchan" in gap for gap in report()["missing"])


def test_a_job_in_a_container(slow):
    slow.nodes[0].run(
        *RUN, "unshare", "--pid", "--fork", "--mount-proc", *job("reader", "small", slow.shared / "data", 15)
    )
    assert verdict() == ("storage.latency", True, str(slow.shared))


def test_a_process_without_steps_gets_its_blocked_time_and_read_tail(make_lab):
    lab = make_lab(1, latency_seconds=0.08)
    (lab.export / "data").write_bytes(os.urandom(1 << 24))
    code = (
        f"import os; file = os.open('{lab.shared}/data', 0)\nfor number in range(1, 31): os.pread(file, 4096, "
        "number * 500_000)"
    )
    lab.nodes[0].run(*RUN, *python(code))
    result = report()
    mount = result["mounts"][0]
    assert (result["steps"]["count"], result["verdict"]["mount"], mount["mount"]) == (
        0,
        str(lab.shared),
        str(lab.shared),
    )
    assert mount["blocked_seconds_by_operation"]["read"] > 2
    assert 25 <= mount["reads"] <= 35
    assert 0.06 < mount["read_p50_seconds"] <= mount["read_p99_seconds"] <= mount["read_max_seconds"]
    assert "Blocked" in iostall("report", "rec").stdout


def test_a_hung_request_is_reported_while_it_hangs(lab):
    command = impatient_reader(lab, 150)
    process = lab.nodes[1].start(*command, env=lab.rank_environments()[1], **PIPES)
    process.stdout.readline()
    with lab.hung_storage():
        line = process.stderr.readline()
        assert all(part in line for part in ("storage.hung", "rank 1", "node1", f"{lab.shared}/data", "has waited 1"))
        wait_for(lambda: report()["hung"] and report()["hung"][0]["seconds"] > 3)
        result = report()
        assert (result["verdict"]["cause"], result["verdict"]["rank"], result["verdict"]["mount"]) == (
            "storage.hung",
            1,
            str(lab.shared),
        )
        assert result["verdict"]["lost_seconds"] > 2
        assert not result["hung"][0]["came_back"]
    process.communicate()
    assert process.returncode == 0
    assert report()["verdict"]["cause"] == "storage.hung"
    assert report()["hung"][0]["came_back"]


def test_a_hung_output_holds_up_neither_the_job_nor_its_exit(lab):
    with lab.hung_storage():
        code = "import iostall, sys\nfor _ in range(9): iostall.step()\nsys.exit(4)"
        process = lab.nodes[0].start(
            *IOSTALL, "run", "-o", lab.shared / "rec", "--spool", "spool", "--", *python(code), **PIPES
        )
        stderr = process.communicate(timeout=60)[1]
        assert process.returncode == 4
        assert len(warnings(stderr)) == 1
        assert "Verdict" in stderr
    # The copy is finished once the storage is back.
    wait_for(lambda: (lab.export / "rec").exists() and iostall("report", lab.export / "rec").returncode == 0)
    wait_for(lambda: report(lab.export / "rec")["run"]["finished"])


def test_one_run_on_each_node_with_one_output(lab):
    output = lab.shared / "rec"
    command = [*IOSTALL, "run", "-o", output, "--", *job("parallel", "ddp", 0.1)]
    processes = [
        node.start(*command, env=env, **PIPES) for node, env in zip(lab.nodes, lab.rank_environments(), strict=True)
    ]
    first, second = (process.communicate()[1] for process in processes)
    assert "Verdict" in first
    assert "Verdict" not in second
    result = report(lab.export / "rec")
    assert [(rank["rank"], rank["host"], rank["steps"]) for rank in result["ranks"]] == [
        (0, "node0", 20),
        (1, "node1", 20),
    ]
    assert (result["verdict"]["cause"], result["findings"][0]["hosts"]) == ("rank.straggler", ["node1"])
    assert result["run"]["attempts"] == 1
    assert result["run"]["clock_skew_seconds"] < 0.1


def test_a_job_killed_while_it_hangs(lab):
    command = impatient_reader(lab, 3000)
    process = lab.nodes[0].start(*command, start_new_session=True, **PIPES)
    process.stdout.readline()
    with lab.hung_storage():
        wait_for(lambda: iostall("report", "rec").returncode == 0 and report()["hung"])
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert verdict() == ("storage.hung", True, str(lab.shared))
