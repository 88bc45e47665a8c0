"""One process's state for one folder that `--checkpoints` names, and its way back to writing directly."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..redirect.journal import Journal
from ..redirect.ledger import CRASH, EXIT, STEP
from ..redirect.names import lies_in
from ..redirect.overlay import DIRECT, Record, checkpoint_files, top_of
from ..redirect.places import RUN, Places
from .lookups import Lookups
from .participant import Call, Participant, Process
from .view import Found, View
from .writing_through import write_through

_RESERVE_BYTES = 1 << 30
_RESERVE_SHARE = 0.05  # of a small disk
_MOST_PASSED = 20


class JournalError(Exception):
    """The journal cannot be read or written, or must not be used any more."""


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"iostall: warning: {text}\n".encode(errors="replace"))


class Folder:
    def __init__(self, places: Places, spellings: list[str], process: Process) -> None:
        self.places = places
        self.process = process
        self.spellings = spellings
        self.has_given_up = False
        self.passing_reason: str | None = None  # why the save that is under way must go directly
        self.made_directly: tuple[int, set[str]] = (0, set())  # a step, and the folders that were made in it
        self.checkpoint_series: set[str] = set()  # folders that have turned out to be checkpoints, numbers aside
        self.listed: set[str] = set()  # the folders whose earlier checkpoint files have been noted
        self._exists = False
        self._passed: set[str] = set()
        self._direct_until_step = 0
        self.journal = Journal(places)
        self.lookups = Lookups(self.journal, process)
        self.view = View(self.journal, spellings, self.lookups)
        self.after_fork()

    def after_fork(self) -> None:
        self.journal.renew_lock()
        self.participant = Participant(self.journal, self.process, self.append)
        self.open_blobs: list[Any] = []  # each OpenBlob enters itself
        self.writes_under_way = 0

    def refresh(self, *, peers: bool = True) -> None:
        """Within a framework's call, the other nodes are asked only once."""
        if call := self.process.call:
            peers = peers and self.places.folder not in call.has_seen_peers
            if peers:
                call.has_seen_peers.add(self.places.folder)
        self.read_journals(peers=peers)
        for blob in list(self.open_blobs):
            blob.finish_if_closed()

    def read_journals(self, *, peers: bool = True) -> None:
        with self.journal_errors():
            self.journal.refresh(peers=peers)
        if self.journal.is_fenced:
            raise JournalError("another process has had to stop using the local disk")

    def append(self, *records: Record, post: bool = True) -> None:
        with self.journal_errors():
            self.journal.append(*records, post=post)

    @contextlib.contextmanager
    def journal_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:  # from a signal handler of the job
                raise
            raise JournalError(f"{error.filename or self.places.local}: {error.strerror}") from error

    def find_to_change(self, key: str, *, follow: bool = False, peers: bool = True) -> Found:
        self.refresh(peers=peers)
        found = self.view.find(key, follow=follow)
        if found.parent_error and self.journal.has_peers:  # another node may just have made the folder
            self.read_journals()
            found = self.view.find(key, follow=follow)
        return found

    def ticket(self, key: str, *, series: str | None = None) -> Record:
        with self.journal_errors():
            return self.participant.ticket(key, series=series)

    def record(self, op: str, key: str, ticket: Record, **fields: object) -> Record:
        self.participant.note_change(is_checkpoint=bool(fields.get("is_checkpoint")) or op == DIRECT)
        return {"op": op, "path": key, **fields, **ticket}

    def may_take_over(self) -> bool:
        """Whether the changes of this process can be held back. It raises if they never can again."""
        if self.passing_reason:
            return False
        if not self._exists:
            self._exists = os.path.isdir(self.places.folder)
        if not self.participant.save and not self.places.is_alive(RUN):
            raise JournalError("`iostall run` has ended")
        return self._exists and (self.process.has_group or self.journal.has_peers or not self.process.has_other_nodes)

    def direct_reason(self) -> str | None:
        """Why a file cannot go to the local disk now."""
        if self.passing_reason:
            return self.passing_reason
        if not self.may_take_over():
            if self._exists:
                return "ranks on several nodes need torch.distributed's process group"
            return "the folder does not exist"
        if self.is_disk_failing:
            return "the local disk is full or has failed"
        with self.journal_errors():
            disk = os.statvfs(self.places.files)
        if disk.f_bavail * disk.f_frsize < min(_RESERVE_BYTES, _RESERVE_SHARE * disk.f_blocks * disk.f_frsize):
            return "the local disk is full"
        return None

    @property
    def is_disk_failing(self) -> bool:
        return self.process.step < self._direct_until_step

    def note_disk_failure(self) -> None:
        """The rest of this save goes directly. The next tries the disk again."""
        if self.process.step:
            self._direct_until_step = self.process.step + 1

    def note_direct_save(self, key: str, reason: str) -> None:
        if self.may_take_over():
            self.append(self.record(DIRECT, key, self.ticket(key), reason=reason))
        else:
            self.note_passed(key, reason)

    def note_passed(self, key: str, reason: str) -> None:
        """For the summary. It is kept out of the journal, so that a job which only logs needs no agent."""
        if key not in self._passed and len(self._passed) < _MOST_PASSED:
            self._passed.add(key)
            with contextlib.suppress(OSError), open(self.places.passed, "a") as file:
                file.write(json.dumps({"path": key, "reason": reason}) + "\n")

    def show_to_reader(self, key: str) -> None:
        """Like ``make_direct``, for a program that may look at any time, and must not find half a checkpoint."""
        self.lookups.forget()
        if top_of(self.view.overlay, key) in self.view.overlay:
            self.make_direct(key)
            return
        ledger = self.journal.ledger
        is_training_thread = self.process.stepping_thread in (0, threading.get_ident()) and not self.process.call
        saves = set()
        for save in {change["save"] for change in ledger.pending()}:
            parts = ledger.participants(save).values()
            is_own = is_training_thread and save == self.participant.save
            if not any(part.open for part in parts) and (is_own or any(part.end for part in parts)):
                saves.add(save)
        if saves:
            self.make_direct(key, saves)

    def make_direct(self, key: str, saves: set[str] | None = None) -> None:
        """Brings shared storage up to date at and below a key, so that the job can use it directly."""
        self.lookups.forget()
        top = top_of(self.view.overlay, key)
        if saves is None:
            for blob in list(self.open_blobs):
                blob.share_if_temporary_in(top)
        overlay = self.view.overlay
        if any(lies_in(other, top) for other in overlay):
            with self.journal_errors():
                write_through(self.journal, self.participant.writer, top, saves=saves)
            gone = checkpoint_files(overlay).keys() - self.view.overlay.keys()
            written = sorted(top_of(overlay, other) for other in gone if lies_in(other, top))
            if written and not self.is_disk_failing:
                self.note_direct_save(written[-1], "the job needs it on shared storage at once")

    def begin_in_background(self, call: Call, key: str) -> None:
        """The folder is made now, as the save would make it. Else each rank's part could fall into another step."""
        if not self._exists:
            with contextlib.suppress(OSError):  # the save then meets the same error
                os.makedirs(self.places.folder, exist_ok=True)
        found = self.find_to_change(key, follow=True)
        if not found.outside and self.may_take_over():
            ticket = self.ticket(found.key, series=found.key)
            self.participant.begin_call(call, {**ticket, "call": None}, found.key)
            self.participant.note_change(is_checkpoint=True)

    def leave_call(self, call: Call, *, has_failed: bool) -> None:
        ticket = call.tickets.pop(self.places.folder, None)
        if not ticket:
            return
        for blob in list(self.open_blobs):
            if blob.ticket.get("call") == ticket["call"]:
                blob.release(has_failed=has_failed)
        self.append(
            {"op": "leave", "id": ticket["call"], "has_failed": has_failed, "has_barrier": call.has_barrier, **ticket}
        )

    def after_step(self) -> None:
        own = [blob for blob in self.open_blobs if blob.thread == self.process.stepping_thread or blob.is_log]
        for blob in own:  # a file that stays open is a log
            blob.release()
        is_writing = self.writes_under_way or any("call" not in blob.ticket for blob in self.open_blobs)
        if self.participant.is_due_at_step(bool(is_writing)):
            self.participant.end(STEP)

    def before_exit(self, how: str) -> None:
        """An exception or a signal may have cut the save short, unless the save was the job's answer to it."""
        if self.participant.is_emergency:
            how = EXIT
        for blob in list(self.open_blobs):
            blob.release(has_failed=how == CRASH)
        self.participant.end(how)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For work that the job has not asked for, and whose failure must not reach it."""
        try:
            yield
        except JournalError as error:
            self.give_up(str(error))

    def give_up(self, reason: str, *, is_quiet: bool = False) -> None:
        """Writes directly from now on. What is pending is saved if it can be read, and the agents are told to stop."""
        if self.has_given_up:
            return
        self.has_given_up = True
        if not is_quiet:
            warn(f"checkpoints go directly to {self.places.folder} from now on: {reason}")
        self.note_passed("", reason)
        if is_quiet and not self.places.token:  # all processes meet the same fault, before any has saved
            return
        with contextlib.suppress(OSError):
            self.journal.refresh(peers=True)
        self.places.fence()
        try:
            write_through(self.journal, f"{self.places.node}-{os.getpid()}-{time.time_ns()}", "", is_rescue=True)
        except OSError as error:
            warn(f"the latest checkpoints could not be copied to {self.places.folder}: {error}")
