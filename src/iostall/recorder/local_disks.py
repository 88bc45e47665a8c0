"""Finds the local disks on which the next run could keep its cache and its checkpoints."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from iostall.formats import mountinfo
from iostall.stage.settings import FOLDER_VARIABLE, local_folder

_DISK_TYPES = ("bcachefs", "btrfs", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs")
_NOT_FOR_SCRATCH = re.compile(r"/|/(?:boot|dev|etc|home[^/]*|opt|proc|root|run|sys|usr|var)(?:/.*)?")


def local_disks(mounts: list[mountinfo.Mount]) -> list[dict[str, Any]]:
    """A folder that this user may write to on each local disk. A scheduler's TMPDIR would be gone in the next job."""
    points = [mount.point for mount in mounts if is_for_scratch(mount.point)]
    own = [os.path.join(point, os.environ.get("USER", "")) for point in points]
    default = local_folder(None)
    disks: dict[str, dict[str, Any]] = {}
    for folder in map(os.path.normpath, (default, *own, *points)):
        if _is_on_a_disk(folder, mounts) and _is_on_a_disk(os.path.realpath(folder), mounts):
            existing = next(str(path) for path in (Path(folder), *Path(folder).parents) if path.exists())
            if (folder == default or existing == folder) and os.path.isdir(existing) and os.access(existing, os.W_OK):
                is_named = folder == default and bool(os.environ.get(FOLDER_VARIABLE))
                disk = {"path": folder, "free_bytes": shutil.disk_usage(existing).free, "is_named": is_named}
                disks.setdefault(str(os.stat(existing).st_dev), disk)
    return list(disks.values())


def is_for_scratch(mount_point: str) -> bool:
    """False for the system's own mounts, and for homes."""
    return not _NOT_FOR_SCRATCH.fullmatch(mount_point)


def _is_on_a_disk(folder: str, mounts: list[mountinfo.Mount]) -> bool:
    """By its text alone, so that no other mount is touched."""
    mount = mountinfo.containing(mounts, folder)
    return mount is not None and mount.fstype in _DISK_TYPES
