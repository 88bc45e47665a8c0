"""On a slow mount, the report names the real reader, and its remedy works."""

import json
import re
import shlex
from pathlib import Path

from iostall.recording.reader import open_parts
from tests.support.running import IOSTALL, python, report
from tests.support.staging import make_source, numbered

IN_C = """
import ctypes, iostall, os, sys, time
libc = ctypes.CDLL(None)
buffer = ctypes.create_string_buffer(100_000)

def samples():
    for name in sorted(os.listdir(sys.argv[1])):
        descriptor = libc.open(f"{sys.argv[1]}/{name}".encode(), os.O_RDONLY)
        assert libc.read(descriptor, buffer, len(buffer)) == len(buffer)
        yield libc.close(descriptor)

open(f"{sys.argv[1]}/0000.bin", "rb").read()
for _ in range(2):
    for _ in iostall.iterate(samples()):
        time.sleep(0.005)
        iostall.step()
"""


def test_a_reader_in_c_is_named_and_is_served_by_the_tree_that_the_remedy_makes(make_lab):
    lab = make_lab(1, latency_seconds=0.003)
    node = lab.nodes[0]
    make_source(lab.export / "data", numbered(50, 100_000))
    source = lab.shared / "data"
    node.run(*IOSTALL, "run", "-o", "rec", "--stage", source, "--stage-dir", "local", "--", *python(IN_C), source)
    result = report()
    assert re.match(r"little was served .*: ctypes read about [\d.]+ MB past the cache", result["staging"]["summary"])
    (command,) = re.findall(r"`iostall (.*?)`", result["findings"][0]["remedy"])
    tree = json.loads(node.run(*IOSTALL, *shlex.split(command), "--dir", "local", "--json"))["tree"]
    with lab.hung_storage():
        node.run(*python(IN_C), tree)


# It spends its time on the call with which staging checks a copy.
CHECKING = """
import iostall, sys
from iostall.system.statx import read_uncached_status
for _ in range(30):
    open(sys.argv[1], "rb").read()
    for _ in range(10):
        read_uncached_status(sys.argv[1])
    iostall.step()
"""


def test_the_caches_own_checks_are_not_taken_for_a_reader_in_c(make_lab):
    lab = make_lab(1, latency_seconds=0.005)
    make_source(lab.export / "data", numbered(1, 1000))
    staged = ["--stage", lab.shared / "data", "--stage-dir", "local"]
    lab.nodes[0].run(*IOSTALL, "run", "-o", "rec", *staged, "--", *python(CHECKING), lab.shared / "data/0000.bin")
    (part,), _ = open_parts([Path("rec")])
    assert {record["name"] for record in part.records("reader")} == {"Python"}
    assert report()["staging"]["bypassed_by"] is None
