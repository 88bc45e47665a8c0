"""Checks direct I/O on a folder, and that waits for the folder are attributed to the right mount."""

import errno
import mmap
import os
from pathlib import Path

from iostall.bench.load.page_cache import cached_bytes
from iostall.diagnose.diagnosis import diagnose
from iostall.formats import keyed, mountinfo
from iostall.selftest.checks.tracing import only_timeline
from iostall.selftest.context import Context
from iostall.selftest.result import CheckSkippedError, require
from iostall.system import durable
from iostall.units import format_duration, format_size

_SIZE_BYTES = 8 << 20
_LEAST_BLOCKED_SECONDS = 0.5  # up to fifty samples


def check_direct_io(context: Context) -> str:
    """A plain O_DIRECT write shows what the file system can do. The write that checkpoints use must do as well."""
    folder = Path(context.job.shared)
    mount = _mount_of(folder)
    where = f"{mount.point} ({mount.fstype})"
    data = mmap.mmap(-1, _SIZE_BYTES)  # aligned to a page
    data.write(os.urandom(_SIZE_BYTES))
    try:
        with open(os.open(folder / "control", os.O_RDWR | os.O_CREAT | os.O_DIRECT), "r+b", buffering=0) as control:
            control.write(data)
            if cached_bytes(control.fileno(), 0, _SIZE_BYTES) > _SIZE_BYTES / 10:
                raise CheckSkippedError(f"{where} keeps even direct writes in the page cache")
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            raise CheckSkippedError(f"{where} has no direct I/O, so checkpoints use the page cache there") from None
        raise

    with open(durable.open_direct(folder / "data", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        durable.write_fully(file.fileno(), memoryview(data), 0)
        os.fdatasync(file.fileno())
        cached = cached_bytes(file.fileno(), 0, _SIZE_BYTES)
    require(cached <= _SIZE_BYTES / 10, f"a direct write to {where} left {format_size(cached)} in the page cache")
    require((folder / "data").read_bytes() == data[:], f"a direct write to {where} was read back changed")
    return f"{format_size(_SIZE_BYTES)} went past the page cache to {where}, and came back whole"


def check_reads(context: Context) -> str:
    mount = _mount_of(Path(context.job.shared))
    planted = context.run("tracing.read_uncached_images", traced=True)
    fetches = only_timeline(context.recording).fetches
    sizes = fetches.rows["bytes"][1:]  # the first fetch also reads the modules that it imports
    require(len(fetches) == planted["batches"], f"{len(fetches)} of {planted['batches']} fetches were recorded")
    require(
        (sizes == planted["batch_bytes"]).all(),
        f"fetches of {planted['batch_bytes']} bytes were recorded with {sizes.min()} to {sizes.max()}",
    )
    blocked = float(fetches.blocked[1:].sum())
    if blocked < _LEAST_BLOCKED_SECONDS:
        raise CheckSkippedError(f"reads from {mount.point} ({mount.fstype}) hardly waited, so there is nothing to name")
    summaries = diagnose([context.recording]).report.mounts
    waited = f"uncached reads from {mount.point} ({mount.fstype}) waited {format_duration(blocked)}"
    require(summaries, f"{waited}, and the report names no mount")
    require(summaries[0].mount == mount.point, f"{waited}, and the report names {summaries[0].mount}")
    # Sampling misses many waits as short as these, so its figure is shown and not judged.
    return f"{waited}; the report names that mount, and sampled {format_duration(summaries[0].blocked_seconds)}"


def _mount_of(folder: Path) -> mountinfo.Mount:
    descriptor = os.open(folder, os.O_PATH)
    try:
        (mount_id,) = keyed.parse(Path(f"/proc/self/fdinfo/{descriptor}").read_text(), ("mnt_id",))
    finally:
        os.close(descriptor)
    mounts = mountinfo.parse(Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))
    return next(mount for mount in mounts if mount.mount_id == mount_id)
