"""Packs a folder into one file, which appears whole or not at all."""

import os
import tarfile
import zipfile
from pathlib import Path

from iostall.system.durable import sync_path

_ROOT = "iostall-handoff"


def pack(folder: Path, archive: Path) -> None:
    """Write a zip file if the name ends in .zip, a plain tar file if it ends in .tar, and else a compressed one."""
    temporary = archive.with_name(f".iostall-{os.urandom(4).hex()}.tmp")
    files = {f"{_ROOT}/{path.relative_to(folder)}": path for path in sorted(folder.rglob("*")) if path.is_file()}
    try:
        with open(temporary, "xb") as output:
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as packed:
                    for name, path in files.items():
                        packed.write(path, name)
            else:
                with tarfile.open(_ROOT, "w" if archive.suffix.lower() == ".tar" else "w:gz", output) as tar:
                    for name, path in files.items():
                        tar.add(path, name, filter=_without_owner)
        sync_path(temporary)
        os.replace(temporary, archive)
    finally:
        temporary.unlink(missing_ok=True)


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = 0
    entry.gid = 0
    entry.uname = ""
    entry.gname = ""
    entry.mode = 0o644
    return entry
