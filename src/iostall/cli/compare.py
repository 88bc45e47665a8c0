"""iostall compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iostall.errors import IostallError

if TYPE_CHECKING:
    from iostall.bench.recorded import Recorded


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A recording.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="One after a change, or on more GPUs.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare the latest attempts of two recordings, or two matrix runs, as ratios with their uncertainty."""
    from iostall.bench.recorded import find_benchmark
    from iostall.diagnose import comparison
    from iostall.diagnose.diagnosis import diagnose
    from iostall.render.as_json import as_json
    from iostall.render.changes import show_comparison
    from iostall.render.terminal import make_console

    then, now = find_benchmark([before]), find_benchmark([after])
    if then or now:
        _compare_matrices(_matrix(before, then), _matrix(after, now), json)
        return
    result = comparison.compare((str(before), diagnose([before])), (str(after), diagnose([after])))
    if json:
        print(as_json(result))
    else:
        show_comparison(make_console(stderr=False), result)


def _matrix(directory: Path, found: "Recorded | None") -> tuple[str, "Recorded"]:
    if not found or found.kind != "matrix":
        raise IostallError(
            f"compare takes two jobs or two matrix runs, and {directory} is a {found.kind if found else 'job'}"
        )
    return str(directory), found


def _compare_matrices(before: tuple[str, "Recorded"], after: tuple[str, "Recorded"], json: bool) -> None:
    from iostall.bench.matrix.comparison import compare_matrices
    from iostall.render.as_json import as_json
    from iostall.render.changes import show_matrix_comparison
    from iostall.render.terminal import make_console

    result = compare_matrices(before, after)
    if json:
        print(as_json(result))
    else:
        show_matrix_comparison(make_console(stderr=False), result)
