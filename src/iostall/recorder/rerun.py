"""Notes, as a job ends, what its report needs to write the next command: its harmless words, and the local disks."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iostall.errors import IostallError
from iostall.formats import mountinfo
from iostall.formats.harmless_values import is_plain_value
from iostall.formats.redact import redact_command
from iostall.recorder.local_disks import local_disks
from iostall.recording.writer import PartWriter
from iostall.system.deadline import call_in_child
from iostall.system.procfs import KernelFile

_SECONDS = 1.0  # a word may name a file on a mount that hangs


def note_rerun(writer: PartWriter, options: Sequence[str], command: Sequence[str], output: Path | None) -> None:
    """Without this note, the next command has the recording's own, which hides more."""

    def describe() -> dict[str, Any]:
        return {
            "options": _with_real_folders(options),
            "command": redact_command(command, is_harmless=_is_harmless),
            "output": _unused_name(output) if output else "",
            "disks": local_disks(mountinfo.parse(KernelFile("/proc/self/mountinfo").text())),
        }

    with contextlib.suppress(OSError, IostallError):
        # The record has no time of its own, so that it does not lengthen the job.
        writer.note("rerun", time_ns=0, **call_in_child(describe, "the command's files", _SECONDS))
        writer.flush()


def _with_real_folders(options: Sequence[str]) -> list[str]:
    """The report compares these folders with real paths."""
    words = list(options)
    for index, word in enumerate(options[:-1]):
        if word in ("--stage", "--checkpoints") and "://" not in options[index + 1]:
            words[index + 1] = os.path.realpath(os.path.expanduser(options[index + 1]))
    return words


def _is_harmless(value: str, option: str) -> bool:
    """The name of a file is no secret from those who can see the recording, which holds paths anyway."""
    return value.isprintable() and (is_plain_value(value, option) or os.path.lexists(os.path.expanduser(value)))


def _unused_name(output: Path) -> str:
    """rec-2 for rec, and rec-3 for rec-2."""
    stem = re.sub(r"-\d\d?$", "", str(output) if output.name not in ("", "..") else os.path.abspath(output))
    return next(f"{stem}-{count}" for count in itertools.count(2) if not os.path.lexists(f"{stem}-{count}"))
