"""A comparison of two recordings in the terminal."""

from collections.abc import Callable

from rich.console import Console

from iostall.diagnose.comparison import Change, Comparison, Side
from iostall.render.terminal import plain_table, show_rows, text
from iostall.units import figure, format_duration, format_share, plural

_METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "samples_per_second": ("samples/s", figure),
    "samples_per_second_per_rank": ("samples/s per rank", figure),
    "steps_per_second": ("steps/s", figure),
    "step_p50_seconds": ("step p50", format_duration),
    "step_p95_seconds": ("step p95", format_duration),
    "wait_p95_seconds": ("wait p95", format_duration),
    "lost_fraction": ("time lost", format_share),
}


def show_comparison(console: Console, comparison: Comparison) -> None:
    speed = comparison.metrics[comparison.judged_by]
    colour = {"faster": "green", "slower": "red"}.get(comparison.outcome, "yellow")
    result = f": {_ratio(speed)} times the {_METRICS[comparison.judged_by][0]} (95% interval {_interval(speed)})"
    rows = [("Result", text((comparison.outcome, f"bold {colour}"), result))]
    if (scaling := comparison.metrics.get("samples_per_second_per_rank")) and scaling.ratio:
        rows.append(("Scaling", text(f"each rank does {format_share(scaling.ratio)} of what one did before")))
    show_rows(console, [*rows, ("Before", text(_side(comparison.before))), ("After", text(_side(comparison.after)))])
    table = plain_table("", "before", "after", "ratio", "95% interval")
    for name, (label, show) in _METRICS.items():
        if change := comparison.metrics.get(name):
            table.add_row(label, show(change.before), show(change.after), _ratio(change), _interval(change))
    for cause in comparison.causes:
        table.add_row(f"  {cause.cause}", format_share(cause.before_fraction), format_share(cause.after_fraction))
    console.print()
    console.print(table)


def _side(side: Side) -> str:
    return f"{side.recording}: {side.verdict.cause}, {plural(side.steps, 'step')}, {plural(side.ranks, 'rank')}"


def _ratio(change: Change) -> str:
    return "-" if change.ratio is None else f"{change.ratio:.2f}"


def _interval(change: Change) -> str:
    return "-" if change.ratio_low is None else f"{change.ratio_low:.2f} to {change.ratio_high:.2f}"
