"""A source on the lab's sshfs that changes while it is staged."""

import json
import os
import subprocess
import threading
import time

from iostall import Stage
from tests.support.running import IOSTALL, job, python, report, wait_for
from tests.support.staging import LARGE, LONG_AGO, content, make_source, numbered, read, replace


def test_every_read_gives_a_version_that_sshfs_could_have_given(make_lab):
    lab = make_lab(1, rate="10gbit")
    lab.nodes[0].run(*job("staged_changes", lab.shared, lab.export, 40))


HITS = """
import iostall, json, sys
with iostall.Stage(sys.argv[1], sys.argv[2], immutable=len(sys.argv) > 3) as stage:
    heads = [stage.open(name).read()[:3].decode() for name in ("small", "big")]
    print(json.dumps([heads, stage._job.counts.totals()["hit_bytes"]]))
"""


def test_a_later_job_on_sshfs_reuses_copies_only_if_asked(make_lab):
    lab = make_lab(1, rate="10gbit")
    node = lab.nodes[0]
    sizes = {"small": 20_000, "big": LARGE}

    def publish(head):
        """Only the first bytes differ, so nothing but a full read tells the versions apart."""
        for name, size in sizes.items():
            replace(lab.export / name, head + content(name, size - 3))

    def run(local, *immutable):
        return json.loads(node.run(*python(HITS), lab.shared, local, *immutable))

    publish(b"old")
    assert run("local") == [["old", "old"], 0]
    publish(b"new")
    assert run("local") == [["new", "new"], 0]
    assert run("local", "immutable") == [["new", "new"], sum(sizes.values())]
    assert run("local") == [["new", "new"], 0]

    fill = [*IOSTALL, "stage", "fill", lab.shared, "--dir", "local", "--json"]
    publish(b"end")
    assert json.loads(node.run(*fill))["copied_bytes"] == sum(sizes.values())
    assert run("local") == run("local") == [["end", "end"], sum(sizes.values())]

    run("other")
    assert json.loads(node.run(*fill, "--dir", "other", "--immutable"))["copied_bytes"] == 0
    assert run("other") == [["end", "end"], sum(sizes.values())]


CACHED_STATUS = """
import iostall, os, sys
mount, export = sys.argv[1:]
with iostall.Stage(mount, "local") as stage:
    for name in ("small", "big"):
        stage.open(name).read(1 << 20)
        os.stat(f"{mount}/{name}")
        os.replace(f"{export}/{name}.next", f"{export}/{name}")
        assert stage.open(name).read() == open(f"{export}/{name}", "rb").read(), name
"""


def test_a_status_that_sshfs_has_cached_hides_no_change(make_lab):
    lab = make_lab(1, rate="10gbit")
    node = lab.nodes[0]
    for name, size in {"small": 20_000, "big": LARGE}.items():
        replace(lab.export / name, b"old" + content(name, size))
        replace(lab.export / f"{name}.next", b"new" + content(name, size))
        os.utime(lab.export / name, (LONG_AGO, LONG_AGO - 1))
    os.mkdir("mount")
    server = node.run("findmnt", "-no", "SOURCE", lab.shared).strip()
    node.start("sshfs", "-f", "-o", "directport=7777,attr_timeout=600,entry_timeout=600", server, "mount")
    wait_for(lambda: "small" in node.run("ls", "mount"))
    node.run(*python(CACHED_STATUS), os.path.abspath("mount"), lab.export)


REPLACED_DURING_THE_OPEN = """
import iostall, os, sys
from iostall.stage import source_file
mount, export = sys.argv[1:]
original = source_file.read_status

def replace_first(*arguments):
    if os.path.exists(f"{export}/x.next"):
        os.replace(f"{export}/x.next", f"{export}/x")
    return original(*arguments)

source_file.read_status = replace_first
with iostall.Stage(mount, "local") as stage:
    stage.open("x").read()
    print(stage.open("x").read(3).decode())
"""


def test_sshfs_cannot_pass_off_an_open_file_as_its_replacement(make_lab):
    lab = make_lab(1, rate="10gbit")
    replace(lab.export / "x", b"old" + content("x", 20_000))
    replace(lab.export / "x.next", b"new" + content("x", 20_000))
    assert lab.nodes[0].run(*python(REPLACED_DURING_THE_OPEN), lab.shared, lab.export) == "new\n"


SLOW_WRITE = """
import mmap, os, sys
mapped = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, access=mmap.ACCESS_READ)
print(flush=True)
input()
os.write(os.open("data/x", os.O_WRONLY), mapped)
"""


def test_a_write_that_outlasts_a_tick_is_not_copied_half_done(make_lab, no_filler):
    """The write sets the file's times, and then waits for its own data, which is mapped from a server that hangs."""
    lab = make_lab(1)
    (lab.export / "new").write_bytes(content("new", 20_000))
    source = make_source("data", {"x": 20_000})
    before_ns = (source / "x").stat().st_ctime_ns
    writer = lab.nodes[0].start(*python(SLOW_WRITE), lab.shared / "new", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    with Stage(source, "local") as stage:
        reader = threading.Thread(target=read, args=(stage, "x"))
        with lab.hung_storage():
            os.write(writer.stdin.fileno(), b"\n")
            wait_for(lambda: (source / "x").stat().st_ctime_ns != before_ns)
            time.sleep(0.03)
            reader.start()
            reader.join(0.3)
        writer.communicate()
        reader.join()
        assert read(stage, "x") == content("new", 20_000)


def test_a_job_that_waits_for_its_checks_is_told_to_declare_the_source_immutable(make_lab):
    lab = make_lab(1, latency_seconds=0.002)
    make_source(lab.export / "data", numbered(40, 2000))
    source = lab.shared / "data"
    lab.nodes[0].run(*IOSTALL, "stage", "fill", source, "--dir", "local")
    command = ["--stage", source, "--stage-dir", "local", "--", *job("staged_training", source, "--epochs", 3)]
    lab.nodes[0].run(*IOSTALL, "run", "-o", "rec", *command)
    result = report()
    assert result["staging"]["hit_fraction"] == 1
    assert "checks against the source took" in result["staging"]["summary"]
    assert "add --stage-immutable" in result["findings"][0]["remedy"]
