"""A file that a command writes. It replaces only an earlier file of the same kind, and only once it is complete."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from iostall.errors import IostallError


@dataclass(frozen=True)
class OutputFile:
    path: Path
    kind: str  # what messages call the file
    opening: str  # every file of this kind begins with this text, and no other file does

    def check(self) -> None:
        """Raises if the path cannot be written. Call it before the work, so that a wrong name costs nothing."""
        try:
            status = self.path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise IostallError(f"{self.path} is not a plain file; name a file for the {self.kind}")
            with open(self.path, "rb") as file:
                if status.st_size and file.read(len(self.opening)) != self.opening.encode():
                    raise IostallError(f"{self.path} exists and is no {self.kind} of iostall's; choose another name")
        except FileNotFoundError:
            if not self.path.resolve().parent.is_dir():
                raise IostallError(f"cannot write {self.path}: its folder does not exist") from None
        except OSError as error:
            raise IostallError(f"cannot write {self.path}: {error.strerror}") from error
        if not os.access(self.path.resolve().parent, os.W_OK):
            raise IostallError(f"cannot write {self.path}: its folder is not writable")

    def write(self, pieces: Iterable[str]) -> int:
        """Writes the opening and then the pieces. Returns the file's size in bytes."""
        target = self.path.resolve()
        temporary = target.with_name(f".iostall-{os.urandom(4).hex()}.tmp")
        try:
            with open(temporary, "x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self.opening)
                file.writelines(pieces)
            self.check()  # the work may have taken hours
            with contextlib.suppress(FileNotFoundError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            os.replace(temporary, target)
            return target.stat().st_size
        except OSError as error:
            raise IostallError(f"cannot write {self.path}: {error.strerror}") from error
        finally:
            with contextlib.suppress(OSError):
                temporary.unlink()


def page_file(path: Path) -> OutputFile:
    return OutputFile(path, "HTML report", "<!doctype html>\n<!-- iostall report -->\n")


def trace_file(path: Path) -> OutputFile:
    return OutputFile(path, "trace", '{"otherData":{"writer":"iostall"')
