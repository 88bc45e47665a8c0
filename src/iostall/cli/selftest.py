"""iostall selftest"""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from iostall.cli.benchmark import progress_since
from iostall.cli.outputs import Json, print_result
from iostall.errors import IostallError


def selftest(
    # Not Path, because Typer would stat it, and it may lie on a mount that hangs.
    directory: Annotated[
        str | None, typer.Argument(metavar="DIR", help="A folder on the storage to test.", show_default=False)
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only this check, or this group, such as cuda. May be repeated."),
    ] = None,
    json: Json = False,
) -> None:
    """Test iostall on this hardware against known answers, alone or under torchrun or srun.

    The test takes under five minutes and removes its files afterwards. A check is skipped if its hardware is
    missing. The exit code is 1 if a check fails.
    """
    from iostall.bench.ranks.placement import find_placement
    from iostall.render.selftest import show_selftest
    from iostall.selftest.catalogue import choose_checks
    from iostall.selftest.ranks import Ranks
    from iostall.selftest.result import FAILED
    from iostall.selftest.running import run_selftest
    from iostall.system.channel import StoppedError

    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    if directory == "":
        raise IostallError("DIR is empty; name a folder, or leave it out")
    checks = choose_checks(only or [])
    placement = find_placement(os.environ, None, 1)
    signal.signal(signal.SIGTERM, interrupt)
    try:
        ranks = Ranks(placement)
        request = [[check.name for check in checks], directory is None]
        if not ranks.combine(request, lambda requests: all(other == request for other in requests)):
            raise IostallError("the ranks were given different arguments")
        progress = progress_since(ranks.started) if ranks.rank == 0 else lambda _: None
        result = run_selftest(checks, Path(directory).absolute() if directory else None, ranks, placement, progress)
        if ranks.rank == 0:
            print_result(result, show_selftest, json)
        # A launcher ends all ranks as soon as one exits with an error. By then, all must have their exit code.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ranks.from_first()
    except KeyboardInterrupt:
        raise StoppedError("the self-test was interrupted", "interrupt") from None
    raise typer.Exit(1 if result.count(FAILED) else 0)
