"""What the self-test found. Field names are the keys of its JSON, and so are public."""

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from iostall.errors import IostallError

PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"
_SIGNS_OF_LOST_RANK = ("Connection closed by peer", "Connection reset by peer", "another rank has died")


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: str
    detail: str  # what was measured, what was wrong, or why the check did not run
    seconds: float = 0.0


@dataclass(frozen=True)
class Selftest:
    ranks: int
    nodes: int
    gpus: list[str]  # the model of each that rank 0 sees
    directory: str | None
    versions: dict[str, str | None]
    seconds: float
    checks: list[CheckResult]

    def count(self, status: str) -> int:
        return sum(check.status == status for check in self.checks)


class CheckFailedError(IostallError):
    """What iostall measured or restored is not what was planted."""


class CheckSkippedError(IostallError):
    """This machine lacks what the check needs."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailedError(problem)


def require_close(what: str, measured: float, truth: float, formatter: Callable[[float], str]) -> None:
    """Within a tenth. NaN is close to nothing."""
    require(abs(measured - truth) <= truth / 10, f"{what} of {formatter(truth)} was measured as {formatter(measured)}")


def is_consequence(problem: str) -> bool:
    """Whether a rank failed only because it lost another, whose own problem says more."""
    return any(sign in problem for sign in _SIGNS_OF_LOST_RANK)


def describe_error(error: BaseException) -> str:
    """An unexpected error says where it was raised, since the job's output is not kept."""
    if isinstance(error, IostallError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {os.path.basename(frame.filename)}:{frame.lineno}: {error}"
