"""The saves that one `iostall run --checkpoints` has taken over for one folder, as that command sees them.

Nothing here touches shared storage while the job runs.
"""

import contextlib
import itertools
import json
import os
import shutil
import stat
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iostall.checkpoint.redirect import outcomes
from iostall.checkpoint.redirect.journal import Journal, decode
from iostall.checkpoint.redirect.names import OWN_PREFIX, name_of, parent_of, without_numbers
from iostall.checkpoint.redirect.overlay import DIRECT, FILE, Record, overlay_of
from iostall.checkpoint.redirect.places import FINISHED, PLACES, REPORTED, RUN, Places, boot_id
from iostall.checkpoint.store import digest
from iostall.checkpoint.store.agent_session import AgentSession
from iostall.checkpoint.store.local import LocalStore
from iostall.errors import CheckpointError, IostallError
from iostall.formats import mountinfo
from iostall.pacing.settings import Settings, settings_for
from iostall.storage.attributes import remove_tree
from iostall.storage.locations import folder_path
from iostall.storage.s3.url import SCHEME
from iostall.system.children import say, warn
from iostall.system.durable import write_atomically
from iostall.system.procfs import KernelFile
from iostall.units import format_duration

KEEP_SECONDS = 7 * 86400.0  # for whole checkpoints that could not be flushed
_RESERVE_BYTES = 256 << 10
_LOOK_SECONDS = 10.0
_CLOCK_NS = 2 * 10**9


def check_folders(given: Sequence[str], local: str) -> list[tuple[Settings, list[str]]]:
    """Each folder's settings for the agent, and the spellings by which the job may name it."""
    spellings: dict[str, list[str]] = {}
    for text in given:
        if text.startswith(SCHEME):
            raise IostallError(
                "--checkpoints must be a folder on a mounted file system; "
                "for S3, use `iostall checkpoint push` or iostall.Checkpointer"
            )
        path = folder_path(text, "--checkpoints")
        real = os.path.realpath(path)
        if os.path.lexists(real) and not os.path.isdir(real):
            raise IostallError(f"--checkpoints {text} is not a folder; name the one that holds the checkpoints")
        if Path(local).is_relative_to(real):
            raise IostallError(f"the local folder {local} lies inside {real}; name another with --checkpoints-local")
        spellings[real] = sorted({real, str(path), *spellings.get(real, ())})
    for inner, outer in itertools.permutations(spellings, 2):
        if Path(inner).is_relative_to(outer):
            raise IostallError(f"{inner} lies inside {outer}; give --checkpoints only one of them")
    mount = mountinfo.containing(mountinfo.parse(KernelFile("/proc/self/mountinfo").text()), local)
    if mount and mount.remote:
        raise IostallError(f"{local} is on {mount.fstype}; name this node's own disk with --checkpoints-local")
    return [(settings_for(real, None, None), names) for real, names in spellings.items()]


def workspace_prefix(folder: str) -> str:
    """Beside the folder, where no framework looks. Inside it only if nothing can be renamed into it from there."""
    parent, name = os.path.split(folder)
    # Accelerate sorts by the first number in a name.
    if os.path.ismount(folder) or (os.path.isdir(parent) and not os.access(parent, os.W_OK | os.X_OK)):
        return f"{folder}/{OWN_PREFIX}0-saves-"
    return f"{parent.rstrip('/')}/{OWN_PREFIX}0-{digest.of_bytes(os.fsencode(name))[:8]}-"


def _home(local: Path) -> Path:
    return local / f"iostall-saves-{os.geteuid()}"


def _is_private(home: Path) -> bool:
    found = home.lstat()
    return found.st_uid == os.geteuid() and stat.S_ISDIR(found.st_mode)


def _files_of(changes: list[Record]) -> list[str]:
    return sorted(key for key, entry in overlay_of(changes).items() if entry.kind == FILE)


def _remove_node_folder(folder: Path) -> None:
    """It is renamed first. An agent that saw its mark go would finish the job again, and leave a new mark."""
    with contextlib.suppress(OSError):
        folder = folder.rename(folder.with_name(f"{folder.name}-removed"))
    remove_tree(folder)


def earlier_saves(local: Path, settings: Settings) -> list["LocalSaves"]:
    """What earlier runs have left to flush to that folder, oldest first. Removes what is of no more use."""
    found = []
    with contextlib.suppress(OSError):
        paths = _home(local).glob("*/*/journal") if _is_private(_home(local)) else ()
        for journal in sorted(paths, key=os.path.getmtime):
            with contextlib.suppress(OSError, ValueError, TypeError):
                places = Places.read(str(journal.parent))
                if places.is_alive(RUN):
                    continue
                if places.has(REPORTED):
                    if time.time() > float((journal.parent / REPORTED).read_text() or 0):
                        _remove_node_folder(journal.parent.parent)
                elif places.folder == settings.destination:
                    found.append(LocalSaves(places, [], is_earlier=True))
    return found


class LocalSaves:
    def __init__(self, places: Places, spellings: list[str], *, is_earlier: bool = False) -> None:
        self._places = places
        self._spellings = spellings
        self._saves: list[Record] = []
        self._direct: dict[str, str] = {}
        self._seen: set[str] = set()
        self._stale_reason: str | None = None
        self._failure: str | None = None
        self._steps: deque[list[Any]] = deque(maxlen=1000)
        self._session: AgentSession | None = None
        self._urgency = contextlib.ExitStack()
        self._is_urgent = False
        self._has_dropped = False
        self._is_quiet = is_earlier
        self._journal = Journal(places, self._on_record)
        self._journal.refresh(peers=False)
        self._is_quiet = False
        if is_earlier and self._journal.ledger.pending() and not self._journal.is_fenced:
            Path(places.local, FINISHED).unlink(missing_ok=True)  # a process may have outlived its job

    @classmethod
    def create(cls, local: Path, settings: Settings, spellings: list[str]) -> "LocalSaves":
        home = _home(local)
        home.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(home):
            raise CheckpointError(f"{home} belongs to another user")
        node = os.urandom(6).hex()
        try:
            root = LocalStore.create(home / node, settings).root
            for name in ("files", "alive", "empty"):
                (root / name).mkdir()
            folder = settings.destination
            described = {
                "folder": folder,
                "node": node,
                "workspace_prefix": workspace_prefix(folder),
                "boot": boot_id(),
            }
            write_atomically(root / PLACES, json.dumps(described).encode())
            places = Places.read(str(root))
            places.show_alive(RUN)
            Path(places.journal).touch()
        except BaseException:
            remove_tree(home / node)
            raise
        saves = cls(places, spellings)
        saves._reserve_room()
        return saves

    @property
    def setting(self) -> Record:
        """What the job's hooks need. They read no file, so that they load even if the disk fails."""
        places = self._places
        described = {"folder": places.folder, "node": places.node, "workspace_prefix": places.workspace_prefix}
        return {"local": places.local, "spellings": self._spellings, "places": {**described, "boot": ""}}

    @property
    def is_finished(self) -> bool:
        return bool(self._failure) or not self._journal.nodes or self._places.has(FINISHED)

    @property
    def pending_bytes(self) -> int:
        ledger = self._journal.ledger
        return outcomes.size_of(ledger.overlay(), ledger.contents)

    @property
    def left_bytes(self) -> int:
        """The agent tells what is left of the save that it copies. Those behind it are still whole."""
        pending = outcomes.describe_saves(self._journal.ledger.pending(), self._journal.ledger.contents, "")
        left_bytes = self._session.status.get("left_bytes") if self._session else None
        sizes = [save["size_bytes"] for save in pending if save["outcome"] != outcomes.REPLACED]
        return sum(sizes) if left_bytes is None else left_bytes + sum(sizes[1:])

    @property
    def activity(self) -> str:
        status = self._session.status if self._session else {}
        return status.get("problem") or status.get("activity") or "starting the agent"

    def follow(self, steps: list[list[Any]], *, is_urgent: bool) -> None:
        """Reads the journal. The agent is started only once there is something in it."""
        self._steps += steps
        latest_ns = self._journal.ledger.latest_ns
        try:
            self._journal.refresh(peers=False)
        except OSError as error:
            self._failure = f"{self._places.local} cannot be read: {error.strerror}"
            return
        if not self._session and self._journal.nodes and not self.is_finished:
            self._session = AgentSession(LocalStore(Path(self._places.local)), self._take_steps)
        if self._session:
            self._reserve_room()
            if is_urgent and not self._is_urgent:
                self._is_urgent = True
                self._urgency.enter_context(self._session.urgent())
            if self._journal.ledger.latest_ns != latest_ns:
                self._session.nudge()

    def end_job(self, *, is_ok: bool) -> None:
        self.follow([], is_urgent=False)
        if self._journal.nodes:
            try:
                self._journal.append({"op": "over", "is_ok": is_ok}, post=False)
            except OSError as error:
                self._failure = f"{self._places.local} cannot be written: {error.strerror}"

    def obstacle(self, since: float, patience_seconds: float) -> str | None:
        """Why waiting any longer is of no use."""
        status = self._session.status if self._session else {}
        if status.get("is_lasting") and status["problem_seen"] > since:
            return status["problem"]
        waited_seconds = time.monotonic() - since
        if min(waited_seconds, status.get("stalled_seconds", waited_seconds)) > patience_seconds:
            return f"nothing has moved for {format_duration(patience_seconds)}: {self.activity}"
        return None

    def conclude(self, cause: str | None, *, gives_up: bool = False) -> list[str]:
        """Says what is not durable. With ``gives_up`` it never will be, so that a new job can use the folder."""
        places = self._places
        is_finished = self.is_finished and not self._failure
        with contextlib.suppress(OSError):
            self._journal.refresh(peers=False)
        if self._session:
            self._session.close()
        self._read_passed()
        ledger = self._journal.ledger
        is_settled = is_finished and not self._journal.is_fenced and not self._has_live_writers()
        pending = [] if is_settled else ledger.pending()
        if gives_up and not is_finished:
            places.fence()
        outcome = outcomes.STALE if self._stale_reason else outcomes.PENDING
        lost = [
            save for save in outcomes.describe_saves(pending, ledger.contents, outcome) if save["outcome"] == outcome
        ]
        others = _files_of(pending)
        if not self._stale_reason and (self._journal.is_fenced or self._failure):  # the job has copied what it could
            lost = self._not_on_shared_storage(lost)
            others = []
        self._saves += lost
        if lost or others:
            paths = self._name_saves(lost or [{"paths": others}])
            reason = self._stale_reason or self._failure or cause or "its flush was given up"
            problem = f"{paths} is not durable: {reason}. {self._where(pending, 'unflushed')}"
            if is_finished or gives_up:
                self._keep(KEEP_SECONDS)
            elif not self._failure:
                problem += "; `iostall checkpoint drain`, or the next `iostall run --checkpoints` here, flushes it"
            return [problem]
        if is_finished and _files_of(ledger.void()):
            return self._conclude_void()
        if (is_finished or gives_up or self._failure) and not self._has_live_writers():
            _remove_node_folder(Path(places.local).parent)
        return []

    def _conclude_void(self) -> list[str]:
        """Keeps the files that will never be flushed, and says where. A failure that the job saw is only a warning."""
        ledger = self._journal.ledger
        void = ledger.void()
        if any(change.get("is_checkpoint") for change in void):
            problem = "the last save is not whole, and is not flushed"
            is_dropped = bool(self._saves) and self._saves[-1]["outcome"] == outcomes.INCOMPLETE
        else:
            problem = f"{self._name_saves([{'paths': _files_of(void)}])} may not be whole, and is not flushed"
            is_dropped = self._has_dropped
        # A first save has none to be compared with, so it may be whole after all, and the only one.
        is_written = all(change["blob"] in ledger.contents for change in void if change["op"] == FILE)
        is_kept = is_dropped and is_written and not ledger.publications
        self._keep(KEEP_SECONDS if is_kept else 0)
        problem += f". {self._where(void, 'incomplete')} {'for a week' if is_kept else 'until the next run'}"
        if is_dropped:
            return [problem]
        warn(problem)
        return []

    def account(self) -> Record:
        """The fields of the recording's note."""
        saves = []
        for save in self._saves:
            paths = [self._places.path(key) for key in save["paths"]]
            times = {key: save.get(key) for key in ("step", "size_bytes", "saved_ns", "durable_ns")}
            saves.append({"path": paths, "status": save["outcome"], **times})
        direct = [{"path": self._places.path(key), "reason": reason} for key, reason in self._direct.items()]
        return {"path": self._places.folder, "saves": saves, "direct": direct}

    def _reserve_room(self) -> None:
        reserve = Path(self._places.reserve)
        with contextlib.suppress(OSError):
            if not reserve.exists() and shutil.disk_usage(reserve.parent).free > 2 * _RESERVE_BYTES:
                reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def _take_steps(self) -> list[list[Any]]:
        return [self._steps.popleft() for _ in range(len(self._steps))]

    def _on_record(self, record: Record) -> None:
        op = record["op"]
        if op == DIRECT:
            if record["reason"] not in self._direct.values() and not self._is_quiet:
                warn(f"{self._places.path(record['path'])} is written directly, because {record['reason']}")
            self._direct[record["path"]] = record["reason"]
        elif op == "stale":
            self._stale_reason = record["reason"]
        elif op == "drop":
            self._has_dropped = True
            self._saves += record["saves"]
            if record["saves"] and not self._is_quiet:
                warn(f"{self._name_saves(record['saves'])} is not flushed: {record['reason']}")
        elif op == "publish" and record["id"] not in self._seen:
            self._seen.add(record["id"])
            for save in record["saves"]:
                is_durable = save["outcome"] == outcomes.DURABLE
                self._saves.append({**save, "durable_ns": record["durable_ns"] if is_durable else None})
                if is_durable and not self._is_quiet:
                    seconds = max(0, record["durable_ns"] - save["saved_ns"]) / 1e9
                    say(f"durable after {format_duration(seconds)}: {self._name_saves([save])} (step {save['step']})")

    def _name_saves(self, saves: list[Record]) -> str:
        paths = [self._places.path(key) for save in saves for key in save["paths"]]
        if len(saves) == 1 and len(paths) > 3:  # as when a save overwrites the files of a folder
            return f"a save of {len(paths)} files in {os.path.commonpath(paths)}"
        return ", ".join(paths) if len(paths) <= 6 else f"{', '.join(paths[:5])} and {len(paths) - 5} more"

    def _read_passed(self) -> None:
        with contextlib.suppress(OSError):
            for record in filter(None, map(decode, Path(self._places.passed).read_bytes().splitlines())):
                self._direct.setdefault(record["path"], record["reason"])

    def _has_live_writers(self) -> bool:
        with contextlib.suppress(OSError):
            return any(self._places.is_alive(name) for name in os.listdir(f"{self._places.local}/alive") if name != RUN)
        return False

    def _keep(self, seconds: float) -> None:
        with contextlib.suppress(OSError):
            Path(self._places.local, REPORTED).write_text(str(time.time() + seconds))

    def _where(self, changes: list[Record], name: str) -> str:
        """Gives this node's files their own names, by hard links, and says where."""
        tree = Path(self._places.local, name)
        remove_tree(tree)
        for key, entry in overlay_of(changes).items():
            if entry.kind == FILE:
                with contextlib.suppress(OSError):
                    os.stat(self._places.local_blob(entry.change["blob"]))
                    (tree / key).parent.mkdir(parents=True, exist_ok=True)
                    os.link(self._places.local_blob(entry.change["blob"]), tree / key)
        if not tree.exists():
            return f"Its files on {os.uname().nodename} cannot be read"
        return f"This node's part lies in {tree} on {os.uname().nodename}"

    def _not_on_shared_storage(self, saves: list[Record]) -> list[Record]:
        """Leaves out the saves that are there, or are followed by a newer one. Storage that hangs has none."""
        arrived = []

        def look() -> None:
            for save in saves:
                key = save["paths"][0]
                with contextlib.suppress(OSError), os.scandir(self._places.path(parent_of(key))) as entries:
                    series = [
                        entry for entry in entries if without_numbers(entry.name) == without_numbers(name_of(key))
                    ]
                    if any(entry.stat().st_mtime_ns > save["saved_ns"] - _CLOCK_NS for entry in series):
                        arrived.append(save)

        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        thread.join(_LOOK_SECONDS)
        return [save for save in saves if save not in arrived]
