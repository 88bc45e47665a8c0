"""iostall stage, and the options that `iostall run` shares with it"""

import contextlib
import math
import threading
from typing import Annotated, Any

import typer

from iostall.cli.outputs import Json, print_result
from iostall.errors import IostallError
from iostall.formats.object_urls import is_s3_url
from iostall.units import format_size, parse_rate, plural

app = typer.Typer(
    help="Fill, inspect and clear the node-local data cache.", no_args_is_help=True, rich_markup_mode=None
)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


_FOLDER = "The folder for the cache, on this node's own disk. [default: IOSTALL_STAGE_DIR, or /var/tmp]"
_SIZE = "The cache's size limit. [default: half of the free space]"
Folder = Annotated[str | None, _option("DIR", _FOLDER)]
Size = Annotated[str | None, _option("SIZE", _SIZE)]
Reserve = Annotated[
    str | None, _option("SIZE", "Disk space to leave free for checkpoints. [default: a tenth of the free space]")
]
Include = Annotated[list[str] | None, _option("GLOB", "Cache only the files that match. May be repeated.")]
Exclude = Annotated[list[str] | None, _option("GLOB", "Never cache the files that match. May be repeated.")]
Keep = Annotated[str | None, _option("job|TIME", "Remove the cached copies when the job ends, or this long after.")]
Peers = Annotated[
    list[str] | None,
    _option("HOST:PORT,...", "All the nodes that share their caches, including this one. Needs IOSTALL_PEER_KEY."),
]
Listen = Annotated[
    str | None, _option("HOST:PORT", "This node's own address among the peers. [default: the local one]")
]
_IMMUTABLE = "Promise that the source's files do not change. Each is then checked once, and not at every open."
Immutable = Annotated[bool, typer.Option("--stage-immutable", help=_IMMUTABLE)]
Policy = Annotated[str | None, _option("FILE", "A pacing policy from `matrix --tune`. [default: IOSTALL_POLICY]")]
_Folder = Annotated[str | None, _option("DIR", _FOLDER, "--dir", "--stage-dir")]


@app.command()
def fill(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The folder on shared storage to copy.")],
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
    tree: Annotated[
        bool, typer.Option("--tree", help="Also link the copies under their original names, for readers such as DALI.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy a source folder into the cache before a job needs it.

    With --peers, copy only this node's share. The exit code is 1 if a file could not be read.
    Files that do not fit are reported, but are not a failure.
    """
    from iostall.render.staging import show_filled, watch_fill
    from iostall.render.terminal import make_console
    from iostall.stage.fill.prefill import Prefill
    from iostall.stage.settings import check_settings

    if is_s3_url(source):
        raise IostallError("stage fill takes a folder; objects are cached as `iostall run --stage s3://...` reads them")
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
        raise IostallError("--keep needs a time here, or the copies would be removed as soon as they are made")
    bytes_per_second = parse_rate(rate) if rate else math.inf
    if bytes_per_second <= 0:
        raise IostallError("--rate must be more than 0")
    with contextlib.closing(Prefill(settings, bytes_per_second)) as prefill:
        work = threading.Thread(target=prefill.run, daemon=True)
        work.start()
        watch_fill(make_console(stderr=True), prefill, work)
        if tree:
            prefill.link_tree()
    print_result(prefill.result, show_filled, json)
    raise typer.Exit(1 if prefill.result.failed_files else 0)


@app.command()
def status(folder: _Folder = None, json: Json = False) -> None:
    """Show what this node's cache holds, where, and until when. Expired copies are removed."""
    from iostall.render.staging import show_cache_status
    from iostall.stage.status import read_cache_status

    print_result(read_cache_status(folder), show_cache_status, json)


@app.command()
def clear(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="The sources whose copies to remove. [default: all]"),
    ] = None,
    folder: _Folder = None,
) -> None:
    """Remove this node's cached copies. The exit code is 1 if a running job still uses some."""
    from iostall.stage.status import clear as clear_cache
    from iostall.system.children import say

    removed, kept = clear_cache(folder, sources or ())
    for dataset in removed:
        amount = f"{plural(dataset.files, 'file')}, {format_size(dataset.size_bytes)}"
        say(f"removed the copies of {dataset.source}: {amount}")
    for dataset in kept:
        say(f"kept the copies of {dataset.source}, which a running job uses")
    if not removed and not kept:
        say("nothing is staged")
    raise typer.Exit(1 if kept else 0)
