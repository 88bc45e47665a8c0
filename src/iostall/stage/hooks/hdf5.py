"""h5py opens files in C, but also reads through a file object, which the cache provides.

Through one, HDF5 misreads whatever lies in another file: it follows an external link back into the same file, and
gives a virtual dataset's fill value. So those are looked up in the source, opened as the job asked, if it
still has the version that was opened.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import io
import os
import weakref
from typing import Any

from ...inject.faults import pass_on_if_from_signal
from ...inject.wrap import replace
from ..job import Job

_NEED_THE_SOURCE = ("driver", "swmr")
_MOST_SOFT_LINKS = 16  # in a row, as in HDF5


class _Positioned:
    """Forked workers share a descriptor's position, so this keeps its own, as HDF5 itself does."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._position = 0
        self.close = file.close

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += os.fstat(self._file.fileno()).st_size
        elif whence != os.SEEK_SET:
            offset += self._position
        self._position = offset
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        buffer = bytearray(count)
        return bytes(buffer[: self.readinto(buffer)])

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start = self._position
        while view:
            count = os.preadv(self._file.fileno(), [view], self._position)
            if not count:
                break
            view = view[count:]
            self._position += count
        return self._position - start


class _Origin:
    """HDF5 holds this as its file object, so it lives just as long as the file is open."""

    def __init__(self, stream: Any, version: str, name: str, options: dict[str, Any]) -> None:
        stream = _Positioned(stream) if isinstance(stream, io.FileIO) else stream
        self.read = stream.read
        self.readinto = stream.readinto
        self.seek = stream.seek
        self.tell = stream.tell
        self.name = name
        self.path = os.path.join(os.getcwd(), name)
        self.options = options
        self.version = version
        self.source: Any = None
        weakref.finalize(self, stream.close).atexit = False


class _Redirection:
    def __init__(self, job: Job, h5py: Any) -> None:
        self._reader = job.reader
        self._h5py = h5py
        self._initialize = h5py.File.__init__
        self._origins: weakref.WeakValueDictionary[Any, _Origin] = weakref.WeakValueDictionary()

    def open(self, file: Any, name: Any, mode: str = "r", *args: Any, **options: Any) -> None:
        if isinstance(name, (str, bytes, os.PathLike)):
            if mode not in ("r", None):
                self._reader.note_write(name)
            elif not args and not any(map(options.get, _NEED_THE_SOURCE)) and self._open_copy(file, name, options):
                return
        self._initialize(file, name, mode, *args, **options)

    def _open_copy(self, file: Any, name: Any, options: dict[str, Any]) -> bool:
        """Returns False if the source must be opened instead."""
        opened = self._reader.open_version(name)
        if not opened:
            return False
        stream, version = opened
        try:
            origin = _Origin(stream, version, os.fsdecode(name), options)
            self._initialize(file, origin, "r", **options)
            self._origins[file.id.fileno] = origin
        except Exception as error:  # retry on the source, so that a lasting error names the source's path
            pass_on_if_from_signal(error)
            return False
        return True

    def looking_up(self, original: Any) -> Any:
        def call(group: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
            origin = self.origin_of(group)
            if origin is None:
                return original(group, name, *args, **kwargs)
            if self._stays_inside(group, name):
                found = original(group, name, *args, **kwargs)
                if not (isinstance(found, self._h5py.Dataset) and found.is_virtual):
                    return found
            return original(self._source(origin)[group.name], name, *args, **kwargs)

        return call

    def closing(self, original: Any) -> Any:
        def close(file: Any) -> None:
            origin = self.origin_of(file)
            if origin and origin.source:
                origin.source.close()
            original(file)

        return close

    def origin_of(self, group: Any) -> _Origin | None:
        return self._origins.get(group.id.fileno) if self._origins and group.id.valid else None

    def close_all(self) -> None:
        """Closes the staged files at exit. HDF5 would close them after Python has ended, and call into Python."""
        for file in self._h5py.h5f.get_obj_ids(types=self._h5py.h5f.OBJ_ALL & ~self._h5py.h5f.OBJ_DATATYPE):
            with contextlib.suppress(Exception):
                opened = self._h5py.File(self._h5py.h5i.get_file_id(file))
                if self.origin_of(opened):
                    opened.close()

    def _stays_inside(self, group: Any, name: Any, soft_links: int = 0) -> bool:
        """Whether a name leads to an object in the same file. A soft link may lead through an external one."""
        if not isinstance(name, (str, bytes)):
            return True
        path = name.encode("utf-8", "surrogateescape") if isinstance(name, str) else name
        links = group.id.links
        steps = path.split(b"/")
        for count, step in enumerate(steps, 1):
            if step not in (b"", b"."):
                link = b"/".join(steps[:count])
                try:
                    link_type = links.get_info(link).type
                except (KeyError, RuntimeError, ValueError):  # there is none
                    break
                if link_type == self._h5py.h5l.TYPE_SOFT and soft_links < _MOST_SOFT_LINKS:
                    target = os.path.join(os.path.dirname(link), links.get_val(link))
                    if not self._stays_inside(group, target, soft_links + 1):
                        return False
                elif link_type != self._h5py.h5l.TYPE_HARD:
                    return False
        return True

    def _source(self, origin: _Origin) -> Any:
        if not origin.source:
            source = self._h5py.File.__new__(self._h5py.File)
            self._initialize(source, origin.path, "r", **origin.options)
            if not self._reader.has_version(origin.path, origin.version):
                source.close()
                raise OSError(errno.ESTALE, "The file changed since its staged copy was opened", origin.name)
            origin.source = source
        return origin.source


def hook_h5py(job: Job, h5py: Any) -> None:
    """File.__init__ is hooked last, so that no file is redirected unless all the other hooks are in place."""
    ours = _Redirection(job, h5py)
    filename = h5py.File.filename.fget
    for name in ("__getitem__", "__contains__", "get"):
        replace(h5py.Group, name, ours.looking_up)
    replace(h5py.File, "close", ours.closing)
    h5py.File.filename = property(lambda file: getattr(ours.origin_of(file), "name", None) or filename(file))
    atexit.register(ours.close_all)
    replace(h5py.File, "__init__", lambda _: lambda file, *args, **kwargs: ours.open(file, *args, **kwargs))
