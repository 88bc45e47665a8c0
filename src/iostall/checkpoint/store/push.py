"""Queues a finished folder of any framework for a flush."""

import os
import shutil
import sys
from pathlib import Path

from iostall.checkpoint.store import digest
from iostall.checkpoint.store.local import DURABLE, READY, REPORTED, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import FOLDER, MANIFEST, Entry, Manifest, new_name
from iostall.checkpoint.store.settings import settings_for
from iostall.checkpoint.store.survey import survey
from iostall.durable import sync_path
from iostall.errors import IostallError


def queue_folder(
    source: Path, named: str, policy: str | None, coordinator: str | None
) -> tuple[LocalStore, LocalCheckpoint, Path]:
    """Its files are linked, so the framework may remove the folder at once. Also returns where it will be."""
    source = Path(os.path.abspath(source))
    files = _files_in(source)
    target = _target(source, named)
    sys.audit("iostall.checkpoint", target)  # for isolate's guard, which cannot see the agent
    settings = settings_for(target.parent, policy, coordinator)
    store = LocalStore.create(source.parent / ".iostall", settings)
    store.configure(settings)
    number = source.name.rpartition("-")[2]
    step = int(number) if number.isascii() and number.isdecimal() else 0
    checkpoint = store.checkpoint(new_name(step, max((one.serial for one in store.folders()), default=0)))
    for old in store.sealed():
        if old.has(DURABLE) or old.has(REPORTED):
            old.remove()
    try:
        checkpoint.begin(0)
        entries = {str(name): _take(source / name, checkpoint.data / name) for name in files}
        for folder in {(checkpoint.data / name).parent for name in files}:
            sync_path(folder)
        terms = {"kind": FOLDER, "run": "push", "pinned": True, "keep": None, "label": target.name, "nodes": 1}
        checkpoint.seal(Manifest(name=checkpoint.name, files=entries, ranks=[], **terms))  # type: ignore[arg-type]
        checkpoint.mark(READY)
    except BaseException as error:
        checkpoint.remove()
        if isinstance(error, OSError):
            raise IostallError(f"cannot queue {error.filename or source}: {error.strerror}") from error
        raise
    return store, checkpoint, target


def _files_in(source: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise IostallError(f"cannot read {error.filename}: {error.strerror}")

    found = [
        Path(folder, name) for folder, _, names in os.walk(source, onerror=refuse, followlinks=True) for name in names
    ]
    if odd := [path for path in found if not path.is_file()]:
        raise IostallError(f"{odd[0]} is not a plain file")
    if not (names := sorted(path.relative_to(source) for path in found if path != source / MANIFEST)):
        raise IostallError(f"{source} holds no files")
    return names


def _target(source: Path, named: str) -> Path:
    """As cp has it: inside a folder that exists, and else under the name given."""
    target = Path(os.path.abspath(named))
    if named.endswith("/"):
        target /= source.name
    elif target.name != source.name:
        found = survey(target, None)
        if found.is_hung:
            raise IostallError(f"{found.problem}; end DEST with a slash to queue the folder for inside it anyway")
        target /= source.name if found.mount and not found.is_pushed else ""
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise IostallError(f"{target} and {source} overlap; the copy must go elsewhere")
    return target


def _take(source: Path, queued: Path) -> Entry:
    queued.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), queued)
    except OSError:
        shutil.copy(source, queued)
    sync_path(queued)
    return Entry(queued.stat().st_size, digest.of_file(queued), 0)
