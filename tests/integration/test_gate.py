"""`iostall report` and `iostall compare` on recordings of the matrix."""

import json

import pytest

from tests.support.running import iostall, report
from tests.support.synthetic_matrix import TWO_RAILS, FakeMatrix


def test_report_and_compare_read_matrix_runs():
    FakeMatrix("before").run(E={"slower": 0.2})
    FakeMatrix("after", links=TWO_RAILS).run()
    found = report("before")
    assert (found["verdict"]["cause"], found["matrix"]["verdict"]) == ("fabric.contention", "fail")
    assert "E: training_degradation 20%" in iostall("report", "--all", "before").stdout
    compared = json.loads(iostall("compare", "before", "after", "--json").stdout)
    assert (compared["outcome"], compared["phases"]["D"]["outcome"]) == ("faster", "indistinguishable")
    assert compared["phases"]["E"]["metrics"]["steps_per_second"]["ratio"] == pytest.approx(1.25, abs=0.01)
    assert "links was" in iostall("compare", "before", "after").stdout
