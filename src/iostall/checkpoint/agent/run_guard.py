"""Keeps a queued checkpoint out of a run that it does not belong to. Any call here may hang."""

import time
from collections.abc import Callable
from dataclasses import replace

from iostall.checkpoint.store import claims, lineage, shared
from iostall.checkpoint.store.jobs import Job
from iostall.checkpoint.store.local import FAILED, READY, REFUSED, STALE, LocalCheckpoint, LocalStore
from iostall.storage.backend import Backend

_RECREATE_SECONDS = 4 * claims.HEARTBEAT_SECONDS  # for a live job to make its removed folder again
_CACHE_SECONDS = 90.0  # for NFS to show the other nodes what node 0 sees
_RECHECK_SECONDS = 5.0  # on the nodes other than node 0, which may be many
_ENDING_JOB_SECONDS = 600.0


class RunGuard:
    def __init__(self, store: LocalStore, destination: Backend, keep_alive: Callable[[], None]) -> None:
        self._store = store
        self._destination = destination
        self._keep_alive = keep_alive
        self._checked_at: dict[str, float] = {}
        self._mismatched_since: dict[str, float] = {}

    def admits(self, checkpoint: LocalCheckpoint, names: list[str] | None) -> bool:
        """Whether a checkpoint's flush may begin. A checkpoint that can never be flushed is marked as failed.

        ``names`` are the checkpoints on shared storage, or None if the destination does not exist.
        """
        now = time.monotonic()
        if checkpoint.node and now < self._checked_at.get(checkpoint.name, 0) + _RECHECK_SECONDS:
            return checkpoint.name not in self._mismatched_since
        self._checked_at[checkpoint.name] = now
        found = claims.read_claims(self._destination)
        if reason := lineage.other_run_reason(self._store, checkpoint, self._destination, found, names):
            since = self._mismatched_since.setdefault(checkpoint.name, now)
            if now - since >= _patience_seconds(checkpoint, found):
                _reject(checkpoint, STALE, reason)
            return False
        self._mismatched_since.pop(checkpoint.name, None)
        if reason := lineage.too_late_reason(checkpoint.manifest, self._destination, found):
            _reject(checkpoint, STALE, reason)
            return False
        if shared.pointed_name(self._destination) == checkpoint.name:
            self._store.mark_durable(checkpoint)  # it arrived before this agent could note that, and was then deleted
            return False
        if checkpoint.node == 0 and checkpoint.has(READY) and _needs_claim(checkpoint, found):
            return self._claim_for(checkpoint)
        return True

    def may_commit(self, checkpoint: LocalCheckpoint) -> bool:
        found = claims.read_claims(self._destination)
        if reason := lineage.too_late_reason(checkpoint.manifest, self._destination, found):
            _reject(checkpoint, STALE, reason)
        return reason is None

    def claim_serial(self, token: str) -> int | None:
        """The serial of the job's claim if that is in force. Without such a claim, a job deletes nothing."""
        readable = [claim for claim in claims.read_claims(self._destination) if claim.identity]
        return readable[-1].serial if readable and readable[-1].job.token == token else None

    def _claim_for(self, checkpoint: LocalCheckpoint) -> bool:
        """Takes the claim on behalf of a job that saved during an outage, and may have ended since."""
        token = lineage.job_of(checkpoint.manifest)
        known = self._store.job
        job = replace(known, pid=None) if known and known.token == token else Job(token=token)
        request = claims.Request(
            job=job,
            timeout_seconds=_ENDING_JOB_SECONDS,
            identity=checkpoint.manifest.identity,
            serial=checkpoint.serial,
        )
        try:
            claims.take(self._destination, request, claims.ENDED, self._keep_alive)
        except claims.RefusedError as error:
            if _needs_claim(checkpoint, claims.read_claims(self._destination)):  # else the restarted job took it
                _reject(checkpoint, REFUSED, str(error))
            return False
        return True


def _needs_claim(checkpoint: LocalCheckpoint, found: list[claims.Claim]) -> bool:
    """A checkpoint older than the claim in force needs no claim: it sorts before all of that job's checkpoints."""
    readable = [claim for claim in found if claim.identity]
    if not readable:
        return True
    return readable[-1].job.token != lineage.job_of(checkpoint.manifest) and readable[-1].serial < checkpoint.serial


def _patience_seconds(checkpoint: LocalCheckpoint, found: list[claims.Claim]) -> float:
    """How long a checkpoint may seem to belong to another run before it is rejected."""
    if checkpoint.node:
        return _CACHE_SECONDS
    return 0 if claims.identity_of(found) else _RECREATE_SECONDS


def _reject(checkpoint: LocalCheckpoint, mark: str, reason: str) -> None:
    checkpoint.mark(mark)
    checkpoint.mark(FAILED, reason)
