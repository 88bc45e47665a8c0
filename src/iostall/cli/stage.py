"""iostall stage, and the options that `iostall run` shares with it"""

import contextlib
import math
import threading
from typing import Annotated, Any

import typer

from iostall.errors import IostallError
from iostall.units import format_size, parse_rate, plural

app = typer.Typer(help="Fill, inspect and clear the node-local cache.", no_args_is_help=True, rich_markup_mode=None)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


_FOLDER = "A folder on this node's own disk. [default: IOSTALL_STAGE_DIR, or /var/tmp]"
_SIZE = "The most that the cache may hold. [default: half of the free space]"
Folder = Annotated[str | None, _option("DIR", _FOLDER)]
Size = Annotated[str | None, _option("SIZE", _SIZE)]
Reserve = Annotated[str | None, _option("SIZE", "Leave this much free for checkpoints. [default: a tenth of it]")]
Include = Annotated[list[str] | None, _option("GLOB", "Stage only what matches. May be repeated.")]
Exclude = Annotated[list[str] | None, _option("GLOB", "Never stage what matches. May be repeated.")]
Keep = Annotated[str | None, _option("job|TIME", "Remove the copies when the job ends, or this long after.")]
Peers = Annotated[list[str] | None, _option("HOST:PORT,...", "All nodes that pool their caches, this one too.")]
Listen = Annotated[str | None, _option("HOST:PORT", "Which of the peers this is. [default: the one that is local]")]
_IMMUTABLE = "Promise that the source's files do not change. Each is then checked once, and not at every open."
Immutable = Annotated[bool, typer.Option("--stage-immutable", help=_IMMUTABLE)]
Policy = Annotated[str | None, _option("FILE", "From `matrix --tune`. [default: IOSTALL_POLICY]")]
_Folder = Annotated[str | None, _option("DIR", _FOLDER, "--dir", "--stage-dir")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def fill(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder on shared storage.")],
    folder: _Folder = None,
    size: Annotated[str | None, _option("SIZE", _SIZE, "--size", "--stage-size")] = None,
    reserve: Reserve = None,
    include: Include = None,
    exclude: Exclude = None,
    keep: Annotated[str | None, _option("TIME", "Remove the copies this long after their last use.")] = None,
    peers: Peers = None,
    listen: Listen = None,
    policy: Policy = None,
    rate: Annotated[str | None, _option("RATE", "Read no faster than this.", "--rate")] = None,
    immutable: Annotated[
        bool,
        typer.Option(
            "--immutable",
            "--stage-immutable",
            help="Promise that the source's files do not change, so that the copies of earlier jobs are kept.",
        ),
    ] = False,
    json: _Json = False,
) -> None:
    """Copy a source into the cache before a job needs it. With --peers, only this node's share.

    The exit code is 1 if a file could not be read. What does not fit is reported, and is no failure.
    """
    from iostall.render.as_json import as_json
    from iostall.render.staging import show_filled, watch_fill
    from iostall.render.terminal import make_console
    from iostall.stage.fill.prefill import Prefill
    from iostall.stage.settings import check_settings

    lists: dict[str, Any] = {"include": include or (), "exclude": exclude or (), "peers": peers or ()}
    settings = check_settings(
        [source],
        folder,
        size=size,
        reserve=reserve,
        keep=keep,
        listen=listen,
        policy=policy,
        immutable=immutable,
        **lists,
    )
    if settings.keep_seconds == 0:
        raise IostallError("--keep needs a time here, or the copies would go as soon as they are made")
    if (bytes_per_second := parse_rate(rate) if rate else math.inf) <= 0:
        raise IostallError("--rate must be more than 0")
    with contextlib.closing(Prefill(settings, bytes_per_second)) as prefill:
        work = threading.Thread(target=prefill.run, daemon=True)
        work.start()
        watch_fill(make_console(stderr=True), prefill, work)
    print(as_json(prefill.result)) if json else show_filled(make_console(stderr=False), prefill.result)
    raise typer.Exit(1 if prefill.result.failed_files else 0)


@app.command()
def status(folder: _Folder = None, json: _Json = False) -> None:
    """Show what this node holds, where, and until when. What has expired is removed."""
    from iostall.render.as_json import as_json
    from iostall.render.staging import show_holdings
    from iostall.render.terminal import make_console
    from iostall.stage.status import read_cache_status

    holdings = read_cache_status(folder)
    print(as_json(holdings)) if json else show_holdings(make_console(stderr=False), holdings)


@app.command()
def clear(
    sources: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]...", help="[default: all]")] = None,
    folder: _Folder = None,
) -> None:
    """Remove this node's copies. The exit code is 1 if a running job still uses some."""
    from iostall.stage import status as holdings
    from iostall.system.children import say

    removed, kept = holdings.clear(folder, sources or ())
    for one in removed:
        say(f"removed the copies of {one.source}: {plural(one.files, 'file')}, {format_size(one.size_bytes)}")
    for one in kept:
        say(f"kept the copies of {one.source}, which a running job uses")
    if not removed and not kept:
        say("nothing is staged")
    raise typer.Exit(1 if kept else 0)
