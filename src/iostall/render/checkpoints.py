"""The results of `iostall checkpoint` in the terminal."""

from typing import TYPE_CHECKING

from rich.console import Console

from iostall.checkpoint.agent.status import Destination, Status
from iostall.checkpoint.store.verify import Verification
from iostall.render.terminal import Rows, labelled, maybe, show_rows, text
from iostall.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from iostall.checkpoint.drill import Drill

_MODES = {
    "gaps": "in the gaps between collectives",
    "continuous": "at the continuous rate",
    "free": "at full priority",
    "deadline": "as fast as the deadline asks",
    "held": "held back",
}


def show_status(console: Console, status: Status) -> None:
    agent = f"process {status.agent_pid}" if status.agent_pid else "not running"
    if not status.agent_pid and any(one.queue for one in status.destinations):
        agent += "; `iostall checkpoint drain` starts one and flushes the queues"
    rows = [("Agent", text(agent)), *labelled("Queues", ["none"] * (not status.destinations))]
    rows += labelled("Problem", status.unreadable)
    for one in status.destinations:
        rows += [("", text()), *_destination(one)]
    show_rows(console, rows)


def show_verification(console: Console, verification: Verification) -> None:
    rows: Rows = []
    for one in verification.checkpoints:
        rows.append(
            ("damaged" if one.problems else "sound", text(f"{one.path} ({maybe(one.size_bytes, format_size, '?')})"))
        )
        rows += [("", text((problem, "red"))) for problem in one.problems]
    show_rows(console, rows)


def show_drill(console: Console, drill: "Drill") -> None:
    verdict = ("pass", "bold green") if drill.passed else ("fail", "bold red")
    rows = [("Drill", text(verdict, f": {format_size(drill.size_bytes)} on {plural(drill.ranks, 'rank')}"))]
    for one in drill.exercises:
        rows.append(
            ("ok" if one.passed else "failed", text(f"{one.name}: {one.problem or format_duration(one.seconds)}"))
        )
    show_rows(console, rows)


def _destination(one: Destination) -> Rows:
    durable = f"step {one.durable_step}, saved {maybe(one.durable_age_seconds, format_duration)} ago"
    queue = [
        f"step {queued.step}: {format_size(queued.size_bytes)}, {format_duration(queued.age_seconds)} old"
        + ", pinned" * queued.pinned
        for queued in one.queue
    ]
    flush = f"{one.activity} {_MODES[one.mode]}, {format_size(one.left_bytes or 0)} left" if one.mode else one.activity
    return [
        ("To", text((one.destination, "bold"))),
        ("From", text(one.local)),
        ("Durable", text("none yet" if one.durable_step is None else durable)),
        *labelled("Queue", queue or ["empty"]),
        *labelled("Now", [flush] if flush and queue else []),
        *labelled("Governor", [": ".join(filter(None, [one.governor, one.governor_reason]))] * bool(one.governor)),
        *labelled("Problem", one.problems),
    ]
