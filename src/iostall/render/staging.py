"""The results of `iostall stage` in the terminal."""

import threading
import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from iostall.render.terminal import Rows, labelled, show_rows, text
from iostall.stage.status import CacheStatus, Holding
from iostall.units import format_duration, format_moment, format_rate, format_size, plural

if TYPE_CHECKING:
    from iostall.stage.fill.prefill import Filled, Prefill

_LINE_SECONDS = 10.0


def show_holdings(console: Console, holdings: CacheStatus) -> None:
    if not holdings.datasets:
        console.print(text(f"Nothing is staged in {holdings.local} on {holdings.host}."))
        return
    held = f"{format_size(holdings.size_bytes)} held, {format_size(holdings.free_bytes or 0)} free on its disk"
    rows: Rows = [("Cache", text(f"{holdings.local} on {holdings.host}: {held}"))]
    for one in holdings.datasets:
        rows += [("", text()), ("Source", text((one.source, "bold")))]
        rows.append(("Held", text(f"{plural(one.files, 'file')}, {format_size(one.size_bytes)}, in {one.local}")))
        rows.append(("Used", text("now, by a running job" if one.in_use else format_moment(one.used_unix_seconds))))
        rows.append(("Removed", text(_removal(one))))
    show_rows(console, rows)


def _removal(holding: Holding) -> str:
    if holding.keep_seconds is None:
        return "when its room is needed, or by `iostall stage clear`"
    if not holding.keep_seconds:
        return "when the job ends"
    if holding.expires_unix_seconds:
        return format_moment(holding.expires_unix_seconds)
    return f"{format_duration(holding.keep_seconds)} after the job ends"


def watch_fill(console: Console, fill: "Prefill", work: threading.Thread) -> None:
    """A bar on a terminal, and a line now and then in a log."""
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    started = told = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=None)
        while work.is_alive():
            work.join(0.2)
            copied, total = fill.copied_bytes, fill.result.files
            state = f"{format_size(copied)} at {format_rate(copied / (time.monotonic() - started))}"
            state = f"files; {state}" + f"; waiting for {fill.held_by}" * bool(fill.held_by)
            state = state if fill.is_listed else f"files; {total:,} listed so far"
            progress.update(task, completed=fill.done_files, total=total if fill.is_listed else None, description=state)
            if not console.is_terminal and time.monotonic() - told > _LINE_SECONDS:
                told = time.monotonic()
                console.print(text(f"iostall: {fill.done_files:,} of {total:,} {state}"))


def show_filled(console: Console, filled: "Filled") -> None:
    rows: Rows = [
        ("Held", text(f"{filled.held_files:,} of {plural(filled.files, 'file')} of {filled.source}")),
        ("Copied", text(f"{format_size(filled.copied_bytes)} in {format_duration(filled.seconds)}, to {filled.local}")),
    ]
    if filled.files_without_room:
        lack = f"for {plural(filled.files_without_room, 'file')}; --size and --reserve set the limits"
        rows.append(("No room", text(lack)))
    if filled.failed_files:
        rows += labelled("Failed", [plural(filled.failed_files, "file"), *filled.problems])
    show_rows(console, rows)
