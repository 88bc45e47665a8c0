"""Runs a function in a forked child. Work on storage needs one, because a request to a hung mount may never return."""

import contextlib
import ctypes
import os
import signal
import socket
import time
from collections.abc import Callable

from iostall.system import children
from iostall.system.channel import Channel, Message, StoppedError, error_from_message, error_to_message

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)
_unreaped: set[int] = set()


class ChildTask:
    """The child holds none of the parent's descriptors and gets none of the terminal's signals."""

    def __init__(self, name: str, work: Callable[[Channel], Message], *, outlives_parent: bool = False) -> None:
        ours, theirs = socket.socketpair()
        parent = os.getpid()

        def run() -> None:
            os.setsid()
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: None)  # not SIG_IGN, which programs started from here would inherit
            if not outlives_parent:
                die_with_parent()
                if os.getppid() != parent:
                    return
            children.redirect_to_null((0, 1, 2))
            children.close_all_but(theirs.fileno())
            channel = Channel(theirs)
            try:
                channel.send({"result": work(channel)})
            except Exception as error:
                channel.send(error_to_message(error))

        self.name = name
        self.pid = children.fork(name, run)
        theirs.close()
        self.channel = Channel(ours)
        self.result: Message | None = None

    def is_done(self, timeout_seconds: float = 0) -> bool:
        """Whether the work has finished. Raises what the work raised."""
        if self.result is None:
            for message in self.channel.receive(timeout_seconds):
                if "fault" in message:
                    self.kill()
                    raise error_from_message(message)
                self.result = message["result"]
            if self.result is not None:
                self._close_and_reap()
            elif not self.channel.is_open:
                self._close_and_reap()
                raise StoppedError(f"the process {self.name} was killed")
        return self.result is not None

    def wait(self, timeout_seconds: float) -> bool:
        """Whether the work finished in time. Raises what the work raised."""
        deadline = time.monotonic() + timeout_seconds
        while not self.is_done(0.1):
            if time.monotonic() > deadline:
                return False
        return True

    def kill(self) -> None:
        if self.result is None and self.channel.is_open:
            for kill in (os.killpg, os.kill):  # the child may not have its own process group yet
                with contextlib.suppress(ProcessLookupError):
                    kill(self.pid, signal.SIGKILL)
            self._close_and_reap()

    def _close_and_reap(self) -> None:
        """Never waits, since even a killed process can stay stuck in the kernel."""
        self.channel.close()
        _unreaped.add(self.pid)
        for pid in list(_unreaped):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            _unreaped.discard(pid)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
