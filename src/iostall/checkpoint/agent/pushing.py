"""Assembles a pushed folder on shared storage and gives it its name. Any call here may hang, or be repeated.

Frameworks take every entry of their checkpoint folder for a finished checkpoint, and rotate or resume it. So the
copy is assembled beside that folder, and is renamed into it when it is whole.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from iostall.checkpoint.store import shared, tree
from iostall.checkpoint.store.local import LocalCheckpoint
from iostall.checkpoint.store.manifest import MANIFEST, Attributes, Entry
from iostall.errors import DamageError
from iostall.system.durable import sync_folder, write_atomically

_INSIDE = "inside"  # a local mark: no rename leads from beside the destination into it
_UNSUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)  # by file systems without modes or times
_NO_ROOM_BESIDE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EDQUOT, errno.ENOSPC)


class Push:
    def __init__(self, checkpoint: LocalCheckpoint, destination: Path) -> None:
        self._checkpoint = checkpoint
        self._manifest = checkpoint.manifest
        self._destination = Path(os.path.realpath(destination))
        self._target = destination / str(self._manifest.label)
        # Accelerate sorts by the first number in a name, and torchtitan looks for "step-N" anywhere in it.
        self._name = f"{shared.OURS}0-{checkpoint.serial:x}"

    def flush(self, copy: Callable[[Path, dict[str, Entry]], None]) -> None:
        """``copy`` writes files into a folder."""
        if not self._has_arrived():
            folder = self._make_folder()
            self._fill(folder, copy)
            try:
                os.rename(folder, self._target)  # this replaces nothing but an empty folder
            except OSError as error:
                if error.errno == errno.EXDEV:  # as across project quotas
                    self._checkpoint.mark(_INSIDE)
                    self.discard()
                raise
        if self._manifest.tree and self._is_own(self._target):
            _apply(self._target, self._manifest.tree["."])  # only now, since a read-only folder cannot be moved
        sync_folder(self._destination)
        self.discard()

    def discard(self) -> None:
        release_0_1 = self._destination / f"{shared.OURS}{self._checkpoint.name}"
        for folder in (self._destination.parent / self._name, self._destination / self._name, release_0_1):
            if os.path.isdir(folder):
                for inner, _, _ in os.walk(folder):
                    with contextlib.suppress(OSError):
                        os.chmod(inner, stat.S_IRWXU)
                shutil.rmtree(folder, ignore_errors=True)

    def _has_arrived(self) -> bool:
        """By this push or an equal one. Raises if anything else has the name."""
        if not os.path.lexists(self._target):
            return False
        earlier = shared.manifest_in(self._target)
        if not earlier:
            if self._target.is_symlink() or not self._target.is_dir() or os.listdir(self._target):
                raise DamageError(f"{self._target} exists, and holds files that iostall did not put there")
            return False
        if earlier.name == self._manifest.name:  # a rename has happened that was reported as failed
            return True
        if not tree.is_same_content(earlier, self._manifest) or shared.problems_in(self._target, earlier):
            raise DamageError(tree.name_is_taken(self._target))
        return True

    def _is_own(self, folder: Path) -> bool:
        found = shared.manifest_in(folder)
        return found is not None and found.name == self._manifest.name

    def _make_folder(self) -> Path:
        if not self._checkpoint.has(_INSIDE) and not os.path.ismount(self._destination):
            beside = self._destination.parent / self._name
            try:
                beside.mkdir(stat.S_IRWXU)
                _inherit(self._destination, beside)
                return beside
            except FileExistsError:
                return beside
            except OSError as error:
                if error.errno not in _NO_ROOM_BESIDE:
                    raise
        inside = self._destination / self._name
        inside.mkdir(stat.S_IRWXU if self._manifest.tree else 0o777, exist_ok=True)
        return inside

    def _fill(self, folder: Path, copy: Callable[[Path, dict[str, Entry]], None]) -> None:
        attributes = self._manifest.tree or {}
        if attributes:
            _apply(folder, attributes["."], stat.S_IRWXU)
        for name, one in attributes.items():
            if stat.S_ISDIR(one.mode):
                (folder / name).mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        copy(folder, {name: entry for name, entry in self._manifest.files.items() if not (folder / name).exists()})
        for name, one in attributes.items():
            if one.link and not (folder / name).is_symlink():
                self._link(folder, name, one.link)
        for name in set(os.listdir(folder)) - {*attributes, *self._manifest.files}:
            if name.startswith((shared.OURS, f".{MANIFEST}.")):  # left by a stuck or torn write
                (folder / name).unlink(missing_ok=True)
        if changed := tree.first_changed(self._checkpoint.data, self._manifest):
            raise DamageError(f"{changed} was written to after the push; push a folder only once it is finished")
        write_atomically(folder / MANIFEST, self._manifest.encode())
        for name in sorted(attributes.keys() - {"."}, reverse=True):  # a folder after its content
            if stat.S_ISDIR(attributes[name].mode):
                sync_folder(folder / name)
            _apply(folder / name, attributes[name])
        if attributes:
            _apply(folder, attributes["."], stat.S_IRWXU)

    def _link(self, folder: Path, name: str, text: str) -> None:
        try:
            (folder / name).symlink_to(text)
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise DamageError(f"{name} is a symbolic link, which {self._destination} cannot hold") from error
            raise


def _inherit(destination: Path, folder: Path) -> None:
    """Gives the folder the group, default ACL and Lustre layout that it would have got inside the destination."""
    found = destination.stat()
    with contextlib.suppress(OSError):
        if found.st_mode & stat.S_ISGID:
            os.chown(folder, -1, found.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(destination, folder)


def _apply(path: Path, attributes: Attributes, more_mode: int = 0) -> None:
    try:
        os.utime(path, ns=(attributes.mtime_ns, attributes.mtime_ns), follow_symlinks=False)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    if attributes.link:
        return
    inherited = path.stat().st_mode & stat.S_ISGID if stat.S_ISDIR(attributes.mode) else 0
    try:
        path.chmod(attributes.mode & 0o777 | inherited | more_mode)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
