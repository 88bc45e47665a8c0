"""Reads the output of a distributed job."""

from tests.support.running import outcome


def said(processes):
    """What rank 0 printed, by each line's first word."""
    runs = [outcome(process) for process in processes]
    assert [run.returncode for run in runs] == [0] * len(runs), "".join(run.stderr for run in runs)
    return dict(line.split(" ", 1) for line in runs[0].stdout.splitlines()) | {"stderr": runs[0].stderr}
