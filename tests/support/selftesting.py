"""Runs chosen checks of `iostall selftest`, with faults planted in them."""

import json
import os

import pytest

from tests.support.running import JOBS

every_fault = pytest.mark.skipif(
    not os.environ.get("IOSTALL_EVERY_FAULT"), reason="it takes minutes; IOSTALL_EVERY_FAULT=1 runs it"
)


def planting(*faults, gpus=0):
    path = os.pathsep.join(filter(None, [str(JOBS / "selftest_site"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "PLANTED_FAULTS": " ".join(faults), "SIMULATED_GPUS": str(gpus)}


def only(*names):
    return [word for name in names for word in ("--only", name)]


def by_name(run):
    assert run.stdout, run.stderr
    return {check["name"]: check for check in json.loads(run.stdout)["checks"]}
