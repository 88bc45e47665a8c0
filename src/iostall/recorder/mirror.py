"""Copies a growing part from the local spool to where the user wants it."""

from pathlib import Path

from iostall.recording import schema
from iostall.system.durable import sync_path, write_atomically

_PIECE_BYTES = 1 << 20


class Mirror:
    """Files only grow, so each pass appends what is new. A failed pass can simply be repeated."""

    def __init__(self, source: Path, directory: Path) -> None:
        self._source = source
        self._target = directory / source.name
        self._copied: dict[str, int] = {}

    def copy(self) -> None:
        if not self._copied:
            self._target.mkdir(parents=True, exist_ok=True)
            manifest = (self._source / schema.MANIFEST).read_bytes()
            write_atomically(self._target / schema.MANIFEST, manifest, sync=False)
            self._copied[schema.MANIFEST] = len(manifest)
        # The journal is measured before the tables and written after them, so its "end" record
        # never arrives ahead of a row.
        names = sorted((path.name for path in self._source.iterdir()), key=lambda name: name != schema.JOURNAL)
        sizes = [(name, (self._source / name).stat().st_size) for name in names]
        for name, size in reversed(sizes):
            if size > self._copied.get(name, 0):
                self._append(name, size)

    def sync(self) -> None:
        """Make the copy durable, so that the spool may be removed."""
        for name in self._copied:
            sync_path(self._target / name)
        sync_path(self._target)

    def _append(self, name: str, size: int) -> None:
        done = self._copied.get(name, 0)
        with open(self._source / name, "rb") as source, open(self._target / name, "r+b" if done else "wb") as target:
            source.seek(done)
            target.seek(done)
            for position in range(done, size, _PIECE_BYTES):
                target.write(source.read(min(_PIECE_BYTES, size - position)))
        # Count the bytes only after closing: a network file system may report a failed write as late as that.
        self._copied[name] = size
