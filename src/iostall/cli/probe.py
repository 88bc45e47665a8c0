"""iostall probe"""

import os
import time
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from iostall.cli.benchmark import Directory, leading, leave_page, progress_since, split_list
from iostall.cli.outputs import Html, Json, print_result
from iostall.errors import IostallError, NotMeasurableError


class Engine(str, Enum):
    BUILT_IN = "built-in"
    FIO = "fio"


def probe(
    directory: Directory,
    like: Annotated[
        str | None, typer.Option(metavar="RECORDING", help="Add the request size and depth of a job that `run` traced.")
    ] = None,
    sizes: Annotated[str, typer.Option(metavar="LIST", help="Request sizes.")] = "4KiB,128KiB,1MiB",
    depths: Annotated[str, typer.Option(metavar="LIST", help="Requests in flight.")] = "1,2,4,8,16,32,64,128",
    seconds: Annotated[str, typer.Option("--time", metavar="TIME", help="Of each point.")] = "1s",
    size: Annotated[
        str | None, typer.Option("--size", metavar="SIZE", help="The working set. [default: what six seconds write]")
    ] = None,
    write: Annotated[bool, typer.Option("--write", help="Sweep synced writes too.")] = False,
    engine: Annotated[Engine, typer.Option(help="What makes the requests.")] = Engine.BUILT_IN,
    interface: Annotated[
        str | None, typer.Option(metavar="NAME", help="For the test between nodes. [default: the one to rank 0]")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="A rank or a request this silent ends the run.")] = "60s",
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="For the recording and probe.fio. [default: iostall-probe-<time>]"
        ),
    ] = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Sweep request size and queue depth on one path, and find the knee.

    Under torchrun or srun it also measures the network between the nodes, and on a GPU the copies into it.
    It writes only to a scratch folder that it makes in DIR.
    """
    started = time.monotonic()
    from iostall.bench.config import DEPTH, REQUEST_SIZE, TIMEOUT, Safety
    from iostall.bench.probe.run import JOB_FILE, Sweep, job_like, run_probe
    from iostall.bench.ranks.context import Setup
    from iostall.bench.ranks.placement import find_placement
    from iostall.formats.settings import DURATION, SIZE, list_of
    from iostall.render.probe import show_probe
    from iostall.system.children import say

    placement = find_placement(os.environ, None, default_ranks=1)
    sweep = Sweep(
        request_sizes=_read("--sizes", list_of(REQUEST_SIZE).read, split_list(sizes)),
        depths=_read("--depths", list_of(DEPTH).read, split_list(depths)),
        seconds=_read("--time", DURATION.read, seconds),
        size_bytes=None if size is None else _read("--size", SIZE.read, size),
        write=write,
        engine=engine.value,
        interface=interface,
        job=job_like(Path(like)) if like and not placement.rank else None,
    )
    setup = Setup(
        kind="probe",
        directory=directory,
        command=[],
        placement=placement,
        timeout_seconds=_read("--timeout", TIMEOUT.read, timeout),
        start_timeout_seconds=Safety().start_timeout_seconds,
    )
    with leading(setup, output, html) as crew:
        result, stop = run_probe(crew, sweep, progress_since(started))
        print_result(result, show_probe, json)
        if html is not None:
            from iostall.render.html.pages import probe_page

            leave_page(crew, html, lambda: probe_page(result))
        if result.points:
            say(f"the same test for fio is in {crew.output / JOB_FILE}")
        crew.exit_code = stop.exit_code if stop else 0 if result.measurable else NotMeasurableError.exit_code


def _read(option: str, read: Callable[[Any], Any], value: object) -> Any:
    try:
        return read(value)
    except IostallError as error:
        raise IostallError(f"{option}: {error}") from None
