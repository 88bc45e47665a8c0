"""A training process and all that it starts. Its output goes to the rank's log."""

import contextlib
import os
import signal
import subprocess
import time
from collections import deque
from pathlib import Path

from iostall.bench.ranks.context import RankContext
from iostall.recorder.redact import OutputRedactor
from iostall.system.children import CannotStartError
from iostall.system.procfs import read_optional

_GRACE_SECONDS = 5.0
_MAX_LINES = 500
_LONGEST_LINE = 500


class TrainingProcess:
    def __init__(
        self, context: RankContext, command: list[str], environment: dict[str, str], descriptors: tuple[int, ...] = ()
    ) -> None:
        self._context = context
        self._redactor = OutputRedactor(command, os.environ)
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            raise CannotStartError(command[0], error.errno or 0) from None
        assert self._process.stdout
        self._output = self._process.stdout.fileno()
        os.set_blocking(self._output, False)
        self._unfinished = b""
        self._lines: deque[bytes] = deque(maxlen=_MAX_LINES)
        self._groups = {self._process.pid}
        context.cleanup.will_end(list(self._groups))

    def ending(self) -> str | None:
        """How it ended, if it has. Call it often, since a full pipe would stall the training."""
        code = self._process.poll()
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._output, 1 << 16):
                *lines, rest = (self._unfinished + data).replace(b"\r", b"\n").split(b"\n")
                self._lines += [line[:_LONGEST_LINE] for line in lines if line.strip()]
                self._unfinished = rest[:_LONGEST_LINE]
        if code is None:
            return None
        last = f"; its last line: {self._text(self._lines[-1])}" if self._lines else ""
        if code < 0:
            return f"was killed by signal {-code}{last}"
        return f"ended with exit code {code}{last}"

    def find_groups(self) -> None:
        """A launcher such as torchrun puts its workers in groups of their own."""
        pending = [self._process.pid]
        groups = {self._process.pid}
        while pending:
            pid = pending.pop()
            with contextlib.suppress(OSError):
                groups.add(os.getpgid(pid))
                for path in Path(f"/proc/{pid}/task").glob("*/children"):
                    pending += [int(word) for word in read_optional(path).split()]
        if self._process.returncode is None:
            self._groups = groups
            self._context.cleanup.will_end(list(groups))

    def end(self) -> None:
        self.find_groups()
        for number in (signal.SIGTERM, signal.SIGKILL):
            for group in self._groups:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while not self.ending() and time.monotonic() < deadline:
                self._context.leader.send({})
                time.sleep(0.05)
        self._context.cleanup.will_end([])
        for line in filter(None, (*self._lines, self._unfinished)):
            self._context.writer.note("log", text=self._text(line), output=True)

    def _text(self, line: bytes) -> str:
        return self._redactor.redact(line.decode(errors="replace").rstrip())
