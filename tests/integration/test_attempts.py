"""Which recordings are one job, and that no attempt's loss hides behind another's verdict."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from iostall.bench.workload import derive_workload
from iostall.errors import IostallError
from iostall.recording.reader import open_parts
from tests.support.running import iostall, python, report, trace
from tests.support.synthetic_attempts import record
from tests.support.synthetic_matrix import FakeMatrix


def test_a_job_does_not_hide_behind_a_benchmark():
    record("job", slow=True, clock=-100)
    FakeMatrix("matrix").run()
    result = iostall("report", "job", "matrix")
    assert (result.returncode, result.stdout) == (2, "")
    assert "2 separate jobs" in result.stderr
    shutil.copytree("job", "matrix", dirs_exist_ok=True)
    assert "iostall report matrix --attempt 1" in iostall("report", "matrix").stderr
    assert derive_workload(Path("matrix@1")).ranks == 1


def test_every_view_of_a_healthy_attempt_shows_the_loss_of_another():
    record("my rec", slow=True)
    record("my rec", clock=100)
    for arguments in (["report"], ["compare", "my rec"]):
        assert "lost 67%" in iostall(*arguments, "my rec", "--html", "page.html").stdout
        assert "lost 67%" in Path("page.html").read_text()
    assert "attempt 1 lost 67%" in iostall("handoff", "my rec", "-o", "out.zip", "--redact").stdout
    (other,) = report("my rec")["other_attempts"]
    assert report(*shlex.split(other["report_command"])[2:])["verdict"] == other["verdict"]


def test_a_command_that_takes_one_job_asks_which():
    record("rec", slow=True)
    record("rec", clock=100, script="evaluate.py")
    for arguments in (["compare", "rec", "rec"], ["handoff", "rec", "-o", "out.zip"], ["plan", "--like", "rec"]):
        result = iostall(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert "rec@1 (train.py, started" in result.stderr
    assert json.loads(iostall("compare", "rec@1", "rec@2", "--json").stdout)["outcome"] == "faster"
    assert "Result: storage." in iostall("handoff", "rec@1", "-o", "out.zip").stdout
    with pytest.raises(IostallError, match="no attempt 3"):
        derive_workload(Path("rec@3"))


def test_a_rank_records_where_its_job_meets():
    environment = {**os.environ, "RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29511"}
    trace(python("import iostall; iostall.step()"), env=environment)
    ((part,), _) = open_parts([Path("rec")])
    assert [rank["master"] for rank in part.records("rank")] == ["127.0.0.1:29511"]
