"""Assembles a pushed folder on shared storage and gives it its name. Any call here may hang, or be repeated.

Frameworks take every entry of their checkpoint folder for a finished checkpoint, and rotate or resume it. So the
copy is assembled outside that folder, and is renamed into it when it is whole.
"""

import errno
import os
import stat
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from iostall.checkpoint.agent.unseen_folder import UnseenFolder
from iostall.checkpoint.store import listings, shared, tree
from iostall.checkpoint.store.assembly import Assembly
from iostall.checkpoint.store.local import LocalCheckpoint
from iostall.checkpoint.store.manifest import MANIFEST, Attributes, Entry
from iostall.errors import DamageError
from iostall.storage.attributes import UNSUPPORTED, opened_folder, remove_tree, set_mode, set_time
from iostall.storage.backend import Backend
from iostall.storage.files import FileBackend

_INSIDE = "inside"  # a local mark: no rename leads from beside the destination into it
_COPY = "copy"  # its name within the hidden folder

CopyFiles = Callable[[Backend, dict[str, Entry]], None]  # writes the given files into a folder


class Push:
    """It needs a file system, because it renames a folder and keeps modes, times and links."""

    def __init__(self, checkpoint: LocalCheckpoint, destination: FileBackend) -> None:
        self._checkpoint = checkpoint
        self._manifest = checkpoint.manifest
        self._destination = Path(os.path.realpath(destination.path))
        self._target = destination.under(str(self._manifest.label))
        self._assembly = Assembly(self._destination, f"{checkpoint.serial:x}")
        top_names = {name.partition("/")[0] for name in self._manifest.files}
        self._has_outer_manifest = bool(listings.accelerate_checkpoints(top_names))

    def flush(self, copy: CopyFiles) -> None:
        self._move_outer_manifest()  # an earlier attempt may have ended between its two renames
        if not self._has_arrived():
            self._publish(copy)
            self._move_outer_manifest()
        if self._manifest.tree and self._is_own(self._target):
            _apply(self._target.path, self._manifest.tree["."])  # only now, since a read-only folder cannot be moved
        FileBackend(self._destination).sync_folder()
        self.discard()

    def discard(self) -> None:
        """Removes a half-assembled copy, wherever it lies."""
        self._assembly.discard()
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

    def _publish(self, copy: CopyFiles) -> None:
        hidden = self._assembly.make(inside=self._checkpoint.has(_INSIDE))
        folder = UnseenFolder(hidden / _COPY, self._manifest.tree or {})
        folder.make_folder()
        self._fill(folder, copy)
        try:
            folder.rename_to(self._target)
        except OSError as error:
            if error.errno == errno.EXDEV:  # as across project quotas
                self._checkpoint.mark(_INSIDE)
                self.discard()
            raise

    def _move_outer_manifest(self) -> None:
        """A manifest that lies beside its folder gets its name after the folder, so it never describes another."""
        hidden = self._assembly.find() if self._has_outer_manifest else None
        if hidden and (hidden / MANIFEST).exists() and not (hidden / _COPY).exists():
            os.rename(hidden / MANIFEST, shared.outer_manifest(self._target.path))

    def _fill(self, folder: UnseenFolder, copy: CopyFiles) -> None:
        attributes = self._manifest.tree or {}
        is_resumed = bool(folder.list())
        if attributes:
            _apply(folder.path, attributes["."], stat.S_IRWXU)
        for name, item in attributes.items():
            if stat.S_ISDIR(item.mode):
                (folder.path / name).mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        files = self._manifest.files
        with folder.opened():
            copy(folder, _missing_files(folder, files) if is_resumed else files)
        for name, item in attributes.items():
            if item.link and folder.read_link(name) is None:
                self._link(folder, name, item.link)
        for name in set(folder.list()) - {*attributes, *self._manifest.files}:
            if name.startswith((shared.TEMPORARY_PREFIX, f".{MANIFEST}.")):  # left by a stuck or interrupted write
                folder.delete(name)
        if changed := tree.first_changed(self._checkpoint.data, self._manifest):
            raise DamageError(f"{changed} was written to after the push; push a folder only once it is finished")
        holder = FileBackend(folder.path.parent) if self._has_outer_manifest else folder
        holder.write_bytes(MANIFEST, self._manifest.encode())
        folders = {name for name, item in attributes.items() if stat.S_ISDIR(item.mode)}
        _apply_to_files(folder, {name: attributes[name] for name in attributes.keys() - folders}, is_resumed)
        for name in sorted(folders - {"."}, reverse=True):  # a folder after its content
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


def _missing_files(folder: UnseenFolder, files: dict[str, Entry]) -> dict[str, Entry]:
    with ThreadPoolExecutor(folder.files_at_once) as pool:
        are_held = pool.map(folder.holds, files, files.values())
        return {name: files[name] for name, is_held in zip(files, are_held, strict=True) if not is_held}


def _apply_to_files(folder: UnseenFolder, files: dict[str, Attributes], is_resumed: bool) -> None:
    """Files that one attempt made with one mode all got the same, so one of them tells whether they need a change."""
    examples = {item.mode: name for name, item in files.items() if not item.link}
    kept = {mode for mode, name in examples.items() if not is_resumed and (folder.path / name).stat().st_mode == mode}
    unfinished = [name for name, item in files.items() if name not in folder.dated or item.mode not in kept]
    with opened_folder(folder.path) as descriptor, ThreadPoolExecutor(folder.files_at_once) as pool:

        def apply(name: str) -> None:
            set_time(name, files[name].mtime_ns, descriptor)
            if not files[name].link and files[name].mode not in kept:
                set_mode(folder.path / name, files[name].mode)

        list(pool.map(apply, unfinished))


def _apply(path: Path, attributes: Attributes, extra_mode: int = 0) -> None:
    set_time(path, attributes.mtime_ns)
    if not attributes.link:
        set_mode(path, attributes.mode | extra_mode)
