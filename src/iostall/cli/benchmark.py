"""What `matrix` and `probe` share."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iostall.cli.outputs import say_written
from iostall.errors import IostallError

if TYPE_CHECKING:
    from iostall.bench.ranks.context import Setup
    from iostall.bench.ranks.leader import RankGroup

# Not Path, because Typer would stat it, and it may lie on a mount that hangs.
Directory = Annotated[str, typer.Argument(metavar="DIR", help="A folder on the storage to test.")]


@contextlib.contextmanager
def lead_ranks(setup: "Setup", output: str | None, html: str | None) -> Iterator["RankGroup"]:
    """Only rank 0 enters the block, while the other ranks follow its orders. All then exit with the group's code.

    Print results inside the block, because a launcher ends all ranks as soon as one exits with an error.
    """
    from iostall.bench.ranks.leader import RankGroup
    from iostall.bench.ranks.member import follow
    from iostall.render.output_file import page_file
    from iostall.system.deadline import call_in_child

    if setup.placement.rank:
        raise typer.Exit(follow(setup))
    folder = Path(output or time.strftime(f"iostall-{setup.kind}-%Y%m%d-%H%M%S"))

    def check_page(path: Path) -> dict[str, object]:
        is_in_new_folder = not folder.exists() and os.path.abspath(path.parent) == os.path.abspath(folder)
        if not is_in_new_folder:  # the recording's folder is created later
            page_file(path).check()
        return {}

    with RankGroup(setup, folder) as group:
        if html is not None:
            call_in_child(lambda: check_page(Path(html)), html, setup.timeout_seconds)
        yield group
    raise typer.Exit(group.exit_code)


def write_page(group: "RankGroup", html: str, render: Callable[[], str]) -> None:
    """Writes from a child process, since the storage may hang. A failure to write does not change the exit code."""
    from iostall.render.output_file import page_file
    from iostall.system.children import warn
    from iostall.system.deadline import call_in_child

    file = page_file(Path(html))
    try:
        written = call_in_child(lambda: {"bytes": file.write([render()])}, html, group.setup.timeout_seconds)
    except IostallError as error:
        warn(f"{error}; `iostall report --html` writes the page from the recording")
    else:
        say_written(file, written["bytes"])


def progress_since(started: float) -> Callable[[str], None]:
    """A function that prints progress as whole, timed lines, which read the same in a terminal and in a log."""
    from iostall.system.children import say

    def progress(line: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        say(f"{minutes}:{seconds:02} {line}")

    return progress


def split_list(text: str) -> list[int | str]:
    """``16, 32`` or ``4KiB,1 MiB``, as the values of a TOML list."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    return [int(word) if word.isascii() and word.isdecimal() else word for word in words]
