"""What the journals of a job's nodes say when taken together. It does no I/O.

A journal is a file of JSON records, each with an ``op`` and a ``time_ns``. These change the folder:

    file      path, blob, is_checkpoint     a file gets new content; ``beside`` names older ones that may belong to it
    folder    path, mode
    link      path, target
    remove    path                          with all that is below it
    direct    path, reason                  a checkpoint was written directly, so older ones may be removed

Each also names its ``save``, its ``writer``, and perhaps the framework's ``call``. Writers further record:

    content   blob, size_bytes, mtime_ns, mode     the blob is complete
    begin     id, path                      a call or a write has begun, and the save cannot be whole;
                                            with ``may_be_log``, it can if its writer dies long after
    leave     id, has_failed, has_barrier   all changes of a call or write that has failed are void
    end       how                           the writer has done its part of the save
    want      blob                          a writer waits for that blob, or with null for all changes so far
    forget    changes, folders              these changes were carried out by the writer, or are never to be

Writers and agents take turns at changing the folder with ``hold`` and ``release``. Agents and `run` record:

    died      writer
    over      is_ok                         the node's job has ended
    drop      save, writers                 the save will never be whole
    choose    last                          all nodes are to flush the changes up to that one
    publish   id, counts, saves, folders    the changes within the first ``counts`` bytes of each journal are durable
    stale     reason                        shared storage has moved on, so nothing more is published
    finish                                  the node needs the workspace no longer

The journals of different nodes may be read in any order, with the same result.
"""

from __future__ import annotations

from typing import Any

from .overlay import DIRECT, FILE, FOLDER, LINK, REMOVE, Overlay, Record, overlay_of

# How a writer's part of a save ends.
STEP = "step"  # training has gone on
NEXT = "next"  # a process that does not train has begun another save
EXIT = "exit"  # the process has chosen to end
RETURN = "return"  # Python has ended, at the end of the script or by a SystemExit from anywhere
CRASH = "crash"  # an exception or a signal has ended the process, perhaps between two files

LOG_SECONDS = 5.0  # a text file beside a checkpoint that stays open for longer is not a part of it


class Participation:
    """One writer's part of one save."""

    def __init__(self) -> None:
        self.open: dict[str, Record] = {}  # the calls and writes that it has begun and not left
        self.end: str | None = None
        self.has_failed = False
        self.has_called = False  # it has completed a framework's call
        self.has_barrier = False  # that call returns only when all ranks have written
        self.left_ns = 0  # when it left its last call
        self.rank = 0
        self.ranks = 1
        self.last_ns = 0


class Ledger:
    def __init__(self, node: str) -> None:
        self.node = node
        self.contents: dict[str, Record] = {}
        self.saves: dict[str, dict[str, Participation]] = {}
        self.dead: set[str] = set()
        self.holders: set[str] = set()
        self.wanted: set[str] = set()
        self.wanted_until_ns = 0
        self.over: dict[str, Record] = {}
        self.finished: set[str] = set()
        self.chosen: Record | None = None
        self.publications: dict[str, Record] = {}
        self.acknowledged: set[str] = set()  # the publications that this node's own journal holds
        self.retired: set[str] = set()  # the blobs of changes that are done with
        self.keeps_retired = False  # set by the agent, which removes those blobs
        self.changed_folders: set[str] = set()  # on shared storage, since the journal last revalidated them
        self.arrivals = 0  # how often recorded changes have been carried out on shared storage
        self.latest_ns = 0
        self.written_ns = 0  # of the job's last record
        self.lost_ns = 0  # of the last save that failed or was dropped
        self.direct_ns = 0  # of the last change that the job made on shared storage itself
        self._changes: list[Record] = []
        self._last_ns: dict[str, int] = {}
        self._published: dict[str, int] = {}
        self._forgotten: set[str] = set()
        self._failed_at: dict[str, int] = {}
        self._dropped: set[tuple[str, str]] = set()
        self._background: dict[tuple[str, str], Record] = {}
        self._pending: list[Record] | None = None
        self._overlay: Overlay | None = None

    def add(self, node: str, position: int, record: Record) -> None:
        """``position`` is the record's place in its journal. Times are made to rise within each journal."""
        time_ns = max(record["time_ns"], self._last_ns.get(node, 0) + 1)
        self._last_ns[node] = time_ns
        self.latest_ns = max(self.latest_ns, time_ns)
        record.update(node=node, position=position, time_ns=time_ns)
        op = record["op"]
        if op in (FILE, FOLDER, LINK, REMOVE, DIRECT):
            self._changes.append(record)
            self._participation(record)
        elif handler := getattr(self, f"_on_{op}", None):
            handler(record)
        self._pending = None
        self._overlay = None

    def pending(self) -> list[Record]:
        """The changes that the job sees and shared storage lacks, oldest first."""
        pending = self._pending
        if pending is None:
            kept = []
            for change in self._changes:
                if change["position"] >= self._published.get(change["node"], 0) and (
                    id_of(change) not in self._forgotten
                ):
                    kept.append(change)
                elif "blob" in change:
                    self.retired.add(change["blob"])
            self._changes = kept
            pending = sorted(filter(self._is_valid, kept), key=lambda change: (change["time_ns"], change["node"]))
            self._pending = pending
        return pending

    def void(self) -> list[Record]:
        """The changes of the saves that failed or were dropped since the last that became durable."""
        self.pending()
        return [change for change in self._changes if not self._is_valid(change)]

    def overlay(self) -> Overlay:
        overlay = self._overlay
        if overlay is None:
            overlay = overlay_of(self.pending())
            self._overlay = overlay
        return overlay

    def background_calls(self) -> list[Record]:
        """The ``begin`` records of this node's calls that save to a path in another thread or process."""
        return [call for call in list(self._background.values()) if call["writer"] not in self.dead]

    def remove_node(self, node: str) -> None:
        """For a journal that has been removed, which happens only when all its changes are done with."""
        self._on_publish({"id": "", "counts": {node: 2**63}})
        self._pending = None
        self._overlay = None

    def _is_valid(self, change: Record) -> bool:
        if (change["save"], change["writer"]) in self._dropped or change.get("blob") in self._failed_at:
            return False
        # A process that was started after a failure may come to use the same name for a call.
        return self._failed_at.get(change.get("call") or "", 0) < started_ns(change["writer"])

    def _participation(self, record: Record) -> Participation:
        participation = self.saves.setdefault(record["save"], {}).setdefault(record["writer"], Participation())
        participation.rank = record.get("rank", participation.rank)
        participation.ranks = record.get("ranks", participation.ranks)
        participation.last_ns = record["time_ns"]
        self.written_ns = max(self.written_ns, record["time_ns"])
        return participation

    def _on_content(self, record: Record) -> None:
        if record["time_ns"] > self.contents.get(record["blob"], {"time_ns": 0})["time_ns"]:
            self.contents[record["blob"]] = record

    def _on_begin(self, record: Record) -> None:
        self._participation(record).open[record["id"]] = record
        if record.get("path") is not None and record["node"] == self.node:
            self._background[record["writer"], record["id"]] = record

    def _on_leave(self, record: Record) -> None:
        participation = self._participation(record)
        participation.open.pop(record["id"], None)
        self._background.pop((record["writer"], record["id"]), None)
        if record["has_failed"]:
            participation.has_failed = True
            self._failed_at[record["id"]] = max(record["time_ns"], self._failed_at.get(record["id"], 0))
            self.lost_ns = max(self.lost_ns, record["time_ns"])
        elif "has_barrier" in record:
            participation.has_called = True
            participation.left_ns = record["time_ns"]
            participation.has_barrier |= record["has_barrier"]

    def _on_end(self, record: Record) -> None:
        self._participation(record).end = record["how"]

    def _on_want(self, record: Record) -> None:
        if record["blob"]:
            self.wanted.add(record["blob"])
        else:
            self.wanted_until_ns = max(self.wanted_until_ns, record["time_ns"])

    def _on_forget(self, record: Record) -> None:
        self.arrivals += 1
        self._forgotten.update(record["changes"])
        self.changed_folders.update(record.get("folders", ()))
        self.direct_ns = max(self.direct_ns, record["time_ns"])

    def _on_hold(self, record: Record) -> None:
        self.holders.add(record["writer"])

    def _on_release(self, record: Record) -> None:
        self.holders.discard(record["writer"])

    def _on_died(self, record: Record) -> None:
        self.dead.add(record["writer"])
        for writers in self.saves.values():
            part = writers.get(record["writer"])
            for name, begun in list(part.open.items()) if part else ():
                if part and begun.get("may_be_log") and record["time_ns"] - begun["time_ns"] > LOG_SECONDS * 1e9:
                    del part.open[name]
                    self._failed_at[name] = record["time_ns"]
        self.holders.discard(record["writer"])

    def _on_over(self, record: Record) -> None:
        self.over.setdefault(record["node"], record)

    def _on_drop(self, record: Record) -> None:
        self._dropped.update((record["save"], writer) for writer in record["writers"])
        self.lost_ns = max(self.lost_ns, record["time_ns"])

    def _on_choose(self, record: Record) -> None:
        if not self.chosen or (record["time_ns"], record["node"]) > (self.chosen["time_ns"], self.chosen["node"]):
            self.chosen = record

    def _on_publish(self, record: dict[str, Any]) -> None:
        self.arrivals += 1
        self.changed_folders.update(record.get("folders", ()))
        for node, count in record["counts"].items():
            self._published[node] = max(count, self._published.get(node, 0))
        if record["id"]:
            if self.publications and record["id"] not in self.publications:
                self._prune(next(reversed(self.publications.values()))["saved_ns"])
            self.publications.setdefault(record["id"], record)
            if record["node"] == self.node:
                self.acknowledged.add(record["id"])

    def _prune(self, before_ns: int) -> None:
        """Forgets old saves and blobs, so that a long job's memory does not grow."""
        needed = {change.get("blob") for change in self._changes} | {change["save"] for change in self._changes}
        self.contents = {
            blob: content for blob, content in self.contents.items() if blob in needed or content["time_ns"] > before_ns
        }
        self.saves = {
            save: writers
            for save, writers in self.saves.items()
            if save in needed or any(part.open or part.last_ns > before_ns for part in writers.values())
        }
        if not self.keeps_retired:
            self.retired.clear()

    def _on_finish(self, record: Record) -> None:
        self.finished.add(record["node"])

    def participants(self, save: str) -> dict[str, Participation]:
        """The writers of a save. One `run` may hold several jobs in turn, whose saves have the same names."""
        writers = self.saves.get(save, {})
        writers = {writer: part for writer, part in writers.items() if (save, writer) not in self._dropped}
        last_start_ns = max(map(started_ns, writers), default=0)
        return {
            writer: part
            for writer, part in writers.items()
            if part.last_ns >= last_start_ns or not (part.end or writer in self.dead)
        }


def id_of(change: Record) -> str:
    return f"{change['node']}:{change['position']}"


def writer_name(node: str, pid: int, start_ns: int) -> str:
    return f"{node}-{pid}-{start_ns}"


def started_ns(writer: str) -> int:
    return int(writer.rpartition("-")[2])


def save_name(attempt: str, step: int, number: int) -> str:
    """Ranks step together, so they give their parts of one save the same name. ``number`` counts within a step."""
    return f"{attempt}.{step}.{number}"


def step_of(save: str) -> int:
    return int(save.split(".")[-2])
