"""A private folder on a local disk, where the recording grows before it is copied out."""

import contextlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iostall.formats import mountinfo
from iostall.recording.writer import PartWriter
from iostall.system.procfs import KernelFile

_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path must fit in 107 bytes
_PART = re.compile(r"/iostall-[^/]+/[^/]+$")
_MOST_DESCRIPTORS = 256  # the part's descriptor is among the first that a recorder opens


@dataclass(frozen=True)
class Spool:
    folder: Path
    socket: Path
    writer: PartWriter

    @classmethod
    def create(cls, parent: Path | None, manifest: dict[str, Any]) -> "Spool":
        """Raises OSError if there is no room anywhere."""
        socket_folder = make_socket_folder()
        made = [socket_folder]
        try:
            folder = _make_folder([os.path.abspath(parent)] if parent else _local_folders())
            made.append(folder)
            writer = PartWriter.create(folder, manifest)
            os.open(writer.path, os.O_PATH)  # never closed: see open_part_of
            return cls(folder, socket_folder / "socket", writer)
        except OSError:
            for folder in made:
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def remove_socket(self) -> None:
        shutil.rmtree(self.socket.parent, ignore_errors=True)

    def remove(self) -> None:
        self.remove_socket()
        shutil.rmtree(self.folder, ignore_errors=True)


def open_part_of(proc: Path, recorder: int) -> int | None:
    """A descriptor of the folder that a recorder spools to.

    The folder is found among the recorder's open descriptors. That needs no registry that could go stale, and a private
    /tmp does not hide it.
    """
    for number in range(3, _MOST_DESCRIPTORS):
        link = f"{proc}/{recorder}/fd/{number}"
        with contextlib.suppress(OSError):
            if _PART.search(os.readlink(link)):
                return os.open(link, os.O_PATH | os.O_DIRECTORY)
    return None


def make_socket_folder() -> Path:
    return _make_folder([folder for folder in _local_folders() if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER])


def _local_folders() -> list[str]:
    """Temporary folders that are not on a remote mount. TMPDIR is often on the file system that is stalling."""
    mounts = mountinfo.parse(KernelFile("/proc/self/mountinfo").text())
    folders = [os.path.abspath(os.environ.get("TMPDIR") or "/tmp"), "/tmp", "/var/tmp", "/dev/shm"]
    return [folder for folder in folders if not getattr(mountinfo.containing(mounts, folder), "remote", False)]


def _make_folder(parents: list[str]) -> Path:
    problem: OSError = FileNotFoundError("no local temporary folder")
    for parent in parents:
        try:
            os.makedirs(parent, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="iostall-", dir=parent))
        except OSError as error:
            problem = error
    raise problem
