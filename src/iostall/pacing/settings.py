"""What a trainer or a push tells the agent about its destination."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from iostall.errors import IostallError
from iostall.formats.settings import as_text
from iostall.pacing import slots
from iostall.pacing.policy import find_policy

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/|.*://", re.IGNORECASE)  # pathlib turns s3://bucket into s3:/bucket


@dataclass(frozen=True, kw_only=True)
class Settings:
    destination: str
    policy: str | None  # its text, since the file may lie on the storage that hangs
    coordinator: str | None


def folder_path(given: str | os.PathLike[str], role: str) -> Path:
    """The absolute path, with ~ expanded. The folder is not touched."""
    text = os.fspath(given)
    if not text or _URL.match(text):
        raise IostallError(f"{role} must be a folder on a mounted file system, not {text!r}")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        raise IostallError(f"{role} is {text!r}, and no such home folder is known")
    return Path(os.path.abspath(expanded))


def settings_for(
    destination: str | os.PathLike[str], policy: str | os.PathLike[str] | None, coordinator: str | None
) -> Settings:
    """Checks the settings now, so that a mistake does not show only in the agent's log. It touches no destination."""
    folder = folder_path(destination, "the destination")
    found = find_policy(os.path.expanduser(policy) if policy else None)
    coordinator = coordinator or os.environ.get("IOSTALL_COORDINATOR") or None
    if coordinator:
        slots.connect(coordinator)  # this only checks the URL
    return Settings(destination=str(folder), policy=as_text(found) if found else None, coordinator=coordinator)
