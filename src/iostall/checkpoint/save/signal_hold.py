"""Delays the signals that would kill the process while a checkpoint is on its way.

A Python handler cannot do this. It runs only when the main thread does, so a rank that hangs in a collective would
never die, and Lightning and others call whichever handler they find. So the handler is the C library's sigignore,
which Python knows nothing of. The signal sets itself to "ignored", and a thread that sees this raises it again later.
A handler that the job installs at any time simply replaces this one.

A job's own SIGTERM handler may end the process at once, so that handler is called only after the local write.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Protocol

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.1
_CHECKPOINTER_MODULE = "iostall.checkpoint.checkpointer"  # its handler only notes when the signal came
_Action = ctypes.c_size_t * 32  # room for a struct sigaction, which starts with the handler's address

_libc = ctypes.PyDLL(None)
_libc.signal.argtypes = [ctypes.c_int, ctypes.c_void_p]
_RECORDER = ctypes.cast(_libc.sigignore, ctypes.c_void_p).value


class Holder(Protocol):
    def is_safe(self) -> bool:
        """Whether the process may die at once."""

    def make_safe(self) -> None:
        """Called once a signal has come. The process dies when this returns."""

    def await_local_write(self) -> None:
        """Called before the job's own SIGTERM handler, which may have interrupted the main thread anywhere."""


class _AfterLocalWrite:
    """Stands in for the job's own SIGTERM handler."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        signal_hold.await_local_writes()
        self._handler(number, frame)


class SignalHold:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._holders: set[Holder] = set()
        self._held: set[int] = set()
        self._came_before_fork: set[int] = set()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Starts the thread ahead of ``hold``, which may be called at exit, when Python 3.12 starts no thread."""
        with self._lock:
            if not self._thread:
                self._thread = threading.Thread(target=self._watch, name="iostall-signals", daemon=True)
                self._thread.start()

    def hold(self, holder: Holder, make_unsafe: Callable[[], None]) -> None:
        """If a signal has come already, this ends the process once the earlier checkpoints are safe."""
        with self._lock:
            self._update(lambda _: False)
            make_unsafe()
            self._holders.add(holder)
            for number in _SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL and _handler(number) == signal.SIG_DFL:
                    _libc.signal(number, _RECORDER)
                    self._held.add(number)
        _delay_own_handler()
        self._wake.set()

    def await_local_writes(self) -> None:
        for holder in list(self._holders):
            holder.await_local_write()

    def release(self, holder: Holder) -> None:
        self._update(lambda other: other is holder)

    def note_fork(self) -> None:
        self._came_before_fork = {number for number in list(self._held) if _has_come(number)}

    def forget(self) -> None:
        """In a forked child, which must die of SIGTERM as a loader's or a pool's worker does."""
        sent_to_child = set(self._restore_defaults()) - self._came_before_fork
        SignalHold.__init__(self)
        for number in sent_to_child:
            os.kill(os.getpid(), number)

    def _watch(self) -> None:
        while True:
            self._wake.wait(_POLL_SECONDS if self._holders else None)
            self._wake.clear()
            self._update(lambda holder: holder.is_safe())

    def _update(self, is_done: Callable[[Holder], bool]) -> None:
        with self._lock:
            if any(_has_come(number) for number in self._held):
                try:
                    for holder in self._holders:
                        holder.make_safe()
                finally:
                    self._holders = set()
                    self._raise_again()
            self._holders = {holder for holder in self._holders if not is_done(holder)}
            if not self._holders:
                self._raise_again()

    def _raise_again(self) -> None:
        for number in self._restore_defaults():
            os.kill(os.getpid(), number)

    def _restore_defaults(self) -> list[int]:
        """Returns the signals that have come."""
        arrived = []
        for number in self._held:
            if _handler(number) == _RECORDER or _has_come(number):
                previous = _Action()
                _libc.sigaction(number, _Action(), previous)
                is_default = signal.getsignal(number) == signal.SIG_DFL
                if previous[0] == signal.SIG_IGN and is_default:
                    arrived.append(number)
                elif previous[0] != _RECORDER:  # the job has installed a handler in this very moment
                    _libc.sigaction(number, previous, None)
        self._held = set()
        return arrived


def _delay_own_handler() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return
    if getattr(handler, "__module__", None) in (__name__, _CHECKPOINTER_MODULE):
        return
    action = _Action()
    _libc.sigaction(signal.SIGTERM, None, action)
    signal.signal(signal.SIGTERM, _AfterLocalWrite(handler))
    _libc.sigaction(signal.SIGTERM, action, None)  # keeps its flags, and a C handler in front such as faulthandler's


def _handler(number: int) -> int:
    action = _Action()
    _libc.sigaction(number, None, action)
    return int(action[0])


def _has_come(number: int) -> bool:
    return _handler(number) == signal.SIG_IGN and signal.getsignal(number) == signal.SIG_DFL


signal_hold = SignalHold()
os.register_at_fork(before=signal_hold.note_fork, after_in_child=signal_hold.forget)
