"""Reads checkpoints back. Field names are the keys of `checkpoint verify --json`, and so are public."""

from dataclasses import dataclass
from pathlib import Path

from iostall.checkpoint.store import shared
from iostall.checkpoint.store.manifest import MANIFEST, is_name, read_manifest, serial_of, step_of
from iostall.checkpoint.store.survey import survey
from iostall.errors import DamageError, IostallError, NotMeasurableError
from iostall.pacing.settings import folder_path


@dataclass(frozen=True)
class Verified:
    path: str
    step: int | None
    size_bytes: int | None
    problems: list[str]


@dataclass(frozen=True)
class Verification:
    sound: bool
    checkpoints: list[Verified]


def verify(path: str | Path) -> Verification:
    """One checkpoint, or all in a run's folder."""
    path = folder_path(path, "DIR")
    found = survey(path, None)
    if found.is_hung:
        raise NotMeasurableError(found.problem)
    if not found.mount:
        raise IostallError(f"{path} is not a folder that can be read")
    if found.is_pushed or is_name(path.name):
        folders = [path]
    else:
        folders = [path / name for name in sorted(found.complete, key=serial_of)]
        pushed = (one.parent for one in sorted(path.glob(f"*/{MANIFEST}")) if not one.parent.is_symlink())
        folders += [one for one in pushed if not is_name(one.name) and not one.name.startswith(shared.OURS)]
    if not folders:
        raise IostallError(f"{path} holds no complete checkpoint of iostall's")
    checkpoints = list(map(_verify_one, folders))
    return Verification(not any(one.problems for one in checkpoints), checkpoints)


def _verify_one(folder: Path) -> Verified:
    try:
        manifest = read_manifest(folder / MANIFEST)
    except (OSError, DamageError) as error:
        problem = f"{MANIFEST}: {error.strerror}" if isinstance(error, OSError) else f"{MANIFEST} is damaged"
        return Verified(str(folder), step_of(folder.name) if is_name(folder.name) else None, None, [problem])
    size_bytes = sum(entry.size_bytes for entry in manifest.files.values())
    return Verified(str(folder), manifest.step, size_bytes, shared.problems_in(folder, manifest))
