"""A run's folder on shared storage. Any call here may hang.

A checkpoint is committed in this order: the intent, which names it to the other nodes; each node's files and then
its marker; the manifest; .metadata, with which it is complete; the pointer; and last, retention.
"""

import contextlib
import errno
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from iostall.checkpoint.store import digest
from iostall.checkpoint.store.manifest import MANIFEST, METADATA, Manifest, is_name, read_manifest, serial_of
from iostall.errors import CheckpointError, DamageError
from iostall.formats import mountinfo
from iostall.system.durable import sync_folder, write_atomically
from iostall.system.procfs import KernelFile

POINTER = "iostall-latest"
OURS = ".iostall-"  # starts the name of all that exists only during a flush
INTENT, DONE, FAILED = f"{OURS}intent", f"{OURS}done-", f"{OURS}failed-"
_FSTAB = Path("/etc/fstab")
_MOUNT_POINT_DEPTH = 2  # as in /shared and /mnt/vast


class MissingMountError(CheckpointError):
    """The destination is not there, and that is not because the run is new."""


class MissingParentError(MissingMountError):
    """The network mount that held the destination answers, but the folder above the destination has been removed."""


@dataclass(frozen=True)
class SeenMount:
    point: str
    fstype: str | None  # it tells a container's mount from the empty folder that the host gave it instead


def locate(destination: Path, last_mount: SeenMount | None) -> tuple[SeenMount, bool]:
    """The mount that holds the destination, and whether that exists. If not, the run is new or has been removed."""
    exists = _is_folder(destination)  # this wakes an automounter
    real = Path(os.path.realpath(destination))
    found = mountinfo.containing(mountinfo.parse(KernelFile("/proc/self/mountinfo").text()), str(real))
    mount = SeenMount(found.point, found.fstype) if found else SeenMount("/", None)
    for expected in filter(None, [last_mount.point if last_mount else None, *_listed_mount_points()]):
        if real.is_relative_to(expected) and len(expected) > len(mount.point):
            raise MissingMountError(f"{expected}, which holds {destination}, is not mounted")
    if exists:
        return mount, True
    advice = "mount it, or for a new run make that folder"
    is_same_mount = last_mount in (mount, SeenMount(mount.point, None))
    if not _is_folder(real.parent):
        if is_same_mount and found and found.remote:
            raise MissingParentError(f"{real.parent} has been removed; to start a new run, make that folder")
        raise MissingMountError(f"neither {destination} nor the folder above it exists; {advice}")
    if is_same_mount:
        return mount, False
    if last_mount or destination.is_symlink():
        raise MissingMountError(f"{destination} has vanished; {advice}")
    is_shallow = len(real.parent.parts) - 1 <= _MOUNT_POINT_DEPTH and not real.is_relative_to("/tmp")
    if is_shallow and mount.point == "/" and not os.listdir(real.parent):
        raise MissingMountError(
            f"{destination} does not exist, and {real.parent} looks like a bare mount point; {advice}"
        )
    return mount, False


def make_folder(destination: Path) -> None:
    """Where the destination is a link to a run that was removed, this makes the folder that it points to."""
    if not _is_folder(destination):
        real = Path(os.path.realpath(destination))
        real.mkdir(exist_ok=True)
        sync_folder(real.parent)


def pointed_name(destination: Path) -> str | None:
    """The checkpoint that was published last. The user may have deleted it since."""
    try:
        name = (destination / POINTER).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    return name if is_name(name) else None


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
    for name, attributes in (manifest.tree or {}).items():
        path = folder / name
        if stat.S_ISDIR(attributes.mode) and not path.is_dir():
            problems.append(f"the folder {name} is missing")
        elif attributes.link and not (path.is_symlink() and os.readlink(path) == attributes.link):
            problems.append(f"{name} is not a link to {attributes.link}")
    return problems


def publish(destination: Path, manifest: Manifest) -> None:
    """Points to a checkpoint that is complete."""
    complete = (name for name in reversed(names_in(destination)) if (destination / name / METADATA).exists())
    write_atomically(destination / POINTER, f"{next(complete, manifest.name)}\n".encode())
    if manifest.label and _may_link(destination / manifest.label, manifest):
        temporary = destination / f"{OURS}link-{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):  # not every file system has links, and nothing depends on this one
            temporary.symlink_to(manifest.name)
            temporary.replace(destination / manifest.label)


def retain(destination: Path, newest: Manifest, keep: int | None, claim_serial: int) -> None:
    """Removes checkpoints from before ``newest``. With ``keep`` None, only those that were never completed go.

    ``claim_serial`` is that of the claim of the job that saved ``newest``. What other jobs saved after it stays.
    """
    kept = 0 if newest.pinned else 1
    for name in reversed([name for name in names_in(destination) if serial_of(name) < newest.serial]):
        folder = destination / name
        manifest = manifest_in(folder)
        if not manifest or manifest.name != name:  # damaged, or a copy that the user made
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        elif manifest.job != newest.job and manifest.serial > claim_serial:
            continue
        elif not (folder / METADATA).exists():
            if not manifest.pinned:
                remove(folder, manifest)
        elif keep is None or manifest.keep is None:
            continue
        elif newest.label and manifest.label == newest.label:
            remove(folder, manifest)
        elif not manifest.pinned and (manifest.step <= newest.step or newest.label):  # else a run has gone back
            if kept >= max(keep, manifest.keep):  # a smaller keep never removes what was saved under a larger one
                remove(folder, manifest)
            else:
                kept += 1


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


def _may_link(label: Path, manifest: Manifest) -> bool:
    """Never over a file of the user's, and never back from a newer checkpoint."""
    if linked := _linked(label):
        return serial_of(linked) <= manifest.serial
    return not os.path.lexists(label)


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
