"""The queues of this node's agent. They are listed on disk, so that a new agent resumes them all."""

import contextlib
import os
import time
from pathlib import Path

from iostall.checkpoint.store import digest
from iostall.pacing.agent_client import state_folder

_FORGET_SECONDS = 14 * 86400


def register(root: Path) -> None:
    if folder := state_folder():
        with contextlib.suppress(OSError):
            (folder / f"queue-{digest.of_bytes(os.fsencode(root))[:16]}").symlink_to(root)


def registered() -> list[Path]:
    """Forgets the queues that have been removed, or left unused for long."""
    roots: list[Path] = []
    folder = state_folder()
    if not folder:
        return roots
    for link in sorted(folder.glob("queue-*")):
        with contextlib.suppress(OSError):
            if (link / "settings.json").exists() and time.time() - link.stat().st_mtime < _FORGET_SECONDS:
                roots.append(link.readlink())
            else:
                link.unlink()
    return roots
