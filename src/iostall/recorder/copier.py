"""The process that copies the spool to the output directory.

It is a separate process because the output is often on the storage that is stalling, and a process that writes to
a hung mount cannot even be killed. Nothing else touches the output while the job runs.
"""

import contextlib
import os
import select
import socket
from collections.abc import Callable
from pathlib import Path

from iostall.recorder.mirror import Mirror
from iostall.recorder.spool import Spool
from iostall.recording import schema
from iostall.system import children

_EVERY_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # for the last pass, after the job has ended
_DONE = b"done"


class Copier:
    """The supervisor's handle on the copier process. The last pass starts when the pipe ``recording`` closes."""

    def __init__(self, spool: Spool, output: Path, recording: int, warn_once: Callable[[str], None]) -> None:
        self._spool = spool
        self._output = output
        self._warn_once = warn_once
        self._channel, child_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._done = False

        def work() -> None:
            self._channel.close()
            children.redirect_to_null((0, 1, 2))
            children.close_all_but(recording, child_channel.fileno())
            _copy(spool, output, recording, child_channel)

        children.fork("iostall-copy", work)
        os.close(recording)
        child_channel.close()

    def check(self, timeout_seconds: float = 0.0) -> None:
        """Reads the copier's messages, and warns if it has failed."""
        while not self._done and select.select([self._channel], [], [], timeout_seconds)[0]:
            message = self._channel.recv(4096)
            self._done = message == _DONE
            if not self._done:
                self._warn(message.decode() or "the copying process was killed")
            if not message:
                break

    def finish(self) -> Path:
        """Waits for the last pass, and returns where the part is now."""
        self.check(_GRACE_SECONDS)
        if self._done:
            return self._output / self._spool.writer.path.name
        self._warn("it does not answer")
        with contextlib.suppress(OSError):
            self._channel.send(b"keep the spool")
        return self._spool.writer.path

    def _warn(self, reason: str) -> None:
        self._warn_once(f"cannot copy to {self._output}: {reason}; the recording is kept in {self._spool.folder}")


def _copy(spool: Spool, output: Path, recording: int, channel: socket.socket) -> None:
    def send(message: bytes) -> None:
        with contextlib.suppress(OSError):
            channel.send(message)

    mirrors: dict[Path, Mirror] = {}
    failed = False
    last = False
    while True:
        try:
            for manifest in spool.folder.glob(f"*/{schema.MANIFEST}"):  # a benchmark spools the parts of all its ranks
                mirror = mirrors.setdefault(manifest, Mirror(manifest.parent, output))
                mirror.copy()
                if last:
                    mirror.sync()
            if last:
                if not mirrors:
                    raise FileNotFoundError("the spool has vanished")
                break
        except OSError as error:
            if not failed:
                failed = True
                send((error.strerror or str(error)).encode())
            if last:
                return
        last = bool(select.select([recording], [], [], _EVERY_SECONDS)[0])
    # A supervisor that has given up waiting is reading the spool, and has told the user that it is kept.
    if not (select.select([channel], [], [], 0)[0] and channel.recv(1)):
        spool.remove()
    send(_DONE)
