"""What a trainer or a push tells the agent about its destination."""

import os
from dataclasses import dataclass

from iostall.errors import IostallError
from iostall.formats.settings import as_text
from iostall.pacing import slots
from iostall.pacing.policy import find_policy


@dataclass(frozen=True, kw_only=True)
class Settings:
    destination: str
    policy: str | None  # its text, since the file may lie on the storage that hangs
    coordinator: str | None


def settings_for(
    destination: str | os.PathLike[str], policy: str | os.PathLike[str] | None, coordinator: str | None
) -> Settings:
    """Checked now, so that a mistake shows at the start and not in the agent's log. The destination is not touched."""
    if not os.fspath(destination) or "://" in os.fspath(destination):
        raise IostallError(f"the destination must be a folder on a mounted file system, not {os.fspath(destination)!r}")
    found = find_policy((policy and os.fspath(policy)) or None)
    if coordinator := coordinator or os.environ.get("IOSTALL_COORDINATOR") or None:
        slots.connect(coordinator)
    return Settings(
        destination=os.path.abspath(destination), policy=as_text(found) if found else None, coordinator=coordinator
    )
