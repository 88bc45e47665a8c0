"""Removes what one rank made and ends what it started, however the rank ends: `kill -9` included."""

import contextlib
import os
import shutil
import signal
import time

from iostall.system.channel import Channel, Message
from iostall.system.child_task import ChildTask

_RETRY_SECONDS = 20.0  # a file that a dying writer holds open keeps its folder for a moment


class CleanupProcess:
    def __init__(self) -> None:
        self._task = ChildTask("iostall-cleanup", _serve, outlives_parent=True)

    def will_remove(self, folder: str, *, only_if_empty: bool = False) -> None:
        """Register a folder before creating it. Its name must be unique. Folders are removed in reverse order."""
        self._task.channel.send({"folder": folder, "only_if_empty": only_if_empty})

    def will_end(self, groups: list[int]) -> None:
        """Register the process groups to kill, in place of those registered before."""
        self._task.channel.send({"groups": groups})

    def sweep(self) -> None:
        """Start the cleanup now. Otherwise it starts when this process dies."""
        self._task.channel.send({"sweep": True})

    def has_swept(self, timeout_seconds: float) -> bool:
        """Whether the cleanup is done. On a hung mount the process stays, and finishes when the mount answers."""
        return self._task.is_done(timeout_seconds)


def _serve(channel: Channel) -> Message:
    folders: list[Message] = []
    groups: list[int] = []
    while channel.is_open:
        messages = channel.receive(None)
        for message in messages:
            if "folder" in message:
                folders.append(message)
            if "groups" in message:
                groups = message["groups"]
        if any("sweep" in message for message in messages):
            break
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    problem = None
    for entry in reversed(folders):
        try:
            if entry["only_if_empty"]:
                _remove_if_empty(entry["folder"])
            else:
                _remove(entry["folder"])
        except OSError as error:
            problem = error
    if problem:
        raise problem
    return {}


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):  # only the last rank to clean up finds the folder empty
        os.rmdir(folder)


def _remove(folder: str) -> None:
    deadline = None
    while os.path.lexists(folder):
        try:
            shutil.rmtree(folder)
        except OSError:
            if deadline is None:
                deadline = time.monotonic() + _RETRY_SECONDS
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
