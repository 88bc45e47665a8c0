"""Forks iostall's helper processes, starts the job, and prints messages alongside the job's output."""

import contextlib
import ctypes
import errno
import gc
import itertools
import os
import signal
from collections.abc import Callable, Iterable

from iostall.errors import IostallError
from iostall.formats.redact import redact_program
from iostall.units import printable

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


class CannotStartError(IostallError):
    """A program could not be started. The exit code is the one that a shell would give."""

    def __init__(self, program: str, number: int) -> None:
        reason = "command not found" if number == errno.ENOENT else os.strerror(number).lower()
        super().__init__(f"cannot run {redact_program(program)!r}: {reason}")
        self.number = number
        self.exit_code = 127 if number == errno.ENOENT else 126


def say(text: str) -> None:
    """Print to stderr in one write, so as not to interleave with the job's output. A closed stream is ignored."""
    with contextlib.suppress(OSError):
        os.write(2, f"iostall: {printable(text)}\n".encode())


def warn(text: str) -> None:
    say(f"warning: {text}")


class WarnOnce:
    """Prints only the first warning among all processes forked after its creation.

    One full disk can stop both the recorder and the copier, and should cause one warning.
    """

    def __init__(self) -> None:
        self._token, write_end = os.pipe()
        os.write(write_end, b"!")
        os.close(write_end)

    def __call__(self, text: str) -> None:
        if os.read(self._token, 1):
            warn(text)


def become_subreaper() -> None:
    """Orphans below this process become its children, so they stay descendants that it may inspect."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork(name: str, work: Callable[[], None]) -> int:
    """Run ``work`` in a child that never returns into the caller's code. It exits with 1 if that raises."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
        work()
        code = 0
    finally:
        os._exit(code)


def reserve_streams() -> None:
    """A closed standard stream stays closed for the job, but no pipe of ours may take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def undo_locale_coercion() -> None:
    """In the C locale, Python sets LC_CTYPE for itself and, unasked, for its children."""
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        if not any(entry.startswith(b"LC_CTYPE=") for entry in file.read().split(b"\0")):
            os.environ.pop("LC_CTYPE", None)


def redirect_to_null(streams: Iterable[int]) -> None:
    """Point the streams at /dev/null. A helper that held the job's pipes open would keep their readers waiting."""
    null = os.open(os.devnull, os.O_RDWR)
    for stream in streams:
        os.dup2(null, stream)
    if null > 2:
        os.close(null)


def close_all_but(*descriptors: int) -> None:
    """Close a forked child's other descriptors, which would keep the parent's pipes and sockets open."""
    gc.freeze()  # a finalizer must not close a descriptor whose number has been used again
    bounds = [2, *sorted(descriptors), os.sysconf("SC_OPEN_MAX")]
    for below, above in itertools.pairwise(bounds):
        os.closerange(below + 1, above)


def spawn_job(command: list[str], environment: dict[str, str], mask: Iterable[int]) -> int:
    """Start the job as a shell would: same group, same descriptors, and none of Python's signal settings.

    It avoids posix_spawn, which leaves the C library's internal signals ignored.
    """
    errno_reader, errno_writer = os.pipe()

    def become_job() -> None:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # a script with no #! line
                os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)
            os.write(errno_writer, b"%d" % (error.errno or errno.EINVAL))

    pid = fork("iostall-job", become_job)
    os.close(errno_writer)
    with open(errno_reader, "rb") as pipe:
        number = int(pipe.read() or 0)
    if number:
        os.waitpid(pid, 0)
        raise CannotStartError(command[0], number)
    return pid
