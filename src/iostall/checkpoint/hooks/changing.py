"""The job's new folders, links, renames and removals. Those that concern checkpoints are recorded and held back.

A function that returns NotImplemented has made shared storage ready for the job to do the same directly.
"""

from __future__ import annotations

import errno
import os
import posix
import re
import stat
import sys
from typing import Any

from ..redirect import names
from ..redirect.overlay import FILE, FOLDER, LINK, REMOVE, Record
from ..redirect.places import FLUSHED
from .folder import Folder
from .open_files import content_of
from .saving import belongs_to_save, check_creatable, checkpoints_beside, go_direct
from .view import Found, error, missing


def make_folder(folder: Folder, key: str, path: Any, mode: int) -> Any:
    if not key:
        return NotImplemented
    found = folder.find_to_change(key)
    if found.status and not found.outside:
        raise error(errno.EEXIST, path)
    if (found.kind or found.parent_error) and not found.is_pending:
        return NotImplemented
    if found.outside:
        return go_direct(folder, found)
    check_creatable(found, path, is_exclusive=True)
    key = found.key
    if _will_hold_checkpoint(folder, found) and not folder.direct_reason():
        ticket = folder.ticket(key, series=None if found.is_in_new_folder else key)
        folder.append(folder.record(FOLDER, key, ticket, mode=mode & ~_umask()))
        return None
    if names.without_numbers(names.name_of(key)) != names.name_of(key):
        if folder.made_directly[0] != folder.process.step:
            folder.made_directly = (folder.process.step, set())
        folder.made_directly[1].add(key)
    return go_direct(folder, found)


def _will_hold_checkpoint(folder: Folder, found: Found) -> bool:
    key = found.key
    if found.is_in_new_folder or folder.process.call or folder.participant.background_ticket(key):
        return True
    # Orbax writes in C++, and must find its folders on shared storage.
    if "tensorstore" in sys.modules or not {"torch", "safetensors"} & sys.modules.keys():
        return False
    if names.is_checkpoint_folder(key) or names.without_numbers(key) in folder.checkpoint_series:
        return True
    return found.entry is not None and folder.participant.follows_checkpoint


def _umask() -> int:
    """os.umask can only read it by setting it, which would race with other threads."""
    with open("/proc/self/status", "rb") as file:
        found = re.search(rb"^Umask:\s*(\d+)", file.read(), re.MULTILINE)
    return int(found[1], 8) if found else 0o022


def _concerns_checkpoint(folder: Folder, found: Found) -> bool:
    """Whether taking this away must wait for a newer checkpoint."""
    key = found.key
    if found.is_pending or any(names.lies_in(other, key) for other in folder.view.overlay):
        return True
    if any(map(names.is_checkpoint_folder, [*names.ancestors_of(key), key])):
        return True
    if found.kind == FOLDER:
        return bool(folder.process.call) or any(map(names.is_checkpoint_file, _some_names_in(folder, key)))
    if names.is_log(key):
        return False
    is_saving = folder.process.call or folder.participant.follows_checkpoint
    return bool(names.is_checkpoint_file(key) or names.is_pointer(key) or is_saving)


def _some_names_in(folder: Folder, key: str, depth: int = 2) -> list[str]:
    with posix.scandir(folder.places.path(key)) as entries:
        found = [entry for entry, _ in zip(entries, range(100))]  # noqa: B905
    inner = [entry.name for entry in found if depth > 1 and entry.is_dir(follow_symlinks=False)][:3]
    below = [name for sub in inner for name in _some_names_in(folder, f"{key}/{sub}", depth - 1)]
    return [entry.name for entry in found] + below


def remove(folder: Folder, key: str, path: Any, *, is_folder: bool, is_tree: bool = False) -> Any:
    if not key:
        folder.refresh()
        folder.make_direct("")
        return NotImplemented
    found = folder.find_to_change(key)
    if found.outside or (not found.kind and not found.is_pending):
        return go_direct(folder, found)
    if not found.kind:
        raise missing(found, path)
    if not (_concerns_checkpoint(folder, found) and folder.may_take_over()):
        return go_direct(folder, found)
    if is_folder != (found.kind == FOLDER):
        raise error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
    if is_folder:
        folder.read_journals()  # the removal must come after what other nodes have written there
        if not is_tree and folder.view.names_in(found):
            raise error(errno.ENOTEMPTY, path)
    folder.append(folder.record(REMOVE, found.key, folder.ticket(found.key)))
    return None


def make_link(folder: Folder, key: str, path: Any, target: str) -> Any:
    found = folder.find_to_change(key)
    if found.outside or (found.parent_error and not found.is_pending):
        return go_direct(folder, found)
    check_creatable(found, path, is_exclusive=True)
    if not (folder.view.overlay and folder.may_take_over()) or names.is_log(target):
        return go_direct(folder, found)
    folder.append(folder.record(LINK, found.key, folder.ticket(found.key), target=target))
    return None


def set_attributes(folder: Folder, key: str, path: Any, *, follow: bool, **attributes: int) -> Any:
    """``attributes`` are ``mode`` or ``mtime_ns``."""
    found = folder.find_to_change(key, follow=follow)
    if not found.is_pending:
        folder.lookups.forget()
        return NotImplemented
    if not found.kind:
        raise missing(found, path)
    entry = found.entry
    if entry and not found.outside and entry.change["save"] == folder.ticket(found.key)["save"]:
        content = folder.journal.ledger.contents.get(entry.change.get("blob", ""))
        if content:
            folder.append({**content, **attributes})
            return None
        if entry.kind == LINK or (entry.kind == FOLDER and attributes.get("mode") in (None, entry.change.get("mode"))):
            return None  # a folder has the time of the last change in it
        if entry.kind == FILE and "mode" in attributes and folder.places.holds(entry.change["blob"]):
            posix.chmod(folder.places.local_blob(entry.change["blob"]), attributes["mode"])
            return None
    return go_direct(folder, found)


def move_in(folder: Folder, key: str, path: Any, source: Any) -> Any:
    """Renames a file from elsewhere into the folder, as Lightning does from TMPDIR."""
    found = folder.find_to_change(key)
    is_checkpoint = names.is_checkpoint_file(key)
    is_taken = not (found.outside or found.parent_error) and (is_checkpoint or belongs_to_save(folder, found))
    if not is_taken or found.kind == FOLDER or not stat.S_ISREG(os.lstat(source).st_mode):
        return go_direct(folder, found)
    if reason := folder.direct_reason():
        go_direct(folder, found)
        if is_checkpoint:
            folder.note_direct_save(found.key, reason)
        return NotImplemented
    if os.lstat(source).st_dev != posix.stat(folder.places.files).st_dev:
        if os.lstat(source).st_dev == posix.stat(folder.places.folder).st_dev:  # it is on shared storage already
            return go_direct(folder, found)
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), os.fspath(source), None, os.fspath(path))
    blob = folder.places.new_blob()
    ticket = folder.ticket(found.key, series=None if found.is_in_new_folder else found.key)
    try:
        posix.link(source, folder.places.local_blob(blob))
    except OSError:
        return go_direct(folder, found)
    content = content_of(blob, posix.stat(folder.places.local_blob(blob)))
    folder.append(content, folder.record(FILE, found.key, ticket, blob=blob, is_checkpoint=is_checkpoint))
    posix.unlink(source)
    return None


def prepare_to_move_out(folder: Folder, key: str) -> None:
    """A checkpoint cannot leave the folder later, as a removal can. So the newer ones are put there first."""
    found = folder.find_to_change(key)
    is_settled = found.kind and not (found.outside or found.is_in_new_folder or names.is_temporary(found.key))
    if is_settled and _concerns_checkpoint(folder, found):
        folder.show_to_reader("")


def rename(folder: Folder, source_key: str, target_key: str, paths: tuple[Any, Any], *, keeps_source: bool) -> Any:
    """Renames within the folder. With ``keeps_source``, it makes a hard link."""
    source = folder.find_to_change(source_key)
    if source.kind == FOLDER:
        folder.read_journals()
    target = folder.view.find(target_key, follow=False)
    is_plain = source_key and target_key and not (source.outside or target.outside)
    if is_plain and (source.is_pending or target.is_pending):
        _check_rename(folder, source, target, paths, keeps_source)
    if is_plain and source.kind and not target.parent_error and _is_held_back(folder, source, target):
        _check_rename(folder, source, target, paths, keeps_source)
        if source.key == target.key:
            return None
        if records := _moves(folder, source, target, keeps_source):
            folder.append(*records)
            return None
    go_direct(folder, source)
    return go_direct(folder, target)


def _is_held_back(folder: Folder, source: Found, target: Found) -> bool:
    if not folder.may_take_over():
        return False
    if any(names.lies_in(key, source.key) for key in folder.view.overlay):
        return True
    if names.is_temporary(source.key):  # it was written directly, and only a pointer need wait
        return target.is_in_new_folder or (names.is_pointer(target.key) and bool(folder.view.overlay))
    return _concerns_checkpoint(folder, source) or target.is_in_new_folder


def _check_rename(folder: Folder, source: Found, target: Found, paths: tuple[Any, Any], keeps_source: bool) -> None:
    if not source.kind:
        raise missing(source, paths[0])
    if target.parent_error:
        raise missing(target, paths[1])
    if keeps_source and (target.kind or source.kind == FOLDER):
        raise error(errno.EEXIST if target.kind else errno.EPERM, paths[1])
    if source.key == target.key:
        return
    if names.lies_in(target.key, source.key):
        raise error(errno.EINVAL, paths[1])
    if target.kind and (source.kind == FOLDER) != (target.kind == FOLDER):
        raise error(errno.EISDIR if target.kind == FOLDER else errno.ENOTDIR, paths[1])
    if target.kind == FOLDER and folder.view.names_in(target):
        raise error(errno.ENOTEMPTY, paths[1])


def _moves(folder: Folder, source: Found, target: Found, keeps_source: bool) -> list[Record]:
    """The records that make the target anew and remove the source. None if a file cannot be given a second name."""
    ticket = folder.ticket(target.key)
    records = [folder.record(REMOVE, target.key, ticket)] if source.kind == FOLDER and target.kind else []
    for found in list(folder.view.walk(source)):
        key = target.key + found.key[len(source.key) :]
        path = folder.places.path(found.key)
        change = found.entry.change if found.entry else {}
        if found.kind == FOLDER:
            mode = change.get("mode", 0o755) if change else posix.stat(path).st_mode & 0o777
            records.append(folder.record(FOLDER, key, ticket, mode=mode))
        elif found.kind == LINK:
            records.append(folder.record(LINK, key, ticket, target=change.get("target") or posix.readlink(path)))
        elif found.kind == FILE:
            # Only a new checkpoint lets older ones be removed. Giving an old one another name does not.
            is_new = change.get("save") == ticket["save"] or names.is_temporary(source.key)
            is_checkpoint = is_new and (change.get("is_checkpoint") or names.is_checkpoint_file(key))
            blob = change.get("blob")
            if keeps_source or not blob or (folder.places.holds(blob) and change["save"] != ticket["save"]):
                content = _second_blob(folder, path, blob)
                if not content:
                    return []
                records.append(content)
                blob = content["blob"]
            beside = checkpoints_beside(folder, target, bool(is_checkpoint)) if found is source else []
            records.append(
                folder.record(FILE, key, ticket, blob=blob, is_checkpoint=bool(is_checkpoint), beside=beside)
            )
    if not keeps_source:
        records.append(folder.record(REMOVE, source.key, ticket))
    return records


def _second_blob(folder: Folder, path: str, blob: str | None) -> Record | None:
    """Hard-links a file as a new blob, since the old name may be published or removed before the new one."""
    places = folder.places
    try:
        if blob is None:
            second = places.new_blob(FLUSHED)
            places.make_workspace()
            posix.link(path, places.shared_blob(second))
            return content_of(second, posix.stat(path))
        second = places.new_blob()
        content = folder.journal.ledger.contents[blob]
        posix.link(places.local_blob(blob), places.local_blob(second))
    except (OSError, KeyError):
        return None
    return {**content, "blob": second}
