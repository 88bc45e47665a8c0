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
    before: Annotated[
        Path, typer.Argument(metavar="BEFORE", help="The first recording. Write DIR@N for its attempt N.")
    ],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="A recording made after a change, or on more GPUs.")],
    json: Json = False,
    html: Html = None,
) -> None:
    """Compare two recorded jobs, or two matrix runs, and show each change as a ratio with its uncertainty.

    If a job was restarted, its latest attempt is compared.
    """
    from iostall.bench.recorded import find_chosen_benchmark
    from iostall.diagnose import comparison
    from iostall.render.changes import show_comparison
    from iostall.render.html.pages import comparison_page
    from iostall.render.output_file import page_file

    page = checked(page_file, html)
    benchmark_before = find_chosen_benchmark(before)
    benchmark_after = find_chosen_benchmark(after)
    if benchmark_before or benchmark_after:
        _compare_matrices(_matrix(before, benchmark_before), _matrix(after, benchmark_after), json, page)
        return
    first = _diagnose(before)
    second = _diagnose(after)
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
