"""The result of `iostall isolate` in the terminal."""

from rich.console import Console

from iostall.diagnose.comparison import Change
from iostall.isolate.result import Arm, Isolation, is_worthwhile
from iostall.render.terminal import Rows, labelled, show_rows, text
from iostall.units import figure

_VERDICTS = {
    "storage": "storage holds this job up",
    "loader": "the loader holds this job up, and storage does not",
    "both": "storage holds this job up, and on local data the loader does",
    "neither": "neither storage nor the loader holds this job up",
    "inconclusive": "inconclusive",
}


def show_isolation(console: Console, result: Isolation) -> None:
    rows: Rows = [
        ("Verdict", text((_VERDICTS[result.verdict], "bold"))),
        ("Faster storage", text(_gain(result.storage_gain))),
        ("A faster loader", text(_gain(result.loader_gain), ", on top of that" if result.loader_gain else "")),
        ("", text()),
        ("As it is", text(_speed(result.as_is))),
        ("On local data", text(_speed(result.local))),
        ("From memory", text(_speed(result.replayed))),
        ("", text()),
        *labelled("Notes", result.notes),
        ("Not guarded", text(result.unguarded)),
    ]
    show_rows(console, rows)


def _gain(change: Change | None) -> str:
    if change is None or change.ratio is None:
        return "not measured"
    ratio = f"{change.ratio:.2f} times the speed (95% interval {change.ratio_low:.2f} to {change.ratio_high:.2f})"
    return f"buys {ratio}" if is_worthwhile(change) else f"buys nothing that shows: {ratio}"


def _speed(arm: Arm | None) -> str:
    return f"{figure(arm.steps_per_second)} steps/s, {arm.cause}; see {arm.recording}" if arm else "not measured"
