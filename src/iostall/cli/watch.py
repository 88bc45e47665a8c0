"""iostall watch"""

import contextlib
import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from iostall.units import parse_duration


def watch(
    pid: Annotated[
        int | None, typer.Option("--pid", metavar="PID", help="Watch this process and its descendants.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="SLURM_ID", help="Watch this running Slurm job, on all its nodes.")
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop after this long, and give a verdict. [default: at Ctrl-C]")
    ] = None,
    # Not Path, because Typer would stat it, and it may lie on a mount that hangs.
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="DIR", help="Keep the recording in this folder, for `iostall report`."),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here. A port alone listens on loopback."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON, like `report`.")] = False,
) -> None:
    """Show live figures for a node, a process or a Slurm job, even one that was not started under iostall.

    For a job that is slow right now: iostall watch --job 4711 --duration 30s
    """
    from iostall.render.as_json import as_json
    from iostall.render.live import LiveView
    from iostall.render.summary import show_summary
    from iostall.render.terminal import make_console
    from iostall.system.children import say
    from iostall.watch.session import WatchSettings, run_watch, stop_on_signals

    settings = WatchSettings(
        pid=pid,
        job=job,
        duration_seconds=math.inf if duration is None else parse_duration(duration),
        output=Path(output) if output else None,
        listen=listen,
        wants_verdict=json,
    )
    console = make_console(stderr=json)
    is_service = listen is not None and not console.is_terminal  # a live view would only fill its log
    with stop_on_signals() as stop, contextlib.closing(LiveView(console)) as view:
        outcome = run_watch(settings, None if is_service else view.show, stop)
    if outcome.ended:
        say(f"{outcome.ended} has ended")
    if outcome.report and json:
        print(as_json(outcome.report))
    elif outcome.report:
        show_summary(console, outcome.report)
    if outcome.kept:
        say(f"recorded; see it with: iostall report {shlex.quote(str(outcome.kept))}")
