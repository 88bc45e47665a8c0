"""The clauses of remedies that concern a local copy. Each is given only where it would serve this job's reader."""

import shlex

from iostall.analysis.files import File, Fix
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose.staging import CacheUse, lies_in, name_of_reader, top_folder
from iostall.formats.file_kinds import holds_many_samples
from iostall.recording.reader import Part
from iostall.recording.schema import Flag, Kind

_NOTICEABLE_OPENING = 0.01  # of the steps' time


class StagingAdvice:
    """Whether and how to stage what the loop reads from a remote mount, mostly ``file``."""

    def __init__(
        self,
        breakdown: StepBreakdown,
        mount: str,
        file: File | None,
        use: CacheUse | None,
        *,
        is_full: bool,
        is_mapped: bool,
    ) -> None:
        self._part = breakdown.timeline.part
        self._use = use
        self._is_full = is_full
        self._staged_source = source_of(use, mount, file) if use else None
        self._folder = _data_folder(self._part, mount, file)
        self._unserved_file = file if file and file.reader and not file.reader.can_be_staged else None
        is_read_again = reads_again(breakdown)
        self._fills_itself = is_read_again and not is_mapped
        self._cannot_pay = is_full and not is_read_again and not is_mapped  # prefetch cannot get more through
        is_one_sample = not is_mapped and not (file and holds_many_samples(file.path))
        opening_seconds = breakdown.lost(WaitKind.METADATA, mount=mount).sum()
        self._opens_often = is_one_sample or bool(opening_seconds > _NOTICEABLE_OPENING * breakdown.seconds.sum())

    def clause(self, *, is_contended: bool = False) -> str:
        """``is_contended`` says that the mount would be slow to answer even without the job's own reads."""
        waits_for_answers = is_contended or not self._is_full  # and not for bytes
        if self._use and self._staged_source:
            return cache_remedy(self._use, self._staged_source, waits_for_answers)
        if self._cannot_pay:
            return "get a faster path (staging pays only when data is read again, which this run did not show)"
        if self._unserved_file:
            return for_unserved_reader(self._unserved_file, self._folder)
        quoted = shlex.quote(self._folder)
        fill = f"`iostall stage fill {quoted}`"
        stage = f"`iostall run --stage {quoted}`"
        if waits_for_answers:  # each check against the source would wait for an answer too
            stage = f"`iostall run --stage {quoted} --stage-immutable` if the data does not change"
        if not self._fills_itself:
            return f"use {fill}, then {stage} (costs local space)"
        # A rank among several sees other samples in each epoch, and would take many to meet them all.
        is_alone = all(rank.get("world_size", 1) <= 1 for rank in self._part.records("rank"))
        how = f"with {stage}" if is_alone else f"with {fill} on each node and then {stage}"
        return f"stage the data, which is read more than once, {how} (costs local space)"

    def fix(self) -> Fix | None:
        """The part of the advice that takes only options of `iostall run`."""
        if self._unserved_file:
            return None
        if self._use and self._staged_source:
            serves_all = not (self._use.bypassing or self._use.record["refusals"])
            is_held_by_checks = serves_all and self._opens_often and _checks_every_open(self._use)
            return Fix("--stage", self._staged_source, needs_immutable=True) if is_held_by_checks else None
        if self._cannot_pay:
            return None
        return Fix("--stage", self._folder, needs_immutable=self._opens_often)


def reads_again(breakdown: StepBreakdown) -> bool:
    waits = breakdown.timeline.waits
    epochs = waits.rows["label"][waits.flagged(Flag.FIRST) & (waits.rows["kind"] == Kind.WAIT)].tolist()
    return len(epochs) > len(set(epochs))


def source_of(use: CacheUse, mount: str, file: File | None) -> str | None:
    """The staged source that holds the file. If the file is not known, any on its mount."""
    if file and is_known(file):
        return use.source_holding(file.path)
    sources: list[str] = use.record["sources"]
    return next((source for source in sources if lies_in(source, mount)), None)


def for_unserved_reader(file: File, folder: str) -> str:
    quoted = shlex.quote(folder)
    if file.reader and file.reader.is_writable:
        return (
            "open the data read-only, as np.memmap(mode='r'), lmdb.open(readonly=True) and SQLite's mode=ro do (a code "
            f"change), and then use `iostall stage fill {quoted}` and `iostall run --stage {quoted}` (costs local "
            "space)"
        )
    return _tree_remedy(folder, f"{name_of_reader(file)} opens its files past the cache")


def _tree_remedy(folder: str, reason: str) -> str:
    return (
        f"run `iostall stage fill {shlex.quote(folder)} --tree` on each node and give the job the folder that it "
        f"prints, since {reason} (costs local space)"
    )


def cache_remedy(use: CacheUse, source: str, waits_for_answers: bool = False) -> str:
    """For a job that already stages ``source``."""
    if use.bypassing and lies_in(use.bypassing.file.path, source):
        return for_unserved_reader(use.bypassing.file, source)
    if use.bypassed_bytes > use.record["missed_bytes"] + use.record["passed_bytes"]:
        return "give the libraries that open files in C the paths from iostall.Stage.path (a code change)"
    if use.record["refusals"]:
        return "give the cache more room with --stage-size, or pool the nodes' disks with --stage-peers"
    is_warm = use.record["missed_bytes"] + use.record["passed_bytes"] + use.record["background_bytes"] == 0
    if is_warm and not use.record["hit_bytes"] + use.record["peer_bytes"]:
        return _tree_remedy(source, "no read went through the cache")
    filling_ns = use.record["timed_ns"] + use.record["waited_ns"]
    is_held_by_checks = is_warm or (waits_for_answers and use.record["checked_ns"] > filling_ns)
    if _checks_every_open(use) and is_held_by_checks:
        return "add --stage-immutable if the data does not change, since each open is now checked against the source"
    if is_warm:
        return "let the job run on: only stats, listings and one check of each file still go to the source"
    return f"fill the cache before the job with `iostall stage fill {shlex.quote(source)}` (costs that time once)"


def is_known(file: File) -> bool:
    """False where a handoff has masked the path, or only the mount was seen."""
    return file.path != file.mount and lies_in(file.path, file.mount)


def _checks_every_open(use: CacheUse) -> bool:
    """A recording without the key comes from a job that checked each file once."""
    return not use.record.get("immutable", True)


def _data_folder(part: Part, mount: str, file: File | None) -> str:
    """A few example paths cannot show how far a dataset reaches, so it is their topmost folder on the mount."""
    paths = [record for record in part.records("path") if lies_in(record["path"], mount)]
    paths = [record for record in paths if record["path"] != mount]  # a wait whose file is not known
    paths = [record for record in paths if record.get("activity") in (Kind.FETCH, Kind.WAIT)] or [
        record for record in paths if record.get("activity") != Kind.CHECKPOINT
    ]
    folder = top_folder([record["path"] for record in paths], mount)
    # The examples may lie in several folders, or beside the file that took the time.
    if file and is_known(file) and (folder == mount or not lies_in(file.path, folder)):
        return top_folder([file.path], mount)
    return folder
