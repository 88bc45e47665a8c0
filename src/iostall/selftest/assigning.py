"""Decides whether a check can run here, and which processes this rank starts for it."""

import os
from pathlib import Path

from iostall.selftest.catalogue import Check, Folder, Scope
from iostall.selftest.cluster import Cluster
from iostall.selftest.context import Context, Job
from iostall.units import format_ranges

_OWN_RANKS = 2  # without a launcher


def reason_to_skip(check: Check, cluster: Cluster) -> str | None:
    """For a job of all ranks, every rank gives a reason or none does."""
    if check.device and cluster.no_torch_reason:
        return cluster.no_torch_reason
    if check.device == "cuda":
        reason = _missing_gpus(check, cluster)
        if reason:
            return reason
    if check.scope == Scope.TWO_NODES and cluster.nodes < 2:
        return "needs two nodes, under torchrun or srun"
    if check.folder == Folder.MOUNT and not cluster.mounted:
        return "no DIR was given"
    if check.scope != Scope.ALONE and check.folder != Folder.LOCAL and not cluster.shared:
        return "needs a DIR that all nodes share"
    return None


def _missing_gpus(check: Check, cluster: Cluster) -> str | None:
    if cluster.no_gpu_reason:
        return cluster.no_gpu_reason
    if check.scope == Scope.ALONE:
        return None
    if cluster.ranks == 1 and check.scope == Scope.TWO_RANKS and len(cluster.visible_gpus) < 2:
        return "needs two GPUs, and there is one"
    if lacking := [rank for rank in range(cluster.ranks) if not _has_own_gpu(cluster, rank)]:
        return f"needs a GPU for each rank, and rank {format_ranges(lacking)} has none of its own"
    return None


def _has_own_gpu(cluster: Cluster, rank: int) -> bool:
    gpu = cluster.gpu_ids[rank]
    return gpu is not None and cluster.gpu_ids.index(gpu) == rank


def takes_part(check: Check, cluster: Cluster) -> bool:
    if check.scope != Scope.ALONE:
        return True
    if check.device == "cuda":
        return _has_own_gpu(cluster, cluster.rank)
    return cluster.local_rank == 0


def context_for(check: Check, cluster: Cluster, port: int) -> Context:
    """The check's jobs and folders on this rank. No folder is created yet, because DIR may hang."""
    on_gpu = check.device == "cuda"
    if check.scope == Scope.ALONE:
        folder_name = f"{check.name}-{cluster.rank}"
        places = [(0, cluster.local_rank)]  # each a rank in the job, and its number on this node
        ranks = 1
    elif cluster.ranks > 1:
        folder_name = check.name
        places = [(cluster.rank, cluster.local_rank)]
        ranks = cluster.ranks
    else:
        folder_name = check.name
        ranks = min(_OWN_RANKS, len(cluster.visible_gpus)) if on_gpu else _OWN_RANKS
        places = [(rank, rank) for rank in range(ranks)]
    if on_gpu:  # a launcher that binds GPUs shows each rank only its own
        places = [(rank, local_rank % len(cluster.visible_gpus)) for rank, local_rank in places]
    jobs = [
        Job(
            device=f"cuda:{local_rank}" if on_gpu else "cpu",
            rank=rank,
            ranks=ranks,
            local_rank=local_rank,
            local=str(cluster.local / folder_name / "local"),
            shared=str(_parent_of_shared(check, cluster) / folder_name / "shared"),
            interface=cluster.interface,
        )
        for rank, local_rank in places
    ]
    own = cluster.local / folder_name / f"rank{cluster.rank}"
    return Context(jobs=jobs, variables=job_variables(cluster, port), own=own)


def job_variables(cluster: Cluster, port: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": cluster.address,
        "MASTER_PORT": str(port),
        # These keep a killed job from leaving files behind, or a build lock that the user's jobs would wait for.
        "TMPDIR": os.fspath(cluster.local),
        "TORCH_EXTENSIONS_DIR": os.fspath(cluster.local / "extensions"),
        "OMP_NUM_THREADS": "1",
    }


def _parent_of_shared(check: Check, cluster: Cluster) -> Path:
    folders = {Folder.LOCAL: cluster.local, Folder.SHARED: cluster.shared, Folder.MOUNT: cluster.mounted}
    folder = folders[check.folder]
    assert folder, "such a check is skipped"
    return folder
