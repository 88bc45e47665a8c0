"""Moves one queue's checkpoints to shared storage. Any call here may hang, and any may be repeated after a crash.

Nodes never talk to each other. Node 0 starts a flush by creating the checkpoint's folder. The other nodes find that
folder, copy their shares and leave marker files, and node 0 then commits. So all nodes flush the same step, even if
each would have skipped different ones on its own.
"""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from iostall.checkpoint.agent.copying import copy_files
from iostall.checkpoint.agent.object_pushing import ObjectPush
from iostall.checkpoint.agent.pushing import Push
from iostall.checkpoint.agent.run_guard import RunGuard
from iostall.checkpoint.agent.throttle import NotMyTurnError, Throttle, Transfer, Turn
from iostall.checkpoint.store import lineage, shared
from iostall.checkpoint.store.local import FAILED, FLUSH, READY, SKIPPED, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import FOLDER, MANIFEST, METADATA, Entry, Manifest, serial_of
from iostall.errors import DamageError
from iostall.pacing.agent_protocol import FlushRecord
from iostall.pacing.limits import DestinationLimits
from iostall.pacing.policy import Fingerprint
from iostall.storage.backend import Backend
from iostall.storage.files import FileBackend
from iostall.storage.locations import backend_at
from iostall.units import plural

if TYPE_CHECKING:
    from iostall.storage.s3.backend import S3Backend

_ORPHAN_SECONDS = 3600.0


@dataclass
class Progress:
    """The state of a flush, which other threads read to report on it."""

    activity: str = "idle"
    throttle: Throttle | None = None
    last_throttle: Throttle | None = None
    file_copied_at: float = 0.0  # when a file last arrived
    advanced_at: float = field(default_factory=time.monotonic)  # when anything last moved, here or on another node


class Flusher:
    def __init__(
        self,
        store: LocalStore,
        limits: DestinationLimits,
        *,
        is_urgent: Callable[[], bool],
        keep_alive: Callable[[], None],
        on_flushed: Callable[[FlushRecord], None],
    ) -> None:
        self._store = store
        self._limits = limits
        self._destination = backend_at(limits.destination, limits.settings.aws)
        self._is_urgent = is_urgent
        self._keep_alive = keep_alive
        self._on_flushed = on_flushed
        self._guard = RunGuard(store, self._destination, self._note_progress)
        self.progress = Progress()
        self._examined: set[str] = set()
        self._others_progress = 0
        self._overtaken_since: dict[str, float] = {}

    def has_work(self, pending: list[LocalCheckpoint]) -> bool:
        return bool(pending or self._store.removals())

    def work(self, pending: list[LocalCheckpoint]) -> bool:
        """Makes one pass over the queue. Returns False if all that is left waits for other nodes."""
        mount, exists = self._destination.locate(self._store.mount)
        if exists:
            self._store.remember_mount(mount)
        names = shared.names_in(self._destination) if exists else []
        for checkpoint in pending:
            try:
                if checkpoint.manifest.kind == FOLDER:
                    self._push(checkpoint)
                    return True
                if self._is_superseded(checkpoint, names):
                    checkpoint.mark(SKIPPED)
                elif checkpoint.name in names or self._may_begin(checkpoint, pending, names if exists else None):
                    if self._advance(checkpoint, names):
                        return True
                    if self._store.durable_serial() > checkpoint.serial:
                        self._give_up_if_orphaned(checkpoint)
                    elif checkpoint.manifest.run == pending[-1].manifest.run:  # an earlier run's nodes may be gone
                        return False
            except DamageError as error:
                self._destination.locate(self._store.mount)  # raises if files are missing only because the mount is
                self._give_up(checkpoint, str(error))
                return True
            except FileNotFoundError:
                if checkpoint.has(MANIFEST):
                    raise
        if pending:
            self.progress.activity = "waiting for the first node to begin"
            self._report_lost_shares(pending[-1], names)
        self._apply_removals(exists)
        return False

    def _apply_removals(self, destination_exists: bool) -> None:
        """Carries out the removals that a framework has asked for, if the job that asked still holds the claim."""
        for path, request in self._store.removals().items():
            if destination_exists and ("job" not in request or self._guard.claim_serial(request["job"]) is not None):
                shared.remove_labelled(self._destination, request["label"], request["after"] + 1)
            path.unlink()

    def _give_up_if_orphaned(self, checkpoint: LocalCheckpoint) -> None:
        """For a pinned checkpoint of an earlier run, which the present run has overtaken."""
        since = self._overtaken_since.setdefault(checkpoint.name, time.monotonic())
        if time.monotonic() - since > _ORPHAN_SECONDS:
            raise DamageError("some of its nodes never flushed their share")

    def _is_superseded(self, checkpoint: LocalCheckpoint, names: list[str]) -> bool:
        manifest = checkpoint.manifest
        overtaken = self._store.durable_serial() > checkpoint.serial
        if not manifest.pinned:
            has_newer = bool(names) and serial_of(names[-1]) > checkpoint.serial
            return overtaken or (checkpoint.name not in names and has_newer and checkpoint.claimed_for == FLUSH)
        if not overtaken:
            return False
        # Node 0 flushes pinned checkpoints in order, so one that it has passed over was never whole.
        if checkpoint.node == 0:
            return not checkpoint.has(READY)
        return checkpoint.name not in names

    def _may_begin(self, checkpoint: LocalCheckpoint, pending: list[LocalCheckpoint], names: list[str] | None) -> bool:
        """Node 0 flushes every pinned checkpoint and the newest unpinned one. This claims the one that it chooses."""
        if not self._guard.admits(checkpoint, names):
            return False
        if checkpoint.claimed_for == FLUSH:
            return True
        ready = [candidate for candidate in pending if candidate.node == 0 and candidate.has(READY)]
        if checkpoint in ready and (checkpoint.manifest.pinned or checkpoint is ready[-1]):
            return checkpoint.claim(FLUSH)
        return False

    def _advance(self, checkpoint: LocalCheckpoint, names: list[str]) -> bool:
        """Takes a flush as far as this node can. Returns False if it must wait for other nodes."""
        manifest = checkpoint.manifest
        node = checkpoint.node
        folder = self._folder(checkpoint)
        found = set(shared.listing(folder)) if checkpoint.name in names else set()
        if node and not folder.has_real_folders and not found & {shared.INTENT, MANIFEST}:
            return self._withdraw(checkpoint, found, names)
        if METADATA not in found:
            if node == 0 and shared.INTENT not in found:
                self._retain(manifest, None)
                folder.make_folder()
                folder.write_bytes(shared.INTENT, manifest.encode())
            failure = next((marker for marker in found if marker.startswith(shared.FAILED)), None)
            if failure:
                checkpoint.mark(FAILED, folder.read(failure).decode(errors="replace"))
                return True
            waited_for = [writer for writer in _writers(manifest) if f"{shared.DONE}{writer}" not in found]
            if node in waited_for and self._copy_share(checkpoint, found, len(waited_for)):
                return True
            if waited_for or node:
                activity = f"step {manifest.step} waits for {plural(len(waited_for) or 1, 'node')}"
                self._watch_others(folder, found, activity)
                return False
            if not self._guard.may_commit(checkpoint):
                self._give_up(checkpoint, str(checkpoint.failure))
                return True
            self._commit(checkpoint, folder)
        if node == 0:
            _withdraw_unless_intact(manifest, folder)  # a removal may have lacked the room or right to stop the commit
            self._publish(manifest, folder)
        elif shared.INTENT in found:  # node 0 removes it once everything is synced
            return False
        else:
            if f"{shared.DONE}{node}" in found:  # a request whose answer was lost has been repeated after the commit
                folder.delete(f"{shared.DONE}{node}")
            self._destination.list()  # so that the job's own look-ups on this node find the new pointer and label
        self._store.mark_durable(checkpoint)
        return True

    def _withdraw(self, checkpoint: LocalCheckpoint, found: set[str], names: list[str]) -> bool:
        """For a flush that node 0 has yet to begin, or has removed. Nobody else would find what was copied since."""
        folder = self._folder(checkpoint)
        marker = f"{shared.DONE}{checkpoint.node}"
        if marker in found:
            folder.delete(marker)
        folder.delete_all(found & checkpoint.manifest.share_of(checkpoint.node).keys())
        if checkpoint.manifest.pinned or not names or serial_of(names[-1]) <= checkpoint.serial:
            return False
        folder.abort_writes()
        checkpoint.mark(SKIPPED)
        return True

    def _copy_share(self, checkpoint: LocalCheckpoint, found: set[str], waited_for: int) -> bool:
        writers = _writers(checkpoint.manifest)
        node = checkpoint.node
        share = checkpoint.manifest.share_of(node)
        missing = {name: entry for name, entry in share.items() if name not in found and name != METADATA}
        turn = Turn(writers=len(writers), place=writers.index(node), finished=len(writers) - waited_for)
        is_done = self._copy(checkpoint, self._folder(checkpoint), missing, turn)
        if is_done:
            self._folder(checkpoint).write_bytes(f"{shared.DONE}{node}", b"")
        return is_done

    def _commit(self, checkpoint: LocalCheckpoint, folder: Backend) -> None:
        self._check_sizes(checkpoint, folder)
        folder.abort_writes()  # now, since nobody may come back to a complete checkpoint whose node is lost
        folder.write_once(MANIFEST, checkpoint.manifest.encode())
        metadata = (checkpoint.data / METADATA).read_bytes()
        checkpoint.manifest.check(METADATA, metadata, checkpoint.data)
        folder.write_in_two_steps(METADATA, metadata, lambda: _withdraw_unless_intact(checkpoint.manifest, folder))

    def _publish(self, manifest: Manifest, folder: Backend) -> None:
        folder.sync_folder()
        self._destination.sync_folder()
        shared.publish(self._destination, manifest)
        shared.remove_temporaries(folder)
        with contextlib.suppress(PermissionError):
            self._retain(manifest, manifest.keep)

    def _retain(self, manifest: Manifest, keep: int | None) -> None:
        claim_serial = self._guard.claim_serial(lineage.job_of(manifest))
        if claim_serial is not None:
            shared.retain(self._destination, manifest, keep, claim_serial)

    def _push(self, checkpoint: LocalCheckpoint) -> None:
        def copy(folder: Backend, files: dict[str, Entry]) -> None:
            self._copy(checkpoint, folder, files, Turn())

        self._destination.make_root()
        self._store.remember_mount(self._destination.locate(self._store.mount)[0])
        self._pusher(checkpoint).flush(copy)
        self._store.mark_durable(checkpoint)
        checkpoint.drop_data()

    def _pusher(self, checkpoint: LocalCheckpoint) -> Push | ObjectPush:
        if isinstance(self._destination, FileBackend):
            return Push(checkpoint, self._destination)
        return ObjectPush(checkpoint, cast("S3Backend", self._destination))

    def _copy(self, checkpoint: LocalCheckpoint, folder: Backend, files: dict[str, Entry], turn: Turn) -> bool:
        if not (self._limits.coordinator or turn.has_come(self._limits, self._is_urgent())):
            return False
        self._limits.inspect(_fingerprint(checkpoint.manifest), folder.server())
        size_bytes = sum(entry.size_bytes for entry in files.values())
        transfer = Transfer(checkpoint.name, checkpoint.saved_unix_seconds, size_bytes, turn)
        throttle = Throttle(self._limits, transfer, self._is_urgent)
        start_ns = time.monotonic_ns()
        self.progress.throttle = throttle
        self.progress.activity = f"flushing step {checkpoint.manifest.step}"
        try:
            copy_files(checkpoint.data, files, folder, throttle, self._note_progress, self._note_file_copied)
            for parent in shared.folders_above(files):
                folder.sync_folder(parent)
        except NotMyTurnError:
            return False
        finally:
            self.progress.throttle = None
            self.progress.last_throttle = throttle
            throttle.release()
        record = FlushRecord(
            step=checkpoint.manifest.step,
            bytes=size_bytes,
            start_ns=start_ns,
            seconds=(time.monotonic_ns() - start_ns) / 1e9,
            seconds_by_mode=throttle.seconds_by_mode,
            governor=self._limits.governor.state,
        )
        self._on_flushed(record)
        return True

    def _note_progress(self) -> None:
        self._keep_alive()
        self.progress.advanced_at = time.monotonic()

    def _note_file_copied(self) -> None:
        self.progress.file_copied_at = time.monotonic()

    def _watch_others(self, folder: Backend, found: set[str], activity: str) -> None:
        """Counts a change in the folder's files as progress."""
        others_progress = len(found)
        if self._is_urgent():  # whoever waits for the flush must know whether the other nodes still advance
            others_progress += folder.unfinished_bytes(found)
        if others_progress != self._others_progress:
            self._note_progress()
        self.progress.activity = activity
        self._others_progress = others_progress

    def _check_sizes(self, checkpoint: LocalCheckpoint, folder: Backend) -> None:
        files = {name: entry for name, entry in checkpoint.manifest.files.items() if name != METADATA}
        with ThreadPoolExecutor(folder.files_at_once) as pool:
            for (name, entry), found in zip(files.items(), pool.map(folder.find, files), strict=True):
                self._keep_alive()
                if found is None or found.size_bytes != entry.size_bytes:
                    raise DamageError(f"{folder.describe(name)} was flushed, but is missing or has the wrong size")

    def _give_up(self, checkpoint: LocalCheckpoint, reason: str) -> None:
        folder = self._folder(checkpoint)
        if checkpoint.manifest.kind == FOLDER:
            self._pusher(checkpoint).discard()
        elif folder.exists():
            folder.abort_writes()
            folder.write_bytes(f"{shared.FAILED}{checkpoint.node}", os.fsencode(reason))
        with contextlib.suppress(FileNotFoundError):
            checkpoint.mark(FAILED, reason)

    def _report_lost_shares(self, newest: LocalCheckpoint, names: list[str]) -> None:
        """Marks as failed the flushes whose share has vanished from this disk, or node 0 would wait for ever."""
        for name in set(names) - self._examined:
            folder = self._destination.under(name)
            if newest.node and self._store.durable_serial() < serial_of(name) < newest.serial:
                manifest = shared.manifest_in(folder)
                if manifest and manifest.run == newest.manifest.run and manifest.share_of(newest.node):
                    if not {METADATA, f"{shared.DONE}{newest.node}"} & set(folder.list()):
                        folder.write_bytes(f"{shared.FAILED}{newest.node}", b"a node has lost its local copy")
                    self._examined.add(name)

    def _folder(self, checkpoint: LocalCheckpoint) -> Backend:
        return self._destination.under(checkpoint.name)


def _withdraw_unless_intact(manifest: Manifest, folder: Backend) -> None:
    if not shared.is_intact(folder, manifest):
        folder.delete(METADATA)
        raise DamageError(f"{folder} was removed while it was being committed")


def _fingerprint(manifest: Manifest) -> Fingerprint:
    bytes_per_node = sum(entry.size_bytes for entry in manifest.files.values()) // manifest.nodes
    if manifest.kind == FOLDER or manifest.label:  # one node saves it, whatever the job's size
        return Fingerprint(checkpoint_bytes_per_node=bytes_per_node)
    return Fingerprint(nodes=manifest.nodes, ranks=len(manifest.ranks), checkpoint_bytes_per_node=bytes_per_node)


def _writers(manifest: Manifest) -> list[int]:
    return sorted({entry.node for entry in manifest.files.values()})
