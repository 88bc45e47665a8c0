"""iostall probe"""

import os
import time
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from iostall.cli.benchmark import Directory, lead_ranks, progress_since, split_list, write_page
from iostall.cli.outputs import Html, Json, print_result
from iostall.errors import IostallError, NotMeasurableError


class Engine(str, Enum):
    BUILT_IN = "built-in"
    FIO = "fio"


def probe(
    directory: Directory,
    like: Annotated[
        str | None,
        typer.Option(metavar="RECORDING", help="Also test the request size and queue depth of a recorded job."),
    ] = None,
    sizes: Annotated[str, typer.Option(metavar="LIST", help="The request sizes to test.")] = "4KiB,128KiB,1MiB",
    depths: Annotated[str, typer.Option(metavar="LIST", help="The queue depths to test.")] = "1,2,4,8,16,32,64,128",
    seconds: Annotated[
        str, typer.Option("--time", metavar="TIME", help="How long to test each size and depth.")
    ] = "1s",
    size: Annotated[
        str | None,
        typer.Option(
            "--size", metavar="SIZE", help="The size of the test data. [default: what can be written in six seconds]"
        ),
    ] = None,
    write: Annotated[bool, typer.Option("--write", help="Test synced writes as well as reads.")] = False,
    engine: Annotated[Engine, typer.Option(help="The program that issues the requests.")] = Engine.BUILT_IN,
    interface: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The network interface to test between nodes. [default: the one that leads to rank 0]"
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="Stop if a rank or a request does not respond for this long.")
    ] = "60s",
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="The folder for the recording and probe.fio. [default: iostall-probe-<time>]",
        ),
    ] = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Measure storage at several request sizes and queue depths, and find where throughput stops rising.

    Under torchrun or srun, the probe also measures the network between the nodes. With a GPU, it also measures
    copies into the GPU. In DIR it writes only to a scratch folder that it creates.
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
    with lead_ranks(setup, output, html) as group:
        result, stop = run_probe(group, sweep, progress_since(started))
        print_result(result, show_probe, json)
        if html is not None:
            from iostall.render.html.pages import probe_page

            write_page(group, html, lambda: probe_page(result))
        if result.points:
            say(f"the same test for fio is in {group.output / JOB_FILE}")
        if stop:
            group.exit_code = stop.exit_code
        elif result.measurable:
            group.exit_code = 0
        else:
            group.exit_code = NotMeasurableError.exit_code


def _read(option: str, read: Callable[[Any], Any], value: object) -> Any:
    try:
        return read(value)
    except IostallError as error:
        raise IostallError(f"{option}: {error}") from None
