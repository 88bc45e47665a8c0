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
    roots, folder = [], state_folder()
    for link in sorted(folder.glob("queue-*")) if folder else []:
        with contextlib.suppress(OSError):
            if (link / "settings.json").exists() and time.time() - link.stat().st_mtime < _FORGET_SECONDS:
                roots.append(link.readlink())
            else:
                link.unlink()
    return roots
