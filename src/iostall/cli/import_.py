"""iostall import"""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from iostall.errors import IostallError
from iostall.units import parse_duration, printable


def import_(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Saved outputs of other tools, or a Prometheus server's URL.")
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="The recording to add them to, or to start.")
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of times that name none: UTC, Europe/Berlin or -08:00.")
    ] = None,
    date_order: Annotated[
        str | None, typer.Option(metavar="ORDER", help="Of dates such as 03/04/26: dmy, mdy or ymd.")
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="When the first report was printed, for files without times.")
    ] = None,
    interval: Annotated[
        str | None, typer.Option(metavar="TIME", help="Between such reports or snapshots; or a query's step.")
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="NAME", help="The host that the files are about.")] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME=VALUE", help="What the files leave out, such as interface=eth0."),
    ] = None,
    mappings: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="NAME=SIGNAL[:UNIT]",
            help="Give a column or metric a name that rules know. Add :total for a running total.",
        ),
    ] = None,
    queries: Annotated[
        list[str] | None,
        typer.Option("--query", metavar="[SIGNAL=]PROMQL", help="Ask the server this. [default: all known metrics]"),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Ask from this time, or this long ago. [default: the recording's, or 1h]"),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Ask up to this time, or this long ago.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show every series, not just the main ones.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Read other tools' outputs, recognised by content, and put them on a recording's timeline."""
    from iostall.importers.importing import import_sources
    from iostall.importers.mapping import parse_mapping
    from iostall.importers.options import Options, parse_label, parse_moment, parse_zone
    from iostall.render.as_json import as_json
    from iostall.render.imports import show_imports
    from iostall.render.terminal import make_console

    zone = parse_zone(timezone) if timezone else None

    def moment_or_age(option: str, text: str) -> float:
        try:
            return float(text) if text.isdecimal() and len(text) == 10 else time.time() - parse_duration(text)
        except IostallError:
            return parse_moment(option, text, zone, date_order)

    options = Options(
        zone=zone,
        date_order=date_order,
        start_unix_seconds=parse_moment("--start", start, zone, date_order) if start else None,
        interval_seconds=parse_duration(interval) if interval else None,
        host=host,
        labels=dict(map(parse_label, labels or [])),
        mappings=dict(map(parse_mapping, mappings or [])),
        queries=queries or [],
        since_unix_seconds=moment_or_age("--since", since) if since else None,
        until_unix_seconds=moment_or_age("--until", until) if until else None,
    )
    result = import_sources(files, output, options)
    if json:
        print(as_json(result))
    else:
        show_imports(make_console(stderr=False), result, everything=everything)
    for file in result.files:
        for note in file.notes:
            print(printable(f"iostall: note: {file.file}: {note}"), file=sys.stderr)
