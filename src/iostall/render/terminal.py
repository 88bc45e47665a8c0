"""What the terminal views share."""

import os
from collections.abc import Callable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from iostall.units import printable

_WIDTH = 110
Rows = list[tuple[str, Text]]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, but `run` must still return its job's code."""
        raise


def make_console(*, stderr: bool) -> Console:
    is_plain = bool(os.environ.get("NO_COLOR"))  # Rich alone would keep bold and dim
    console = _Console(
        stderr=stderr, color_system=None if is_plain else "auto", highlight=False, markup=False, emoji=False
    )
    # Where no terminal says how wide it is, as in a job's log, lines stay whole for grep.
    console.width = min(console.width, _WIDTH) if console.is_terminal else 10_000
    return console


def text(*pieces: str | tuple[str, str]) -> Text:
    """Joins pieces, each a string or a string with a style. They are never read as markup or as escape sequences."""
    escaped = (printable(piece) if isinstance(piece, str) else (printable(piece[0]), piece[1]) for piece in pieces)
    return Text.assemble(*escaped)


def labelled(label: str, lines: list[str]) -> Rows:
    """Only the first line shows the label."""
    return [("" if index else label, text(line)) for index, line in enumerate(lines)]


def show_rows(console: Console, rows: Rows) -> None:
    """Labels on the left, and text that wraps in a column of its own."""
    width = max((len(label) for label, _ in rows), default=0) + 2
    for label, content in rows:
        for number, line in enumerate(content.wrap(console, console.width - width, overflow="fold")):
            row = Text.assemble((("" if number else label).ljust(width), "dim"), line)
            row.rstrip()
            console.print(row)


def plain_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for number, header in enumerate(headers):
        table.add_column(header, justify="right" if number else "left", overflow="fold")
    return table


def maybe(value: float | None, formatter: Callable[[float], str], missing: str = "-") -> str:
    return missing if value is None else formatter(value)
