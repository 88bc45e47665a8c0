"""iostall compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iostall.cli.outputs import Html, Json, checked, print_result, write
from iostall.errors import IostallError

if TYPE_CHECKING:
    from iostall.bench.recorded import Recorded
    from iostall.diagnose.diagnosis import Diagnosis
    from iostall.render.output_file import OutputFile


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A recording. DIR@N names its attempt N.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="One after a change, or on more GPUs.")],
    json: Json = False,
    html: Html = None,
) -> None:
    """Compare the latest attempts of two recordings, or two matrix runs, as ratios with their uncertainty."""
    from iostall.bench.recorded import find_chosen_benchmark
    from iostall.diagnose import comparison
    from iostall.render.changes import show_comparison
    from iostall.render.html.pages import comparison_page
    from iostall.render.output_file import page_file

    page = checked(page_file, html)
    then, now = find_chosen_benchmark(before), find_chosen_benchmark(after)
    if then or now:
        _compare_matrices(_matrix(before, then), _matrix(after, now), json, page)
        return
    first, second = _diagnose(before), _diagnose(after)
    result = comparison.compare((str(before), first), (str(after), second))
    if page:
        write(page, [comparison_page(result, first, second)])
    print_result(result, show_comparison, json)


def _diagnose(argument: Path) -> "Diagnosis":
    from iostall.diagnose.diagnosis import diagnose_choice
    from iostall.recording.jobs import choose_attempt
    from iostall.system.children import say

    choice = choose_attempt(argument)
    if choice.notice:
        say(choice.notice)
    return diagnose_choice(choice)


def _matrix(directory: Path, found: "Recorded | None") -> tuple[str, "Recorded"]:
    if not found or found.kind != "matrix":
        raise IostallError(
            f"compare takes two jobs or two matrix runs, and {directory} is a {found.kind if found else 'job'}"
        )
    return str(directory), found


def _compare_matrices(
    before: tuple[str, "Recorded"], after: tuple[str, "Recorded"], json: bool, page: "OutputFile | None"
) -> None:
    from iostall.bench.matrix.comparison import compare_matrices
    from iostall.render.changes import show_matrix_comparison
    from iostall.render.html.pages import matrix_comparison_page

    result = compare_matrices(before, after)
    if page:
        write(page, [matrix_comparison_page(result)])
    print_result(result, show_matrix_comparison, json)
