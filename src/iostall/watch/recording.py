"""The recording of a watch. It grows on a local disk, and is diagnosed there."""

import os
from pathlib import Path
from typing import Any

from iostall.diagnose.diagnosis import diagnose_attempt
from iostall.diagnose.report import Report
from iostall.errors import IostallError, NotMeasurableError
from iostall.recorder.copier import Copier
from iostall.recorder.spool import Spool
from iostall.recording.attempts import Attempt
from iostall.recording.reader import Part
from iostall.recording.writer import PartWriter
from iostall.system.channel import Message, StoppedError
from iostall.system.children import warn
from iostall.system.deadline import call_in_child
from iostall.watch.watcher import Files

_OUTPUT_SECONDS = 3.0


class Recording:
    """Only forked children touch ``output``, since it may hang. So add the first part before any thread starts."""

    def __init__(self, output: Path | None) -> None:
        self._output = output
        self._spool: Spool | None = None
        self._copier: Copier | None = None
        self._end_pipe = -1  # closing this starts the copier's last pass
        self._writers: dict[str, PartWriter] = {}
        if output:
            _check_writable(output)

    def add_part(self, node: str, manifest: dict[str, Any]) -> None:
        try:
            if self._spool:
                self._writers[node] = PartWriter.create(self._spool.folder, manifest)
                return
            self._spool = Spool.create(None, manifest)
        except OSError as error:
            raise IostallError(f"there is no room for the recording in a local temporary folder: {error}") from None
        self._writers[node] = self._spool.writer
        if self._output:
            ended, self._end_pipe = os.pipe()
            self._copier = Copier(self._spool, self._output, ended, warn)

    def append(self, node: str, files: Files) -> None:
        writer = self._writers[node]
        for name, pieces in files.items():
            writer.put(name, b"".join(pieces))
        try:
            writer.flush()
        except OSError as error:
            raise IostallError(f"cannot record to {writer.path}: {error.strerror}") from None
        if self._copier:
            self._copier.check()

    def note_limit(self, text: str) -> None:
        """Notes in every part something that the whole recording lacks."""
        for node, writer in self._writers.items():
            writer.note("limit", text=text)
            self.append(node, {})

    def diagnose(self) -> Report:
        """Diagnoses the parts as one attempt, however far apart their clocks are."""
        if not self._writers:
            raise NotMeasurableError("nothing was recorded")
        return diagnose_attempt([Attempt([Part(writer.path) for writer in self._writers.values()])], 1, []).report

    def close(self) -> Path | None:
        """Returns where the recording is now, or None if it was not to be kept."""
        if self._spool and self._copier:
            os.close(self._end_pipe)
            self._spool.remove_socket()
            return self._copier.finish().parent
        if self._spool:
            self._spool.remove()
        return None


def _check_writable(output: Path) -> None:
    def attempt() -> Message:
        try:
            output.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            return {"problem": "it is not a directory"}
        except OSError as error:
            return {"problem": error.strerror}
        return {} if os.access(output, os.W_OK) else {"problem": "it may not be written to"}

    try:
        problem = call_in_child(attempt, output, _OUTPUT_SECONDS).get("problem")
    except StoppedError as error:  # this hang may be the very problem that the user wants to watch
        warn(f"{error}; the recording is copied there if it answers in time")
        return
    if problem:
        raise IostallError(f"cannot record to {output}: {problem}")
