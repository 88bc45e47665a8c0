"""The recorder runs a vendor's program beside a real job."""

import json
import subprocess
import time
from pathlib import Path

from iostall.recording.reader import open_parts
from iostall.signals.live import live_signals
from tests.support.hosts import install, values, write
from tests.support.running import python


def test_the_recorder_runs_a_vendors_program_beside_the_job(monkeypatch):
    """The program is the recorder's child, like the job, and must not be taken for a part of it."""
    write(".", {"sys/module/amdgpu/refcnt": 1})
    install(monkeypatch, "amd-smi", json.dumps([{"gpu": 0, "usage": {"gfx_activity": 41}}]))
    write(".", {"bin/amd-smi": Path("bin/amd-smi").read_text() + f"sleep 0.5; touch {Path.cwd()}/answered\n"})
    code = (
        "import pathlib, sys; from iostall.recorder import recorder; from iostall.cli.main import main\n"
        "recorder._SYS = pathlib.Path('sys').absolute(); main()"
    )
    job = "import os, time\nwhile not os.path.exists('answered'): time.sleep(0.05)\ntime.sleep(1)"
    subprocess.run([*python(code), "run", "-o", "rec", "--", *python(job)], check=True, timeout=120)
    (part,), _ = open_parts([Path("rec")])
    assert values(live_signals(part, time.time()), "gpu_busy_fraction")[0] == 0.41
    names = {entity["name"] for entity in part.records("entity") if entity.get("group") == "job"}
    assert not names & {"amd-smi", "sleep"}
