"""Assembles a pushed folder on shared storage and gives it its name. Any call here may hang, or be repeated.

Frameworks take every entry of their checkpoint folder for a finished checkpoint, and rotate or resume it. So the
copy is assembled beside that folder, and is renamed into it when it is whole.
"""

import errno
import os
import stat
from collections.abc import Callable
from pathlib import Path

from iostall.checkpoint.store import shared, tree
from iostall.checkpoint.store.local import LocalCheckpoint
from iostall.checkpoint.store.manifest import MANIFEST, Attributes, Entry
from iostall.errors import DamageError
from iostall.storage.attributes import UNSUPPORTED, inherit, remove_tree, set_mode, set_time
from iostall.storage.backend import Backend
from iostall.storage.files import FileBackend

_INSIDE = "inside"  # a local mark: no rename leads from beside the destination into it
_NO_ROOM_BESIDE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EDQUOT, errno.ENOSPC)

CopyFiles = Callable[[Backend, dict[str, Entry]], None]  # writes the given files into a folder


class Push:
    """It needs a file system, because it renames a folder and keeps modes, times and links."""

    def __init__(self, checkpoint: LocalCheckpoint, destination: FileBackend) -> None:
        self._checkpoint = checkpoint
        self._manifest = checkpoint.manifest
        self._destination = Path(os.path.realpath(destination.path))
        self._target = destination.under(str(self._manifest.label))
        # Accelerate sorts by the first number in a name, and torchtitan looks for "step-N" anywhere in it.
        self._assembly_name = f"{shared.TEMPORARY_PREFIX}0-{checkpoint.serial:x}"

    def flush(self, copy: CopyFiles) -> None:
        if not self._has_arrived():
            folder = FileBackend(self._make_assembly_folder())
            self._fill(folder, copy)
            try:
                folder.rename_to(self._target)
            except OSError as error:
                if error.errno == errno.EXDEV:  # as across project quotas
                    self._checkpoint.mark(_INSIDE)
                    self.discard()
                raise
        if self._manifest.tree and self._is_own(self._target):
            _apply(self._target.path, self._manifest.tree["."])  # only now, since a read-only folder cannot be moved
        FileBackend(self._destination).sync_folder()
        self.discard()

    def discard(self) -> None:
        """Removes a half-assembled copy, wherever it lies."""
        remove_tree(self._destination.parent / self._assembly_name)
        remove_tree(self._destination / self._assembly_name)
        remove_tree(self._destination / f"{shared.TEMPORARY_PREFIX}{self._checkpoint.name}")  # as release 0.1 left it

    def _has_arrived(self) -> bool:
        """Whether this push, or one with the same content, is in place. Raises if anything else has the name."""
        target = self._target
        if not target.is_taken():
            return False
        earlier = shared.manifest_in(target)
        if not earlier:
            if target.read_link() is not None or not target.is_folder() or target.list():
                raise DamageError(f"{target} exists, and holds files that iostall did not put there")
            return False
        if earlier.name == self._manifest.name:  # a rename has happened that was reported as failed
            return True
        if not tree.is_same_content(earlier, self._manifest) or shared.problems_in(target, earlier):
            raise DamageError(tree.name_is_taken(target.path))
        return True

    def _is_own(self, folder: Backend) -> bool:
        found = shared.manifest_in(folder)
        return found is not None and found.name == self._manifest.name

    def _make_assembly_folder(self) -> Path:
        if not self._checkpoint.has(_INSIDE) and not os.path.ismount(self._destination):
            beside = self._destination.parent / self._assembly_name
            try:
                beside.mkdir(stat.S_IRWXU)
                inherit(self._destination, beside)
                return beside
            except FileExistsError:
                return beside
            except OSError as error:
                if error.errno not in _NO_ROOM_BESIDE:
                    raise
        inside = self._destination / self._assembly_name
        inside.mkdir(stat.S_IRWXU if self._manifest.tree else 0o777, exist_ok=True)
        return inside

    def _fill(self, folder: FileBackend, copy: CopyFiles) -> None:
        attributes = self._manifest.tree or {}
        if attributes:
            _apply(folder.path, attributes["."], stat.S_IRWXU)
        for name, item in attributes.items():
            if stat.S_ISDIR(item.mode):
                (folder.path / name).mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        copy(folder, {name: entry for name, entry in self._manifest.files.items() if not folder.exists(name)})
        for name, item in attributes.items():
            if item.link and folder.read_link(name) is None:
                self._link(folder, name, item.link)
        for name in set(folder.list()) - {*attributes, *self._manifest.files}:
            if name.startswith((shared.TEMPORARY_PREFIX, f".{MANIFEST}.")):  # left by a stuck or interrupted write
                folder.delete(name)
        if changed := tree.first_changed(self._checkpoint.data, self._manifest):
            raise DamageError(f"{changed} was written to after the push; push a folder only once it is finished")
        folder.write_bytes(MANIFEST, self._manifest.encode())
        for name in sorted(attributes.keys() - {"."}, reverse=True):  # a folder after its content
            if stat.S_ISDIR(attributes[name].mode):
                folder.sync_folder(name)
            _apply(folder.path / name, attributes[name])
        if attributes:
            _apply(folder.path, attributes["."], stat.S_IRWXU)

    def _link(self, folder: FileBackend, name: str, points_to: str) -> None:
        try:
            folder.make_link(name, points_to)
        except OSError as error:
            if error.errno in UNSUPPORTED:
                raise DamageError(f"{name} is a symbolic link, which {self._destination} cannot hold") from error
            raise


def _apply(path: Path, attributes: Attributes, extra_mode: int = 0) -> None:
    set_time(path, attributes.mtime_ns)
    if not attributes.link:
        set_mode(path, attributes.mode | extra_mode)
