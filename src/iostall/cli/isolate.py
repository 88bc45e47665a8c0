"""iostall isolate"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from iostall.cli import stage
from iostall.cli.outputs import Json, print_result
from iostall.errors import IostallError
from iostall.units import parse_duration

_FEWEST_STEPS = 20


def isolate(
    data: Annotated[str, typer.Option(metavar="DIR", help="The folder that the job reads its data from.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The job's command.", show_default=False)
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="End each run after this many steps.")] = 100,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="End each run after this long, even if steps remain.")
    ] = "10min",
    allow_writes: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Let the job write and delete in this folder. May be repeated."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="The folder for the recordings and logs. [default: iostall-isolate-<time>]",
        ),
    ] = None,
    stage_dir: stage.Folder = None,
    stage_size: stage.Size = None,
    json: Json = False,
) -> None:
    """Measure what a job would gain from faster storage, and from a faster data loader.

    The command is run unchanged, then on a local copy of its data, then on batches replayed from memory. A run is
    killed before it saves or deletes files outside $IOSTALL_SCRATCH.
    The exit code is 3 if the result is inconclusive.
    """
    from iostall.isolate.experiment import Experiment
    from iostall.isolate.result import UNGUARDED
    from iostall.isolate.trial import Trial
    from iostall.render.isolate import show_isolation
    from iostall.stage.settings import check_settings
    from iostall.system.children import say

    if not command or not command[0]:
        raise IostallError("the command to run is missing; for example: iostall isolate --data DIR -- python train.py")
    if steps < _FEWEST_STEPS:
        raise IostallError(f"--steps must be at least {_FEWEST_STEPS}, not {steps}")
    seconds = parse_duration(timeout)
    settings = check_settings([data], stage_dir, size=stage_size)
    allowed = [os.path.realpath(folder) for folder in allow_writes or ()]
    trial = Trial(command=command, recording=_new_folder(output), steps=steps, timeout_seconds=seconds, allowed=allowed)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the job is killed, and the copy removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    say(UNGUARDED)
    result = Experiment(trial, settings, say).run()
    print_result(result, show_isolation, json)
    raise typer.Exit(3 if result.verdict == "inconclusive" else 0)


def _new_folder(output: str | None) -> Path:
    """Each node gets a subfolder, so that all nodes can be given the same -o."""
    folder = Path(output or f"iostall-isolate-{time.strftime('%Y%m%d-%H%M%S')}") / os.uname().nodename
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise IostallError(f"cannot make {folder}: {error.strerror}; name another folder with -o") from None
    return folder
