"""What the commands share to print their results and to write them to files."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iostall.errors import NotMeasurableError
from iostall.units import format_size

if TYPE_CHECKING:
    from iostall.render.output_file import OutputFile

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": NotMeasurableError.exit_code}  # by verdict

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
# Not Path, because Typer would stat it, and it may lie on a mount that hangs.
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Also write a self-contained HTML report.")]


def print_result(result: Any, show: Callable[..., None], json: bool) -> None:
    from iostall.render.as_json import as_json
    from iostall.render.terminal import make_console

    if json:
        print(as_json(result), flush=True)
    else:
        show(make_console(stderr=False), result)


def checked(kind: Callable[[Path], "OutputFile"], name: str | None) -> "OutputFile | None":
    """The output file that an option names, checked before the work starts."""
    if name is None:
        return None
    file = kind(Path(name))
    file.check()
    return file


def write(file: "OutputFile", pieces: Iterable[str]) -> None:
    say_written(file, file.write(pieces))


def say_written(file: "OutputFile", size_bytes: int) -> None:
    from iostall.system.children import say

    say(f"the {file.kind} is in {file.path} ({format_size(size_bytes)})")
