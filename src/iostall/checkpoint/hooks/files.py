"""Hooks Python's file functions, and through them pathlib, glob and the rest. Paths elsewhere pass straight on."""

from __future__ import annotations

import builtins
import errno
import io
import os
import sys
import time
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

from ...inject.wrap import replace, replace_builtin
from ..redirect.names import POINTER_INITIALS, ancestors_of
from ..redirect.overlay import FOLDER
from . import changing, descriptors, reading, saving
from .folder import Folder
from .job import Job
from .open_files import DISK_FAILURES, file_object
from .programs import hook_system
from .view import error

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FLAGS_OF_MODE = {"w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT | os.O_APPEND, "r": 0}
_PATH_TYPES = (str, PosixPath)
# For Job.locate. The other functions work on a link itself.
_FOLLOWS_LINK = {"listdir": True, "scandir": True, "chdir": True, "open": None, "stat": None, "access": None}


def hook_files(job: Job) -> None:
    replace_builtin(io, "open", _by_path(job, io.open, _opener(job, io.open), "file", descriptors.open_file))
    builtins.open = io.open
    handlers: dict[str, Callable[..., Any]] = {
        "open": _os_open,
        "stat": _stat,
        "lstat": lambda folder, key, path, **_: reading.status(folder, key, path, follow=False),
        "access": _access,
        "readlink": lambda folder, key, path, **_: reading.read_link(folder, key, path),
        "listdir": lambda folder, key, path=".": reading.listing(folder, key, path),
        "scandir": _scandir,
        "mkdir": lambda folder, key, path, mode=0o777, **_: changing.make_folder(folder, key, path, mode),
        "remove": _remove,
        "unlink": _remove,
        "rmdir": lambda folder, key, path, **_: changing.remove(folder, key, path, is_folder=True),
        "chmod": _chmod,
        "utime": _utime,
        "statvfs": _statvfs,
        "listxattr": _no_attributes,
        "getxattr": _no_attributes,
        "setxattr": _no_attributes,
        "truncate": directly,
        "chown": directly,
        "chdir": directly,
    }
    by_descriptor = {"stat": descriptors.status, "listdir": descriptors.listing, "scandir": descriptors.entries}
    for name, handler in handlers.items():
        replace_builtin(os, name, _by_path(job, getattr(os, name), handler, "path", by_descriptor.get(name)))
    for name in ("rename", "replace"):
        replace_builtin(os, name, _above_folders(job, _renaming(job, getattr(os, name), keeps_source=False), "src"))
    replace_builtin(os, "link", _renaming(job, os.link, keeps_source=True))
    replace_builtin(os, "symlink", _linking(job, os.symlink))
    replace(os.path, "samefile", lambda original: _comparing(job, original))
    hook_system(job)


def hook_shutil(job: Job, shutil: Any) -> None:
    """rmtree works through descriptors, and copyfile lets the kernel write, past the file object."""

    def remove_tree(folder: Folder, key: str, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> Any:
        try:
            return changing.remove(folder, key, path, is_folder=True, is_tree=True)
        except OSError as failure:
            if ignore_errors:
                return None
            if on_error := (args[0] if args else kwargs.get("onerror")):
                return on_error(os.rmdir, path, sys.exc_info())
            if on_exception := kwargs.get("onexc"):
                return on_exception(os.rmdir, path, failure)
            raise

    def copying(original: Any) -> Any:
        def copyfile(src: Any, dst: Any, **kwargs: Any) -> Any:
            try:
                return original(src, dst, **kwargs)
            except OSError as failure:
                if failure.errno not in DISK_FAILURES or not job.locate(dst):
                    raise
            with open(src, "rb") as source, open(dst, "wb") as target:
                shutil.copyfileobj(source, target)
            return dst

        return copyfile

    replace(shutil, "rmtree", lambda original: _by_path(job, original, remove_tree, "path"))
    replace(shutil, "rmtree", lambda original: _above_folders(job, original, "path"))
    replace(shutil, "copyfile", copying)


def _above_folders(job: Job, original: Any, parameter: str) -> Callable[..., Any]:
    """For a function that removes or moves a path. Nothing may be pending in a folder that goes with it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        folders = job.folders_below(args[0] if args else kwargs.get(parameter), follow=False)
        try:
            for folder in folders:
                with folder.guarded():
                    folder.refresh()
                    folder.make_direct("")
                folder.passing_reason = "the job removes or moves a folder above it"
            return original(*args, **kwargs)
        finally:
            for folder in folders:
                folder.passing_reason = None

    return call


def _by_path(
    job: Job, original: Any, handler: Callable[..., Any], parameter: str, by_descriptor: Any = None
) -> Callable[..., Any]:
    """For a function whose first parameter is the path.

    The handler gets the folder, the key and the function's own arguments. If it returns NotImplemented, the function
    itself is called. ``by_descriptor`` is the handler for a descriptor in place of the path, and gets the job first.
    """
    locate = job.locate
    default = "." if original.__name__ in ("listdir", "scandir") else None
    follow = _FOLLOWS_LINK.get(original.__name__, False)

    def call(*args: Any, **kwargs: Any) -> Any:
        # A dataset's files come this way by the million, so they are recognised here without a further call.
        if args and not follow and type(args[0]) in _PATH_TYPES:
            parent, _, name = str(args[0]).rpartition("/")
            if parent in job.plain_parents and name[:1] not in POINTER_INITIALS:
                return original(*args, **kwargs)
        path = args[0] if args else kwargs.get(parameter, default)
        if type(path) is int and by_descriptor and args:
            result = by_descriptor(job, *args, **kwargs)
            if result is not NotImplemented:
                return result
        place = locate(path, kwargs.get("dir_fd"), follow=kwargs.get("follow_symlinks", True) and follow)
        if place is None:
            return original(*args, **kwargs)
        return job.handle(place[0], lambda: handler(*place, *args, **kwargs), lambda: original(*args, **kwargs))

    return call


def _opener(job: Job, original: Any) -> Callable[..., Any]:
    def handle(
        folder: Folder,
        key: str,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        text = {"encoding": encoding, "errors": errors, "newline": newline}
        is_reading = isinstance(mode, str) and not set(mode) - set("rbt")
        if not closefd or (opener is not None and is_reading):  # an opener calls os.open, which is hooked
            return NotImplemented
        if is_reading:
            descriptor = reading.descriptor(folder, key, file)
            if descriptor is NotImplemented:
                return NotImplemented
            return original(file, mode, buffering, opener=lambda *_: descriptor, **text)
        original(os.devnull, mode.replace("x", "w"), buffering, **text).close()  # it raises for bad arguments
        flags = os.O_RDWR if "+" in mode else os.O_WRONLY
        flags |= next(bits for letter, bits in _FLAGS_OF_MODE.items() if letter in mode)
        if opener is not None:
            descriptor = opener(os.fspath(file), flags | os.O_CLOEXEC)
            blob = descriptors.unwatched_blob(job, descriptor)
            if not blob:
                return original(file, mode, buffering, opener=lambda *_: descriptor, **text)
        else:
            blob = saving.open_for_writing(folder, key, file, flags, 0o666, is_bare=False, is_text="b" not in mode)
        if blob is NotImplemented:
            return NotImplemented
        return file_object(blob, os.fspath(file), mode, buffering, **text)

    return handle


def _os_open(folder: Folder, key: str, path: Any, flags: int, mode: int = 0o777, **_: Any) -> Any:
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        return directly(folder, key)
    if not flags & _WRITING:
        return reading.descriptor(folder, key, path, flags)
    blob = saving.open_for_writing(folder, key, path, flags, mode, is_bare=True)
    return NotImplemented if blob is NotImplemented else blob.descriptor


def _stat(folder: Folder, key: str, path: Any, *, follow_symlinks: bool = True, **_: Any) -> Any:
    return reading.status(folder, key, path, follow=follow_symlinks)


def _access(folder: Folder, key: str, path: Any, mode: int, *, follow_symlinks: bool = True, **_: Any) -> Any:
    try:
        status = reading.status(folder, key, path, follow=follow_symlinks)
    except OSError:
        return False
    return NotImplemented if status is NotImplemented else (status.st_mode >> 6) & mode == mode


def _scandir(folder: Folder, key: str, path: Any = ".") -> Any:
    names = reading.listing(folder, key, path)
    return NotImplemented if names is NotImplemented else reading.DirEntries(path, names)


def _remove(folder: Folder, key: str, path: Any, **_: Any) -> Any:
    return changing.remove(folder, key, path, is_folder=False)


def _chmod(folder: Folder, key: str, path: Any, mode: int, *, follow_symlinks: bool = True, **_: Any) -> Any:
    return changing.set_attributes(folder, key, path, follow=follow_symlinks, mode=mode & 0o777)


def _utime(
    folder: Folder, key: str, path: Any, times: Any = None, *, ns: Any = None, follow_symlinks: bool = True, **_: Any
) -> Any:
    mtime_ns = time.time_ns()
    if ns:
        mtime_ns = ns[1]
    elif times:
        mtime_ns = int(times[1] * 1e9)
    return changing.set_attributes(folder, key, path, follow=follow_symlinks, mtime_ns=mtime_ns)


def _statvfs(folder: Folder, key: str, path: Any) -> Any:
    return os.statvfs(folder.places.folder) if reading.find_pending(folder, key, path) else NotImplemented


def _no_attributes(folder: Folder, key: str, path: Any, *_: Any, follow_symlinks: bool = True, **__: Any) -> Any:
    """shutil's copies do without extended attributes where those are not supported."""
    if reading.find_pending(folder, key, path, follow=follow_symlinks):
        raise error(errno.ENOTSUP, path)
    return NotImplemented


def directly(folder: Folder, key: str, *_: Any, **__: Any) -> Any:
    """The handler for what can only be done on shared storage itself."""
    found = folder.find_to_change(key, follow=True)
    folder.made_directly[1].difference_update([found.key, *ancestors_of(found.key)])  # they must stay where they are
    if found.kind == FOLDER and not found.is_pending:
        folder.lookups.forget()
        return NotImplemented
    return saving.go_direct(folder, found)


def _renaming(job: Job, original: Any, *, keeps_source: bool) -> Callable[..., Any]:
    def call(src: Any, dst: Any, **kwargs: Any) -> Any:
        source = job.locate(src, kwargs.get("src_dir_fd"), follow=False)
        target = job.locate(dst, kwargs.get("dst_dir_fd"), follow=False)
        place = target or source
        if place is None:
            return original(src, dst, **kwargs)

        def take_over() -> Any:
            if source and target and source[0] is target[0]:
                return changing.rename(source[0], source[1], target[1], (src, dst), keeps_source=keeps_source)
            if target and not source and not keeps_source and not kwargs:
                return changing.move_in(*target, dst, src)
            if source and not keeps_source:
                changing.prepare_to_move_out(*source)
            for folder, key in filter(None, (source, target)):
                saving.go_direct(folder, folder.find_to_change(key))
            return NotImplemented

        return job.handle(place[0], take_over, lambda: original(src, dst, **kwargs))

    return call


def _linking(job: Job, original: Any) -> Callable[..., Any]:
    def call(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        place = job.locate(dst, kwargs.get("dir_fd"), follow=False)
        if place is None:
            return original(src, dst, *args, **kwargs)
        folder, key = place
        return job.handle(
            folder,
            lambda: changing.make_link(folder, key, dst, os.fsdecode(src)),
            lambda: original(src, dst, *args, **kwargs),
        )

    return call


def _comparing(job: Job, original: Any) -> Callable[..., Any]:
    """A checkpoint that is published between two stats changes its inode. Trainer would then remove its best."""

    def samefile(f1: Any, f2: Any) -> Any:
        if job.locate(f1) and job.locate(f2) and os.path.realpath(f1) == os.path.realpath(f2):
            os.stat(f1)
            return True
        return original(f1, f2)

    return samefile
