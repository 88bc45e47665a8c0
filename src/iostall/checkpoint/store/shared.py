"""A run's folder on shared storage. Any call here may hang.

A checkpoint is committed in this order: the intent, which names it to the other nodes; each node's files and then
its marker; the manifest; .metadata, with which it is complete; the pointer; and last, retention.
"""

import contextlib
import errno
import os
from pathlib import Path

from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import MANIFEST, METADATA, Manifest, is_name, read_manifest, serial_of
from iostall.collect.procfs import KernelFile
from iostall.durable import sync_folder, write_atomically
from iostall.errors import CheckpointError, DamageError
from iostall.formats import mountinfo

POINTER = "iostall-latest"
OURS = ".iostall-"  # starts the name of all that exists only during a flush
INTENT, DONE, FAILED = f"{OURS}intent", f"{OURS}done-", f"{OURS}failed-"
_FSTAB = Path("/etc/fstab")
_MOUNT_POINT_DEPTH = 2  # as in /shared and /mnt/vast


class MissingMountError(CheckpointError):
    """The destination is not there, and that is not because the run is new."""


def locate(destination: Path, last_mount: str | None) -> tuple[str, bool]:
    """The mount point that holds it, and whether it exists yet."""
    exists, real = _is_folder(destination), Path(os.path.realpath(destination))  # the first wakes an automounter
    mounts = mountinfo.parse(KernelFile("/proc/self/mountinfo").text())
    point = mount.point if (mount := mountinfo.containing(mounts, str(real))) else "/"
    for expected in filter(None, [last_mount, *_listed_mount_points()]):
        if real.is_relative_to(expected) and len(expected) > len(point):
            raise MissingMountError(f"{expected}, which holds {destination}, is not mounted")
    advice = "mount it, or for a new run make that folder"
    if not exists and (last_mount or destination.is_symlink()):
        raise MissingMountError(f"{destination} has vanished; {advice}")
    if not exists and not _is_folder(real.parent):
        raise MissingMountError(f"neither {destination} nor the folder above it exists; {advice}")
    shallow = len(real.parent.parts) - 1 <= _MOUNT_POINT_DEPTH and point == "/" and not real.is_relative_to("/tmp")
    if not exists and shallow and not os.listdir(real.parent):
        raise MissingMountError(
            f"{destination} does not exist, and {real.parent} looks like a bare mount point; {advice}"
        )
    return point, exists


def names_in(destination: Path) -> list[str]:
    """Of the checkpoints, complete or not. Oldest first."""
    return sorted(filter(is_name, os.listdir(destination)), key=serial_of)


def manifest_in(folder: Path) -> Manifest | None:
    """Or the intent, while it is being flushed. None if neither can be trusted."""
    for name in (MANIFEST, INTENT):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, DamageError):
            return read_manifest(folder / name)
    return None


def problems_in(folder: Path, manifest: Manifest) -> list[str]:
    """By reading every byte."""
    problems = []
    for name, entry in manifest.files.items():
        try:
            if (size := (folder / name).stat().st_size) != entry.size_bytes:
                problems.append(f"{name} has {size:,} bytes, not {entry.size_bytes:,}")
            elif digest.of_file(folder / name) != entry.digest:
                problems.append(f"{name} has the wrong checksum")
        except OSError as error:
            problems.append(f"{name}: {error.strerror}")
    return problems


def publish(destination: Path, manifest: Manifest) -> None:
    """Points to a checkpoint that is complete."""
    complete = (name for name in reversed(names_in(destination)) if (destination / name / METADATA).exists())
    write_atomically(destination / POINTER, f"{next(complete, manifest.name)}\n".encode())
    if manifest.label and (_linked(destination / manifest.label) or not os.path.lexists(destination / manifest.label)):
        temporary = destination / f"{OURS}link-{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):  # not every file system has links, and nothing depends on this one
            temporary.symlink_to(manifest.name)
            temporary.replace(destination / manifest.label)


def retain(destination: Path, newest: Manifest, keep: int | None) -> None:
    """Of the checkpoints before ``newest``. With ``keep`` None, only those that were never completed go."""
    kept = 1
    for name in reversed([name for name in names_in(destination) if serial_of(name) < newest.serial]):
        manifest, complete = manifest_in(destination / name), (destination / name / METADATA).exists()
        if not manifest or manifest.name != name:  # damaged, or a copy that the user made
            with contextlib.suppress(OSError):
                os.rmdir(destination / name)
        elif not complete:
            if not manifest.pinned:
                remove(destination / name, manifest)
        elif keep is not None and (manifest.step <= newest.step or newest.label):  # else a run has gone back
            kept += not manifest.pinned
            if (kept > keep + newest.pinned and not manifest.pinned) or (
                newest.label and manifest.label == newest.label
            ):
                remove(destination / name, manifest)


def remove_labelled(destination: Path, label: str, before_serial: int) -> None:
    for name in names_in(destination):
        if (
            serial_of(name) < before_serial
            and (manifest := manifest_in(destination / name))
            and manifest.label == label
        ):
            if _linked(destination / label) == name:
                (destination / label).unlink()
            remove(destination / name, manifest)


def remove(folder: Path, manifest: Manifest) -> None:
    """Only what iostall put there. First it stops looking complete, and the manifest goes last."""
    (folder / METADATA).unlink(missing_ok=True)
    sync_folder(folder)
    for name in manifest.files:
        (folder / name).unlink(missing_ok=True)
    tidy(folder)
    (folder / MANIFEST).unlink(missing_ok=True)
    for parent in sorted({parent for name in manifest.files for parent in Path(name).parents}, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(folder / parent)


def tidy(folder: Path) -> None:
    for name in os.listdir(folder):
        if name.startswith((OURS, f".{OURS}", f".{MANIFEST}.")):  # the last two are torn atomic writes
            (folder / name).unlink(missing_ok=True)


def _linked(path: Path) -> str | None:
    return target if path.is_symlink() and is_name(target := os.readlink(path)) else None


def _is_folder(path: Path) -> bool:
    """Unlike is_dir, it does not take a broken mount for an absent folder."""
    try:
        os.stat(f"{path}/.")
    except OSError as error:
        if error.errno != errno.ENOENT:
            raise
        return False
    return True


def _listed_mount_points() -> list[str]:
    try:
        rows = [line.split() for line in _FSTAB.read_text(errors="replace").splitlines()]
    except OSError:
        return []
    return [os.path.normpath(mountinfo.unescape(row[1])) for row in rows if len(row) > 2 and row[0][0] != "#"]
