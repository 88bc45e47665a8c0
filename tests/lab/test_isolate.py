"""`iostall isolate` on real jobs."""

import json
import os
from pathlib import Path

import pytest

from tests.support.running import IOSTALL, python
from tests.support.staging import make_source, numbered

LOOP = """
import iostall, os, random, sys, time
data, decode_seconds = sys.argv[1], float(sys.argv[2])
open("train.log", "w").close()
names = sorted(os.listdir(data))
random.shuffle(names)
def batches():
    for name in names:
        end = time.thread_time() + decode_seconds
        while time.thread_time() < end:
            pass
        yield {"bytes": open(f"{data}/{name}", "rb").read()}
try:
    for batch in iostall.iterate(batches()):
        batch.pop("bytes")
        time.sleep(0.005)
        iostall.step()
finally:
    os.remove("checkpoint")
"""


@pytest.mark.parametrize(("latency", "decode", "gain"), [(0.005, 0, "storage_gain"), (0, 0.025, "loader_gain")])
def test_it_tells_storage_from_decoding(make_lab, latency, decode, gain):
    lab = make_lab(1, latency_seconds=latency)
    make_source(lab.export / "data", numbered(200, 1000))
    Path("checkpoint").write_text("mine")
    options = ["--data", lab.shared / "data", "--steps", 30, "--stage-dir", "local", "--json"]
    result = json.loads(
        lab.nodes[0].run(*IOSTALL, "isolate", *options, "--", *python(LOOP), lab.shared / "data", decode)
    )
    other = ({"storage_gain", "loader_gain"} - {gain}).pop()
    assert result[gain]["ratio"] > 2 > result[other]["ratio"] / 2
    assert result[gain]["ratio"] > result[other]["ratio"]
    assert [result[arm]["steps"] for arm in ("as_is", "local", "replayed")] == [30] * 3
    assert Path("checkpoint").read_text() == "mine"
    assert not os.listdir("local")
