"""Tells the tracer's own faults, which it swallows, from the job's exceptions, which it must not."""

from __future__ import annotations

from types import FrameType


def pass_on_if_from_signal(error: Exception) -> None:
    """Re-raises an error that came from one of the job's signal handlers, which can run in the middle of the tracer."""
    entry = error.__traceback__
    while entry:
        for value in entry.tb_frame.f_locals.values():
            # Only a handler is given a frame, as an argument of its own or in *args.
            items = value if type(value) is tuple else (value,)
            if any(isinstance(item, FrameType) for item in items):
                raise error
        entry = entry.tb_next
