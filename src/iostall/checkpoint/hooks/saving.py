"""Decides which of the job's new files go to the local disk, and writes them there.

A function that returns NotImplemented has made shared storage ready for the job to do the same directly.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...inject.faults import pass_on_if_from_signal
from ...storage.attributes import remove_tree
from ..redirect import names
from ..redirect.overlay import FILE, FOLDER, Record
from .folder import Folder, JournalError
from .open_files import OpenBlob, content_of, disk_reason
from .view import Found, error, missing

_MOST_BESIDE = 100
_NEVER_MAPPED = (".npz", ".zip", ".png", ".jpg", ".jpeg", ".gif")  # zipfile and Pillow open them for reading too
_TEMPFILE_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_FAILED_WRITE = re.compile(
    r"inline_container|PytorchStream|iostream|write\(\)|open file|cannot be opened|directory", re.IGNORECASE
)


def belongs_to_save(folder: Folder, found: Found) -> bool:
    """Whether a file that is not a checkpoint itself must arrive with one, or after it."""
    key = found.key
    if key.endswith(".lock"):
        return False
    if found.is_in_new_folder:
        return True
    if names.is_log(key):
        return False
    if folder.process.call or folder.participant.follows_checkpoint or folder.participant.background_ticket(key):
        return True
    return found.entry is not None or (names.is_pointer(key) and bool(folder.view.overlay))


def go_direct(folder: Folder, found: Found) -> Any:
    if not found.outside:
        folder.make_direct(found.key)
    for link in found.pending_links:
        folder.make_direct(link)
    return NotImplemented


def check_creatable(found: Found, path: Any, *, is_exclusive: bool = False) -> None:
    if found.parent_error:
        raise missing(found, path)
    if found.kind and is_exclusive:
        raise error(errno.EEXIST, path)
    if found.kind == FOLDER:
        raise error(errno.EISDIR, path)


def open_for_writing(
    folder: Folder, key: str, path: Any, flags: int, mode: int, *, is_bare: bool, is_text: bool = False
) -> Any:
    """Returns an OpenBlob. ``is_bare`` says that the job gets a descriptor, whose writes cannot be watched."""
    found = folder.find_to_change(key, follow=not flags & os.O_EXCL, peers=not names.is_log(key))
    if found.outside or (found.parent_error and not found.is_pending):
        return go_direct(folder, found)
    check_creatable(found, path, is_exclusive=bool(flags & os.O_EXCL))
    if not found.kind and not flags & os.O_CREAT:
        raise missing(found, path)
    key = found.key
    is_checkpoint = names.is_checkpoint_file(key)
    is_taken = (is_checkpoint and not is_bare) or belongs_to_save(folder, found)
    # A file that is opened for reading too may be mapped, and written to after it has been closed.
    may_be_mapped = flags & os.O_RDWR and (is_bare or not (is_checkpoint or key.endswith(_NEVER_MAPPED)))
    is_temporary = is_bare and found.is_in_new_folder and flags & _TEMPFILE_FLAGS == _TEMPFILE_FLAGS
    if is_temporary:  # written directly, it would bring half a checkpoint with it
        may_be_mapped = False
    keeps_content = found.kind and not flags & os.O_TRUNC
    if not is_taken or may_be_mapped or keeps_content or (flags & os.O_APPEND and not found.is_in_new_folder):
        folder.note_passed(key, "a log" if names.is_log(key) else "not recognised as a save")
        return go_direct(folder, found)
    if found.is_in_new_folder and not (is_text or names.is_log(key) or names.is_pointer(key)):
        is_checkpoint = True  # as from pickle or NumPy
    reason = folder.direct_reason()
    if not reason:
        ticket = _begin(folder, found, is_checkpoint)
        is_needed = is_checkpoint or found.is_in_new_folder or "call" in ticket or names.is_pointer(key)
        try:
            change = {"is_checkpoint": is_checkpoint, "beside": checkpoints_beside(folder, found, is_checkpoint)}
            blob = OpenBlob(folder, key, ticket, change, mode, _mode_of(folder, found), is_text and not is_needed)
        except OSError as failure:
            reason = disk_reason(failure)
        else:
            blob.is_temporary = is_temporary
            return blob
    go_direct(folder, found)
    if is_checkpoint:
        folder.note_direct_save(key, reason)
    return NotImplemented


def save_to_path(
    folder: Folder, key: str, path: Any, write: Callable[[Any], Any], *, is_checkpoint: bool = True
) -> Any:
    """For a function that writes a whole file, given its path. If the local disk fails, it is called a second time."""
    found = folder.find_to_change(key, follow=True)
    if found.outside or found.parent_error or found.kind == FOLDER:  # the library raises its own error
        return go_direct(folder, found)
    if not is_checkpoint and not belongs_to_save(folder, found):
        return go_direct(folder, found)
    reason = folder.direct_reason()
    if not folder.may_take_over():
        folder.note_passed(found.key, str(reason))
        return go_direct(folder, found)
    ticket = _begin(folder, found, is_checkpoint)
    beside = checkpoints_beside(folder, found, is_checkpoint)
    blob = folder.places.new_blob()
    if "call" not in ticket:
        folder.append({"op": "begin", "id": blob, **ticket})
    records: list[Record] = []
    has_failed = True
    folder.writes_under_way += 1
    try:
        if not reason:
            try:
                result = _write_blob(folder, blob, names.name_of(found.key), _mode_of(folder, found), write)
                records = [
                    content_of(blob, posix.stat(folder.places.local_blob(blob))),
                    folder.record(FILE, found.key, ticket, blob=blob, is_checkpoint=is_checkpoint, beside=beside),
                ]
            except Exception as failure:
                pass_on_if_from_signal(failure)
                if not _may_be_the_disk(failure):
                    raise
                folder.note_disk_failure()
                reason = disk_reason(failure)
        if reason:
            go_direct(folder, found)
            result = write(path)
            if is_checkpoint:
                folder.note_direct_save(found.key, reason)
        has_failed = False
    finally:
        folder.writes_under_way -= 1
        if "call" not in ticket:
            records.append({"op": "leave", "id": blob, "has_failed": has_failed, **ticket})
        if has_failed:
            with folder.guarded():
                folder.append(*records)
    folder.append(*records)
    if folder.has_given_up and not reason:
        raise JournalError("another thread has stopped using the local disk")
    return result


def _write_blob(folder: Folder, blob: str, name: str, mode: int | None, write: Callable[[Any], Any]) -> Any:
    """The file has its own name while it is written, since torch.save stores that name in it."""
    scratch = f"{folder.places.local_blob(blob)}.writing"
    posix.mkdir(scratch)
    try:
        if mode is not None:
            os.close(posix.open(f"{scratch}/{name}", os.O_WRONLY | os.O_CREAT))
            posix.chmod(f"{scratch}/{name}", mode)
        result = write(f"{scratch}/{name}")
        posix.rename(f"{scratch}/{name}", folder.places.local_blob(blob))
    finally:
        remove_tree(Path(scratch))
    return result


def _mode_of(folder: Folder, found: Found) -> int | None:
    """A file that is overwritten in place keeps its mode."""
    if found.kind != FILE:
        return None
    if found.status:
        return stat.S_IMODE(found.status.st_mode)
    with contextlib.suppress(FileNotFoundError):
        return stat.S_IMODE(os.stat(folder.places.path(found.key)).st_mode)
    return None


def checkpoints_beside(folder: Folder, found: Found, is_checkpoint: bool) -> list[str]:
    """For the first checkpoint file that this process overwrites in a folder, the others there."""
    parent = names.parent_of(found.key)
    if not is_checkpoint or not found.kind or found.is_pending or parent in folder.listed:
        return []
    folder.listed.add(parent)
    keys = [os.path.join(parent, name) for name in posix.listdir(folder.places.path(parent))]
    return [key for key in keys if names.is_checkpoint_file(key) and not names.is_temporary(key)][:_MOST_BESIDE]


def _may_be_the_disk(failure: Exception) -> bool:
    """PyTorch reports a failed write as a RuntimeError, and Rust libraries quote the "os error".

    After any other error, such as CUDA's, a second attempt would fail too, and cut short the file on shared storage.
    """
    if isinstance(failure, RuntimeError) and _FAILED_WRITE.search(str(failure)):
        return True
    return isinstance(failure, OSError) or "os error" in str(failure)


def _begin(folder: Folder, found: Found, is_checkpoint: bool) -> Record:
    """The ticket for a new file."""
    if is_checkpoint and not found.is_in_new_folder:
        _take_back_parent(folder, names.parent_of(found.key))
    return folder.ticket(found.key, series=None if found.is_in_new_folder else found.key)


def _take_back_parent(folder: Folder, parent: str) -> None:
    """A numbered folder that was made in this step turns out to be a checkpoint. If it is empty, it is held back."""
    step, made = folder.made_directly
    if not step or step != folder.process.step or parent not in made or "tensorstore" in sys.modules:
        return
    made.discard(parent)
    path = folder.places.path(parent)
    with contextlib.suppress(OSError):
        if not posix.listdir(path):
            mode = posix.stat(path).st_mode & 0o777
            folder.append(folder.record(FOLDER, parent, folder.ticket(parent), mode=mode))
            folder.checkpoint_series.add(names.without_numbers(parent))
            posix.rmdir(path)
