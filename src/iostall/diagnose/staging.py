"""What a job's cache did for it, and which reads went past it."""

import os
from dataclasses import dataclass

from iostall.analysis.files import File
from iostall.analysis.samples import Samples
from iostall.analysis.timeline import Timeline
from iostall.diagnose.report import Staging
from iostall.diagnose.staged_objects import UnservedClient, bucket_of, unserved_client
from iostall.formats.readers import PYTHON
from iostall.recording.reader import Part, Record
from iostall.recording.schema import State
from iostall.units import format_duration, format_share, format_size, plural

# A loader also reads pipes and its own code, so fewer unexplained bytes than these are ignored.
_LEAST_BYPASSED = 0.1  # of the bytes that it fetched
_LEAST_BYPASSED_BYTES = 1e6
_NOTABLE_SECONDS = 0.1
# Reads through a map are not counted in bytes. To weigh a wait for one against the cache's bytes, it gets this rate.
_SLOW_BYTES_PER_SECOND = 10e6


@dataclass(frozen=True)
class DirectRead:
    """Waits for files of a source, in a reader other than Python's `open`."""

    file: File
    seconds: float
    size_bytes: float  # an estimate, without maps
    is_mapped: bool  # most of the waits were page faults


@dataclass(frozen=True)
class CacheUse:
    """How one `iostall run` used its cache."""

    record: Record
    bypassed_bytes: float
    direct: DirectRead | None  # the longest
    unserved: UnservedClient | None = None

    def source_holding(self, path: str) -> str | None:
        sources: list[str] = self.record["sources"]
        return next((source for source in sources if lies_in(path, source)), None)

    @property
    def bypassing(self) -> DirectRead | None:
        """The direct read, unless the cache itself gave its reader the source's files."""
        if self.direct is None or self.direct.file.reader is None:
            return None
        given_bytes = self.record["passed_bytes"]
        if self.direct.is_mapped:  # once a map has moved to a copy that was made in the background, it counts as missed
            given_bytes += min(self.record["missed_bytes"], self.record["background_bytes"])
        was_given_the_source = given_bytes > max(self.direct.size_bytes / 2, _LEAST_BYPASSED_BYTES)
        return None if was_given_the_source and self.direct.file.reader.can_be_staged else self.direct


def use_of(part: Part, timelines: list[Timeline]) -> CacheUse | None:
    records = part.records("stage")
    if not records:
        return None
    record = records[-1]
    unserved = unserved_client(part, record["sources"])
    if all(bucket_of(part, source) for source in record["sources"]) and record["sources"]:  # no file is staged
        return CacheUse(record, unserved.size_bytes if unserved else 0.0, None, unserved)
    own = [timeline for timeline in timelines if timeline.part is part]
    served = record["hit_bytes"] + record["peer_bytes"]
    fetched = sum(float(timeline.fetches.column("bytes").sum()) for timeline in own)
    unexplained = fetched - served - 2 * record["missed_bytes"] - record["passed_bytes"]  # a miss is read twice
    bypassed = unexplained if unexplained > max(_LEAST_BYPASSED * fetched, _LEAST_BYPASSED_BYTES) else 0.0
    direct = _longest_direct_read([timeline.samples for timeline in own], record["sources"])
    if direct and not bypassed:  # outside a loader
        bypassed = max(0.0, direct.size_bytes - record["missed_bytes"] - record["passed_bytes"])
    return CacheUse(record, bypassed + (unserved.size_bytes if unserved else 0), direct, unserved)


def _longest_direct_read(all_samples: list[Samples], sources: list[str]) -> DirectRead | None:
    seconds: dict[File, float] = {}
    sizes: dict[File, float] = {}
    fault_seconds: dict[File, float] = {}
    for samples in all_samples:
        for file, rows in samples.files.each():
            if not file.reader or file.is_written or not any(lies_in(file.path, source) for source in sources):
                continue
            if file.reader.name != PYTHON or file.reader.is_writable:
                reads = rows & (samples.state == State.READ)
                faults = rows & (samples.state == State.FAULT)
                seconds[file] = seconds.get(file, 0.0) + float(samples.seconds[reads | faults].sum())
                fault_seconds[file] = fault_seconds.get(file, 0.0) + float(samples.seconds[faults].sum())
                sizes[file] = sizes.get(file, 0.0) + samples.reads(reads) * (samples.request_bytes(reads) or 0)
    longest = max(seconds, key=seconds.__getitem__, default=None)
    if longest is None or seconds[longest] < _NOTABLE_SECONDS:
        return None
    same_reader = [file for file in seconds if file.reader == longest.reader]
    waited = sum(seconds[file] for file in same_reader)
    is_mapped = sum(fault_seconds[file] for file in same_reader) > waited / 2
    return DirectRead(longest, waited, sum(sizes[file] for file in same_reader), is_mapped)


def summarize(uses: list[CacheUse]) -> Staging | None:
    if not uses:
        return None
    hit = _total(uses, "hit_bytes")
    peer = _total(uses, "peer_bytes")
    missed = _total(uses, "missed_bytes")
    passed = _total(uses, "passed_bytes")
    ahead = _total(uses, "background_bytes")
    refusals = _total(uses, "refusals")
    failures = _total(uses, "failures")
    moved = int(sum(use.record.get("moved_bytes", 0) for use in uses))
    bypassed = int(sum(use.bypassed_bytes for use in uses))
    read = hit + peer + missed + passed
    hit_fraction = (hit + peer) / read if read else None
    bypassing = _main_bypass(uses, read)
    unserved = [use.unserved for use in uses if use.unserved]
    bypassed_by = None
    if bypassing and bypassing.file.reader:
        bypassed_by = bypassing.file.reader.name
        hit_fraction = (hit + peer) / (read + bypassed) if bypassed else None
        words = [_served_little(uses, bypassing, hit + peer, bypassed)]
    elif sum(client.size_bytes for client in unserved) > read:
        bypassed_by = unserved[0].name
        hit_fraction = (hit + peer) / (read + bypassed)
        words = [
            f"little was served ({format_size(hit + peer)}): {bypassed_by} read {format_size(bypassed)} of "
            f"{unserved[0].bucket} past the cache, which serves only boto3 and s3fs"
        ]
    elif moved > read / 2 and not bypassed:
        hit_fraction = None  # reads through a map are not counted
        words = [f"{format_size(moved)} of mapped files came from the cache, once copied"]
    else:
        words = _served(uses, read, bypassed)
    words += [use.record["problem"] for use in uses if use.record.get("problem")][:1]
    checked_seconds = _total(uses, "checked_ns") / 1e9
    if checked_seconds >= _NOTABLE_SECONDS:
        words.append(f"checks against the source took {format_duration(checked_seconds)}")
    if ahead > moved:
        words.append(f"{format_size(ahead)} was read in the background")
    if refusals:
        words.append("the cache is full")
    if failures:
        words.append(f"the cache failed {plural(failures, 'time')}, and the source was read instead")
    return Staging(
        sources=sorted({source for use in uses for source in use.record["sources"]}),
        hit_fraction=hit_fraction,
        hit_bytes=hit,
        peer_bytes=peer,
        source_bytes=missed + passed,
        prefetched_bytes=ahead,
        bypassed_bytes=bypassed,
        bypassed_by=bypassed_by,
        saved_seconds=None,
        was_full=bool(refusals),
        failures=failures,
        summary="; ".join(words),
    )


def _main_bypass(uses: list[CacheUse], read_bytes: int) -> DirectRead | None:
    """The longest read past the cache, if such reads outweigh all that went through it."""
    found = [(use.bypassing, use.bypassed_bytes) for use in uses if use.bypassing]
    weight_bytes = sum(max(size_bytes, direct.seconds * _SLOW_BYTES_PER_SECOND) for direct, size_bytes in found)
    if weight_bytes <= read_bytes:
        return None
    return max((direct for direct, _ in found), key=lambda direct: direct.seconds)


def _served_little(uses: list[CacheUse], direct: DirectRead, served_bytes: int, bypassed_bytes: int) -> str:
    amount = f"about {format_size(bypassed_bytes)}" if bypassed_bytes else "mapped files"
    seconds = sum(use.bypassing.seconds for use in uses if use.bypassing)
    why = ", since it opens them for writing" if direct.file.reader and direct.file.reader.is_writable else ""
    return (
        f"little was served ({format_size(served_bytes)}): {name_of_reader(direct.file)} read {amount} past the "
        f"cache{why}, and waited {format_duration(seconds)} for files such as {direct.file.path}"
    )


def _served(uses: list[CacheUse], read: int, bypassed: int) -> list[str]:
    """The clauses for a job in which no reader was seen to take most of its data past the cache."""
    peer = _total(uses, "peer_bytes")
    served = _total(uses, "hit_bytes") + peer
    passed = _total(uses, "passed_bytes")
    words = ["no read went through the cache"]
    if read:
        words = [f"{format_share(served / read)} of {format_size(read)} from the cache"]
        if peer:
            words[0] += f", {format_share(peer / read)} from peers"
    if passed > max(read / 2, _LEAST_BYPASSED_BYTES):
        who = next((name_of_reader(use.direct.file) for use in uses if use.direct), "the job")
        why = "do not fit" if _total(uses, "refusals") else "were still being copied, were new, or are links out of it"
        words = [
            f"little was served ({format_size(served)}): {who} read {format_size(passed)} of files in the source that "
            f"{why}"
        ]
    if bypassed > read:
        words = [
            f"little was served ({format_size(served)}): the loader read about {format_size(bypassed)} past the cache, "
            "in C code or from other folders"
        ]
    elif bypassed:
        words.append(f"about {format_size(bypassed)} bypassed the cache, read by C code or from other folders")
    return words


def _total(uses: list[CacheUse], key: str) -> int:
    return int(sum(use.record[key] for use in uses))


def name_of_reader(file: File) -> str:
    return file.reader.name if file.reader else "the job"


def top_folder(paths: list[str], mount: str) -> str:
    """The topmost folder on the mount that holds all the files, or else the mount."""
    tops = {os.path.dirname(os.path.relpath(path, mount)).partition("/")[0] for path in paths}
    return os.path.join(mount, *tops).rstrip("/") if len(tops) == 1 else mount


def lies_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
