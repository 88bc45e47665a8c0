"""Remedies that depend on the file that was waited for."""

import os
import re
import shlex

from iostall.analysis.files import File, Fix
from iostall.analysis.samples import WRITING
from iostall.checkpoint.redirect import names
from iostall.diagnose import staging, staging_advice
from iostall.formats.file_kinds import (
    HUB_BLOB,
    FileKind,
    checkpoints_folder,
    holds_many_samples,
    is_installed,
    known_cache,
)
from iostall.recording.schema import State
from iostall.stage.file_systems import file_system_of

PREPARE_ONCE = (
    "Do the set-up once and save its result: tokenize and index ahead of the job, build the model on the meta device "
    "if its weights are loaded anyway, and keep compiled kernels between jobs. Faster storage will not help."
)
FIND_THE_WAIT = (
    "Download what the job needs before it starts, and look for a late rank, a lock or a retry. Faster storage "
    "will not help."
)
FIRST_BATCH = (
    "Look at what the loader does before training: use a smaller shuffle buffer (a coarser shuffle), save the "
    "dataset's statistics or index once, and resume from a saved position instead of skipping samples."
)
KEEP_THE_COPY = (
    "Another program, such as cp or tar, reads these files, and --stage serves only Python. Keep what it makes on the "
    "node's disk between jobs (costs local space), and repeat it only for files that have changed, as `rsync -a` does."
)
_FASTER_DISK = "Keep these files on a faster disk, or in memory, which costs that space."
_NOT_FLUSHED = "a checkpoint that is not yet flushed is lost with its node"
_ASYNC_OR_RARER = "use dcp.async_save (holds a second copy in memory), or save less often"
_HUB_MODEL = re.compile(r".*/models--[^/]+")
_SUFFIX = re.compile(r"\.[A-Za-z]+")
_ENVIRONMENT = re.compile(r"(.+?)/(lib(64)?/python\d|bin/python|(site|dist)-packages)")


def for_log(file: File | None, *, is_remote: bool) -> str:
    if not is_remote:
        return "Flush and sync the log less often, or write it from another thread; a crash then loses the last lines."
    path = file.path if file else ""
    how = "Write logs and metrics to a node-local disk"
    if "tfevents" in path:
        how = "Give SummaryWriter a log_dir on a node-local disk"
    elif "/wandb/" in path:
        how = "Set WANDB_DIR, or any dir that wandb.init is given, to an existing folder on a node-local disk"
    return (
        f"{how}, and copy the files out now and then (a node that fails loses the newest). Or log less often, keep the "
        "file open, and do not flush each line (a crash loses the last lines)."
    )


def for_cache(file: File | None, *, is_remote: bool) -> str:
    cache = known_cache(file.path) if file else None
    # Compilers load libraries from their caches, and containers mount /dev/shm noexec.
    place = "a node-local disk" if is_remote else "a faster disk, or to a tmpfs that is not mounted noexec"
    cost = "Each node then fills its own once."
    if cache:
        how = f"set {' and '.join(cache.variables)} to a folder there"
        if is_remote:
            settings = " ".join(f"{name}=/var/tmp/$USER/{name.lower()}" for name in cache.variables)
            folders = " ".join(f"${name}" for name in cache.variables)
            how = f"`export {settings}; mkdir -p {folders}`"
        if cache.also_moves:
            how += f", and copy {cache.also_moves} there"
        return f"Move the cache of {cache.owner} to {place}: {how}. {cost}"
    if file and "/.cache/" in file.path:
        setting = "`export XDG_CACHE_HOME=/var/tmp/$USER/cache`" if is_remote else "XDG_CACHE_HOME"
        return (
            f"Move this cache to {place}. Most libraries follow {setting}, which moves their other caches too, and "
            f"Hugging Face's login token unless HF_HOME is set. {cost}"
        )
    return f"Move this cache to {place}, through the setting of the code that fills it. {cost}"


def for_checkpoint(file: File | None, redirected: list[str], *, is_timed: bool) -> str:
    """For a remote mount. ``is_timed`` says that the time went into torch.save, safetensors or DCP.

    ``redirected`` are the folders that the job has given to --checkpoints already.
    """
    if file and any(staging.lies_in(file.path, folder) for folder in redirected):
        return (
            "--checkpoints did not take this file over, and the report's list of direct writes says why. Write it "
            "with torch.save, or into a folder named like step-100, or save less often."
        )
    if is_timed or (file and _has_checkpoint_name(file.path)):
        command = "`iostall run --checkpoints FOLDER -- ...`, where FOLDER holds the checkpoints"
        if fix := checkpoint_fix(file, redirected, is_timed=is_timed):
            command = f"`iostall run --checkpoints {shlex.quote(fix.folder)} -- ...`"
        return (
            f"Start the job with {command}: it then saves to a node-local disk, and the copy runs in the background "
            f"({_NOT_FLUSHED}). Or {_ASYNC_OR_RARER}."
        )
    return (
        f"Save to a node-local disk and flush in the background, as iostall.Checkpointer does ({_NOT_FLUSHED}), or "
        f"{_ASYNC_OR_RARER}."
    )


def checkpoint_fix(file: File | None, redirected: list[str], *, is_timed: bool) -> Fix | None:
    if file is None or not staging_advice.is_known(file):
        return None
    is_taken_over = is_timed or _has_checkpoint_name(file.path)
    if not is_taken_over or any(staging.lies_in(file.path, folder) for folder in redirected):
        return None
    return Fix("--checkpoints", checkpoints_folder(file.path, file.mount))


def startup_fix(file: File, fstype: str, state: int, use: staging.CacheUse | None) -> Fix | None:
    """For weights or data that are read from a remote mount before the first step."""
    is_staged = use and use.source_holding(file.path)
    is_served = not file.reader or file.reader.can_be_staged
    if is_staged or not is_served or not staging_advice.is_known(file) or state in (State.METADATA, *WRITING):
        return None
    is_reused = file_system_of("/", [("/", fstype)]).has_change_times  # by the next job
    return Fix("--stage", _folder_to_stage(file), needs_immutable=not is_reused)


def for_imports(file: File) -> str:
    environment = _ENVIRONMENT.match(file.path)
    if environment and is_installed(file.path):
        what = f"the packages in {environment[1]}"
        return f"Install {what} on a node-local disk or in a container image, which costs that space on every node."
    if file.is_written:
        return (
            "Keep Python's compiled files off the mount with `export PYTHONPYCACHEPREFIX=/var/tmp/$USER/pycache`, or "
            "copy the code to a node-local disk as one archive before the job."
        )
    return (
        "Copy the code to a node-local disk as one archive before the job, and take the mount's folders off "
        "PYTHONPATH: each import searches them all."
    )


def for_loading(file: File, state: int, use: staging.CacheUse | None, *, is_remote: bool, is_full: bool) -> str:
    """For weights, or for a checkpoint that is restored."""
    if file.kind is FileKind.CHECKPOINT and is_remote:
        remedy = (
            "Restore from a node-local copy where the node has one, as iostall.Checkpointer does (costs local space). "
            "Otherwise read less: let each rank load only its own shard, as DCP does, or let one rank load and "
            "broadcast."
        )
    elif is_remote:
        remedy = f"Load the weights from a node-local disk: {_local_copy(file, use)}."
    else:
        remedy = _FASTER_DISK
    if state == State.FAULT and not is_full:
        remedy += (
            " A mapped file is fetched a few pages at a time, so reading it whole is quicker, at the cost of memory: "
            "safetensors.torch.load(file.read()), or torch.load without mmap."
        )
    return remedy


def for_first_batch(file: File, state: int, use: staging.CacheUse | None) -> str:
    """For a loader that waits for the dataset. A staged map's page faults queue behind its copy."""
    is_copying = use is not None and use.record["background_bytes"] > 0
    if use and is_copying and state == State.FAULT and (source := staging_advice.source_of(use, file.mount, file)):
        return f"The first batch waited while the mapped files were copied: {staging_advice.cache_remedy(use, source)}."
    return FIRST_BATCH


def for_first_reads(file: File, state: int, use: staging.CacheUse | None, *, is_remote: bool) -> str:
    """For the dataset, before the first step."""
    if state == State.METADATA:
        packing = "" if holds_many_samples(file.path) else ", or pack small files into shards"
        return (
            "List the dataset once, and load that index from one file in later jobs (rebuild it when the data "
            f"changes){packing}. Staging does not speed up listings and stats."
        )
    if not is_remote:
        return _FASTER_DISK
    if state in WRITING:
        return "Prepare these files once, ahead of the job, or write them to a node-local disk (costs local space)."
    if use and (source := use.source_holding(file.path)):  # a job that only opens a large file also waits for its copy
        return (
            f"These files are staged: {staging_advice.cache_remedy(use, source)}. If the job itself reads them up "
            "front, save statistics or an index once instead."
        )
    return (
        "Read samples when they are needed, and save statistics or an index once, instead of reading the data up "
        f"front. Or {_local_copy(file, use)}."
    )


def _local_copy(file: File, use: staging.CacheUse | None) -> str:
    """A clause. The copy outlasts the job, so it pays from the next start on."""
    if use and (source := use.source_holding(file.path)):
        return staging_advice.cache_remedy(use, source)
    if not staging_advice.is_known(file):
        return "copy the files there ahead of the job (costs local space)"
    folder = _folder_to_stage(file)
    quoted = shlex.quote(folder)
    if HUB_BLOB.search(file.path):  # a fill of this folder would copy every model
        return (
            f"start jobs with `iostall run --stage {quoted} --stage-immutable -- ...`, which keeps what the first one "
            "loads (costs local space)"
        )
    suffix = os.path.splitext(file.path)[1]
    only = ""
    if file.kind is FileKind.WEIGHTS and not _HUB_MODEL.match(file.path) and _SUFFIX.fullmatch(suffix):
        only = f" --include '*{suffix}'"  # the folder may be a whole home, or the mount
    if file.reader and not file.reader.can_be_staged:
        return staging_advice.for_unserved_reader(file, folder)
    return (
        f"run `iostall stage fill {quoted}{only}` once on each node, then start jobs with `iostall run --stage "
        f"{quoted} -- ...` (costs local space)"
    )


def _folder_to_stage(file: File) -> str:
    if blob := HUB_BLOB.search(file.path):
        return file.path[: blob.start()]
    if file.kind is not FileKind.WEIGHTS:
        return staging.top_folder([file.path], file.mount)
    hub_model = _HUB_MODEL.match(file.path)  # its snapshots link to its blobs
    return hub_model[0] if hub_model else os.path.dirname(file.path)


def _has_checkpoint_name(path: str) -> bool:
    """Whether --checkpoints takes over the file, whatever writes it."""
    return names.is_checkpoint_file(path) or any(map(names.is_checkpoint_folder, names.ancestors_of(path)))
