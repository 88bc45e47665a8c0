"""A run's folder on shared storage. Any call here may hang.

A checkpoint is committed in this order: the intent, which announces it to the other nodes; each node's files and then
its marker; the manifest; .metadata, which completes it; the pointer; and last, retention.

After a restart, one node may remove an unfinished checkpoint while another commits it. The first writes the removal
marker and then looks for the manifest. The second writes the manifest and then looks for the marker. So at least one
sees the other, and gives way. Once a newer checkpoint is complete, the first no longer gives way. It then cancels the
write of .metadata, which the second has begun before it looks, so that a commit that hangs cannot end later.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, cast

from iostall.checkpoint.store import digest, listings
from iostall.checkpoint.store.manifest import FILE, MANIFEST, METADATA, TORCH_FILE, Manifest, decode, is_name, serial_of
from iostall.errors import DamageError
from iostall.storage.backend import Backend
from iostall.storage.files import FileBackend

if TYPE_CHECKING:  # it needs botocore
    from iostall.storage.s3.backend import S3Backend

POINTER = "iostall-latest"
TEMPORARY_PREFIX = ".iostall-"  # starts the name of all that exists only during a flush, a back end's files included
INTENT = f"{TEMPORARY_PREFIX}intent"
DONE = f"{TEMPORARY_PREFIX}done-"  # this marker and the next end in the node's number
FAILED = f"{TEMPORARY_PREFIX}failed-"
REMOVING = f"{TEMPORARY_PREFIX}removing"


def pointed_name(destination: Backend) -> str | None:
    """The checkpoint that was published last. The user may have deleted it since."""
    try:
        name = destination.read(POINTER).decode(errors="replace").strip()
    except FileNotFoundError:
        return None
    return name if is_name(name) else None


def names_in(destination: Backend) -> list[str]:
    """The names of the checkpoints, complete or not, oldest first."""
    return sorted(filter(is_name, destination.list()), key=serial_of)


def listing(folder: Backend) -> list[str]:
    """Empty for a folder that retention has just removed, or that an object store still lists after its last key."""
    try:
        return folder.list()
    except FileNotFoundError:
        return []


def outer_manifest(folder: Path) -> Path:
    """The manifest of a pushed folder that Accelerate lists. One inside that folder would make its resume fail."""
    return folder.parent / f"{folder.name}.{MANIFEST}"


def outer_manifest_of(folder: Backend) -> Backend:
    """``outer_manifest`` on any storage. It is the empty key of the result."""
    if isinstance(folder, FileBackend):
        return FileBackend(outer_manifest(folder.path))
    return cast("S3Backend", folder).with_suffix(f".{MANIFEST}")


def has_outer_manifest(folder: Backend) -> bool:
    """On an object store it does not count while the intent is inside, since it may be left from a removed copy."""
    if isinstance(folder, FileBackend):
        return os.path.isfile(outer_manifest(folder.path)) and folder.is_folder()
    names = set(listing(folder))  # first, since a job may have no right to look beside its own prefix
    if INTENT in names or not listings.accelerate_checkpoints(names):
        return False
    return outer_manifest_of(folder).is_file("")


def read_manifest(folder: Backend, name: str = MANIFEST) -> Manifest:
    try:
        return decode(folder.read(name), folder.describe(name))
    except FileNotFoundError:
        if name != MANIFEST or not has_outer_manifest(folder):
            raise
    outer = outer_manifest_of(folder)
    return decode(outer.read(""), outer.describe())


def manifest_in(folder: Backend) -> Manifest | None:
    """A checkpoint's manifest, or its intent while it is being flushed. None if neither can be trusted."""
    for name in (MANIFEST, INTENT):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, DamageError):
            return read_manifest(folder, name)
    return None


def problems_in(folder: Backend, manifest: Manifest) -> list[str]:
    """Compares a checkpoint with its manifest, by reading every byte."""
    problems = []
    for name, entry in manifest.files.items():
        try:
            size_bytes = folder.stat(name).size_bytes
            if size_bytes != entry.size_bytes:
                problems.append(f"{name} has {size_bytes:,} bytes, not {entry.size_bytes:,}")
            elif digest.of_stream(folder.read_pieces(name, digest.PIECE_BYTES)) != entry.digest:
                problems.append(f"{name} has the wrong checksum")
        except OSError as error:
            problems.append(f"{name}: {error.strerror}")
    for name, attributes in (manifest.tree or {}).items():
        if stat.S_ISDIR(attributes.mode) and not folder.is_folder(name):
            problems.append(f"the folder {name} is missing")
        elif attributes.link and link_target(folder, name) != attributes.link:
            problems.append(f"{name} is not a link to {attributes.link}")
    return problems


def publish(destination: Backend, manifest: Manifest) -> None:
    """Moves the pointer to the newest complete checkpoint, and links the label of ``manifest``, which is complete."""
    complete = (name for name in reversed(names_in(destination)) if destination.exists(f"{name}/{METADATA}"))
    destination.write_bytes(POINTER, f"{next(complete, manifest.name)}\n".encode())
    if manifest.label and isinstance(destination, FileBackend) and _may_link(destination, manifest.label, manifest):
        points_to = f"{manifest.name}/{TORCH_FILE}" if manifest.kind == FILE else manifest.name
        with contextlib.suppress(OSError):  # not every file system has links, and a restore does not need this one
            destination.replace_link(manifest.label, points_to)


def retain(destination: Backend, newest: Manifest, keep: int | None, claim_serial: int) -> None:
    """Removes checkpoints from before ``newest``. With ``keep`` None, it removes only those never completed.

    ``claim_serial`` is that of the claim of the job that saved ``newest``. What other jobs saved after it stays.
    """
    kept = 0 if newest.pinned else 1
    older = [name for name in names_in(destination) if serial_of(name) < newest.serial]
    for name, manifest, is_complete in _inspect(destination, older[::-1], only_unfinished=keep is None):
        folder = destination.under(name)
        if not manifest or manifest.name != name:  # damaged, or a copy that the user made
            with contextlib.suppress(OSError):
                folder.delete_folder()  # only if it is empty
        elif manifest.job != newest.job and manifest.serial > claim_serial:
            continue
        elif not is_complete:
            if manifest.pinned:
                continue
            if manifest.run == newest.run:  # so only this node could commit it
                remove(folder, manifest)
            else:
                _remove_unfinished(folder, manifest, is_replaced=destination.exists(f"{newest.name}/{METADATA}"))
        elif keep is None or manifest.keep is None:
            continue
        elif newest.label and manifest.label == newest.label:
            remove(folder, manifest)
        elif not manifest.pinned and (manifest.step <= newest.step or newest.label):  # else the run was rolled back
            if kept >= max(keep, manifest.keep):  # a smaller keep never removes what was saved under a larger one
                remove(folder, manifest)
            else:
                kept += 1


def _inspect(
    destination: Backend, names: list[str], *, only_unfinished: bool = False
) -> Iterator[tuple[str, Manifest | None, bool]]:
    """Yields each name in order, with its manifest and whether it is complete.

    It looks at several side by side, but in batches, since a long run's manifests together may be large.
    """

    def inspect(name: str) -> tuple[str, Manifest | None, bool] | None:
        folder = destination.under(name)
        is_complete = folder.exists(METADATA)
        if is_complete and only_unfinished:
            return None
        return name, manifest_in(folder), is_complete

    for start in range(0, len(names), destination.files_at_once):
        with ThreadPoolExecutor(destination.files_at_once) as pool:
            batch = list(pool.map(inspect, names[start : start + destination.files_at_once]))
        yield from filter(None, batch)


def _remove_unfinished(folder: Backend, manifest: Manifest, *, is_replaced: bool) -> None:
    """It gives way to a commit that has begun, until a newer checkpoint is complete. That commit's node may be lost."""
    if not is_replaced and folder.exists(MANIFEST):
        return
    try:
        folder.write_bytes(REMOVING, b"")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # else only the removal can make room
            raise
    if not is_replaced and folder.exists(MANIFEST):
        folder.delete(REMOVING)
    else:
        folder.cancel_writes()
        remove(folder, manifest)


def is_intact(folder: Backend, manifest: Manifest) -> bool:
    """For the node that commits: whether no removal has begun. The marker outlasts the files, so it is sought first."""
    return not folder.exists(REMOVING) and manifest.files.keys() - {METADATA} <= set(listing(folder))


def remove_labelled(destination: Backend, label: str, before_serial: int) -> None:
    older = [name for name in names_in(destination) if serial_of(name) < before_serial]
    for name, manifest, _ in _inspect(destination, older):
        if manifest and manifest.label == label:
            if linked_name(destination, label) == name:
                destination.delete(label)
            remove(destination.under(name), manifest)


def remove(folder: Backend, manifest: Manifest) -> None:
    """Removes only what iostall put there. The checkpoint first stops looking complete, and its manifest goes last."""
    folder.delete(METADATA)
    folder.sync_folder()
    folder.delete_all(manifest.files)
    remove_temporaries(folder)
    folder.delete(MANIFEST)
    for parent in folders_above(manifest.files):
        with contextlib.suppress(OSError):
            folder.delete_folder(parent)


def remove_temporaries(folder: Backend) -> None:
    """The intent goes last, since without it or the manifest, nothing would remove the rest after a crash."""
    folder.abort_writes()
    prefixes = (TEMPORARY_PREFIX, f".{TEMPORARY_PREFIX}", f".{MANIFEST}.")  # the last two, of interrupted atomic writes
    names = listing(folder)
    folder.delete_all(name for name in names if name.startswith(prefixes) and name != INTENT)
    if INTENT in names:
        folder.delete(INTENT)


def folders_above(names: Iterable[str]) -> list[str]:
    """The keys of all folders that hold these files, each before the folder that holds it."""
    neighbours = {name.rpartition("/")[0]: name for name in names}.values()  # one file of each folder
    parents = {parent for name in neighbours for parent in PurePath(name).parents}
    return ["/".join(parent.parts) for parent in sorted(parents, reverse=True)]


def link_target(folder: Backend, name: str) -> str | None:
    """Where a symbolic link points. None for anything else, and on storage that has no links."""
    return folder.read_link(name) if isinstance(folder, FileBackend) else None


def linked_name(destination: Backend, label: str) -> str | None:
    """The checkpoint that a label's link leads to, or into. None if the label is no link of ours."""
    name = (link_target(destination, label) or "").partition("/")[0]
    return name if is_name(name) else None


def _may_link(destination: FileBackend, label: str, manifest: Manifest) -> bool:
    """A label's link never moves back from a newer checkpoint. It replaces a file, as the job's own save would."""
    if linked := linked_name(destination, label):
        return serial_of(linked) <= manifest.serial
    return not destination.is_taken(label) or (manifest.kind == FILE and not destination.is_folder(label))
