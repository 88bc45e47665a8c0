"""`iostall checkpoint drain`: flushes this node's queues at full priority, each without regard to the others."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from iostall.checkpoint.agent.status import read_status
from iostall.checkpoint.store.agent_session import AgentSession
from iostall.checkpoint.store.local import REPORTED, LocalStore
from iostall.checkpoint.store.manifest import step_of
from iostall.errors import CheckpointError


def drain_node(timeout_seconds: float, only: Path | None, say: Callable[[str], None]) -> None:
    """Waits for every queue's pinned checkpoints, and its newest.

    A checkpoint that cannot arrive fails one drain, and not every later one on this node.
    """
    deadline = time.monotonic() + timeout_seconds
    status = read_status()
    chosen = [one for one in status.destinations if not only or Path(one.destination).is_relative_to(only)]
    stores = [LocalStore(Path(one.local)) for one in chosen]
    notes = list(status.unreadable)
    problems = []
    with contextlib.ExitStack() as stack:
        waits = []
        for store in stores:
            if pending := store.pending():
                link = stack.enter_context(contextlib.closing(AgentSession(store)))
                stack.enter_context(link.urgent())
                waits.append((store, link, pending[-1]))
        for store, link, newest in waits:
            try:
                link.await_all(deadline - time.monotonic(), newest=newest.name)
            except CheckpointError as error:
                has_no_destination = link.status.get("is_lasting") and store.mount is None and not newest.is_finished
                if has_no_destination and newest.has(REPORTED):
                    notes.append(f"{error}; it stays queued in {store.root}")
                    continue
                problems.append(str(error))
                if has_no_destination:
                    newest.mark(REPORTED)
    for store in stores:
        problems += _new_failures(store, "".join(problems))
    for note in notes:
        say(f"warning: {note}")
    if problems:
        raise CheckpointError("; ".join(problems))
    say("nothing else is left to flush on this node" if notes else "nothing is left to flush on this node")


def _new_failures(store: LocalStore, already_said: str) -> list[str]:
    failures = []
    for one in store.sealed():
        if one.failure and not one.has(REPORTED) and not store.is_durable(one.name, one.is_failed_pin):
            if one.failure not in already_said:
                failures.append(f"step {step_of(one.name)} was not flushed: {one.failure}")
            one.mark(REPORTED)
    return failures
