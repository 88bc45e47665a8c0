"""Removes what one rank made and ends what it started, however the rank ends: `kill -9` included."""

import contextlib
import os
import shutil
import signal
import time

from iostall.system.channel import Channel, Message
from iostall.system.child_task import ChildTask

_PATIENCE_SECONDS = 20.0  # a file that a dying writer holds open keeps its folder for a moment


class CleanupProcess:
    def __init__(self) -> None:
        self._errand = ChildTask("iostall-janitor", _serve, outlives_parent=True)

    def will_remove(self, folder: str, *, only_if_empty: bool = False) -> None:
        """Say so before making it, under a name that nothing else can have. The latest goes first."""
        self._errand.channel.send({"folder": folder, "only_if_empty": only_if_empty})

    def will_end(self, groups: list[int]) -> None:
        """Process groups, in place of those named before."""
        self._errand.channel.send({"groups": groups})

    def sweep(self) -> None:
        self._errand.channel.send({"sweep": True})

    def has_swept(self, timeout_seconds: float) -> bool:
        """If a mount hangs, the janitor stays, and finishes when that answers again."""
        return self._errand.is_done(timeout_seconds)


def _serve(channel: Channel) -> Message:
    folders: list[Message] = []
    groups: list[int] = []
    while channel.is_open:
        messages = channel.receive(None)
        folders += [message for message in messages if "folder" in message]
        groups = next((message["groups"] for message in reversed(messages) if "groups" in message), groups)
        if any("sweep" in message for message in messages):
            break
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    problem = None
    for entry in reversed(folders):
        try:
            (_remove_if_empty if entry["only_if_empty"] else _remove)(entry["folder"])
        except OSError as error:
            problem = error
    if problem:
        raise problem
    return {}


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):  # the last rank's janitor succeeds
        os.rmdir(folder)


def _remove(folder: str) -> None:
    deadline = None
    while os.path.lexists(folder):
        try:
            shutil.rmtree(folder)
        except OSError:
            deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
