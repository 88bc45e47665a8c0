"""Makes the self-test's folders, and removes them and its checkpoint agent however it ends."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from iostall.bench.ranks.cleanup import CleanupProcess
from iostall.bench.ranks.placement import Placement
from iostall.errors import IostallError
from iostall.pacing.agent_client import state_folder
from iostall.selftest.cluster import Cluster, interface_with, node_id
from iostall.selftest.ranks import Ranks
from iostall.system.channel import Message, StoppedError
from iostall.system.children import warn
from iostall.system.deadline import call_in_child

_MOUNT_SECONDS = 10.0


@contextlib.contextmanager
def scratch_folders(
    directory: Path | None, ranks: Ranks, placement: Placement, cleanup: CleanupProcess
) -> Iterator[Cluster]:
    name = ranks.from_first(f"iostall-selftest-{os.urandom(6).hex()}")
    # Prefer /var/tmp, since /tmp is often in memory.
    local = Path("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()) / name
    cluster = _find_cluster(ranks, placement, local)
    os.environ["IOSTALL_AGENT"] = name  # never the agent of the user's jobs
    if directory:  # registered first, so that it is removed last: it may hang
        cluster.mounted = directory / name
        cleanup.will_remove(str(cluster.mounted))
    try:
        cleanup.will_remove(str(local))
        local.mkdir(0o700, exist_ok=True)
        if agent_folder := state_folder():
            cleanup.will_remove(str(agent_folder))
        if cluster.mounted:
            cluster.is_mount_shared = _make_in_mount(cluster.mounted, ranks)
        yield cluster
        _kill_background_processes(name)
        ranks.from_first()  # no agent on any node may write to DIR after this
    finally:
        _kill_background_processes(name)
        _sweep(cleanup, cluster)


def _find_cluster(ranks: Ranks, placement: Placement, local: Path) -> Cluster:
    members = ranks.combine({"node": node_id(), "addresses": ranks.own_addresses()}, list)
    nodes = [member["node"] for member in members]
    node_of = [nodes.index(node) for node in nodes]
    if len(set(nodes)) == 1:
        return Cluster(ranks.rank, node_of, "127.0.0.1", "lo", local)
    neighbours = [member for member in members if member["node"] == nodes[ranks.rank]]
    interface = interface_with([address for member in neighbours for address in member["addresses"]])
    return Cluster(ranks.rank, node_of, placement.address, interface, local)


def _make_in_mount(folder: Path, ranks: Ranks) -> bool:
    """Whether every rank sees the folder that rank 0 made. A mount that hangs is left for its checks to report."""

    def make() -> Message:
        if not folder.parent.is_dir():
            return {"problem": f"{folder.parent} is not a folder"}
        existed = folder.exists()
        try:
            folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            return {"problem": f"cannot write in {folder.parent}: {error.strerror}"}
        return {"existed": existed}

    def attempt() -> Message:
        with contextlib.suppress(StoppedError):
            return call_in_child(make, folder.parent, _MOUNT_SECONDS)
        return {}

    first = ranks.from_first(attempt() if ranks.rank == 0 else None)
    answers = ranks.combine(attempt() if ranks.rank and first else first, list)
    for rank, answer in enumerate(answers):
        if "problem" in answer:
            raise IostallError(f"rank {rank}: {answer['problem']}" if rank else answer["problem"])
    return all(answer.get("existed", True) for answer in answers[1:])


def _kill_background_processes(name: str) -> None:
    """Kills the agent and the like. They leave their check's session, but inherit this run's random agent name."""
    variable = f"IOSTALL_AGENT={name}".encode()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if variable in path.read_bytes().split(b"\0"):
                os.kill(int(path.parent.name), signal.SIGKILL)


def _sweep(cleanup: CleanupProcess, cluster: Cluster) -> None:
    cleanup.sweep()
    try:
        if not cleanup.has_swept(_MOUNT_SECONDS):
            warn(f"{cluster.mounted or cluster.local} is still being removed, which goes on in the background")
    except IostallError as error:
        warn(f"a scratch folder could not be removed: {error}")
