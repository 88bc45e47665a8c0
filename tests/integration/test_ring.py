"""Both ends of the shared memory between a job and the recorder."""

from tests.support.running import python, report, trace


def test_the_step_count_survives_dropped_events():
    code = (
        "import iostall, os, signal\niostall.step()\nos.kill(os.getppid(), signal.SIGSTOP)\n"
        "for _ in range(99_999): iostall.step()\nos.kill(os.getppid(), signal.SIGCONT)"
    )
    trace(python(code))
    result = report()
    assert result["steps"]["count"] == 100_000
    assert any("dropped" in gap for gap in result["missing"])
