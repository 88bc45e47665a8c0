"""From folders to the fleet: finds the recordings, and diagnoses those that have changed, on all cores."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from iostall.errors import IostallError
from iostall.fleet.cache import DigestCache
from iostall.fleet.digest import Digest, JobDigest
from iostall.fleet.digesting import digest_recording
from iostall.fleet.finding import find_recordings
from iostall.fleet.ranking import rank_fleet
from iostall.fleet.result import Fleet, Unreadable
from iostall.system.child_task import die_with_parent

_MOST_PROCESSES = 8  # each holds a node's tables in memory


def gather_fleet(folders: list[Path], since: float | None, on_progress: Callable[[int, int], None]) -> Fleet:
    """``since`` is a Unix time, before which a job must not have ended. Progress is in recordings: done, and to do."""
    recordings, unreadable = find_recordings(folders)
    if not recordings and not unreadable:
        raise IostallError(f"there is no recording under {', '.join(map(str, folders))}")
    cache = DigestCache()
    fingerprints = {recording: cache.fingerprint(recording) for recording in recordings}
    digests = {recording: cache.get(recording, fingerprint) for recording, fingerprint in fingerprints.items()}
    changed = [recording for recording, digest in digests.items() if digest is None]
    for done, (recording, digest) in enumerate(_digest_all(changed), 1):
        digests[recording] = digest
        if digest and not digest.problems:  # a problem may pass, such as a mount's error
            cache.put(recording, fingerprints[recording], digest)
        on_progress(done, len(changed))

    jobs: dict[str, JobDigest] = {}
    for recording, digest in digests.items():
        digest = digest or Digest([], ["the process that read it died, perhaps for lack of memory"])
        if digest.problems:
            unreadable.append(Unreadable(str(recording), "; ".join(digest.problems[:3])))
        for own in digest.jobs:
            copy = jobs.get(own.identity)
            is_longest = copy is None or own.job.ended_unix_seconds > copy.job.ended_unix_seconds
            if is_longest and (since is None or own.job.ended_unix_seconds >= since):
                jobs[own.identity] = own
    return rank_fleet(list(jobs.values()), unreadable)


def _digest_all(recordings: list[Path]) -> Iterator[tuple[Path, Digest | None]]:
    """A process that dies breaks its pool. The first recording that was left is then tried alone."""
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    done = 0
    is_alone = False
    while done < len(recordings):
        batch = recordings[done : done + 1] if is_alone else recordings[done:]
        pool = ProcessPoolExecutor(min(processes, len(batch)), multiprocessing.get_context("fork"), die_with_parent)
        try:
            for recording, digest in zip(batch, pool.map(digest_recording, batch), strict=True):
                done += 1
                yield recording, digest
            is_alone = False
        except BrokenProcessPool:
            if is_alone:
                done += 1
                yield batch[0], None
            is_alone = not is_alone
        finally:
            pool.shutdown(cancel_futures=True)
