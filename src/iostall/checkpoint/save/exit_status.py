"""Makes a process that is already exiting end with status 1, after all of its other exit work."""

import ctypes
import os
from typing import NoReturn


def fail_at_exit() -> None:
    """Python ignores what an exit handler raises, and os._exit would skip the other handlers and unflushed files."""
    # The C library runs its handlers after Python has shut down. One that calls exit(1) replaces the status, and
    # glibc still runs the remaining handlers.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
    # A child that multiprocessing has forked ends in os._exit, which runs no such handler.
    plain_exit = os._exit

    def failing_exit(status: int) -> NoReturn:
        plain_exit(status or 1)

    os._exit = failing_exit
