"""The Checkpointer's own connections between the ranks, beside the training's process group."""

import contextlib
import os
import signal
import socket
from typing import Any

import torch

import iostall
from iostall.selftest.context import Job
from iostall.selftest.jobs import training
from iostall.selftest.result import require
from iostall.units import plural

_SIGNAL_STEP = 3


def preempt_one_rank(job: Job) -> str:
    """Only the last rank gets the signal, and all must save the same step."""
    users_interface = os.environ.get("GLOO_SOCKET_IFNAME")
    with training.process_group(job) as device:
        if users_interface is None:  # the Checkpointer must find its address by itself
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
        training.sum_over_ranks(0, device)  # NCCL connects on first use
        before = _tcp_sockets()
        state = {"own": torch.zeros(1024, device=device)}
        with training.open_checkpointer(job, signal=signal.SIGUSR1, grace=training.WAIT_SECONDS) as checkpointer:
            saved_step = _train_until_preempted(job, checkpointer, state)
            opened = [address for inode, address in _tcp_sockets().items() if inode not in before]
            require(saved_step, "no checkpoint was saved in the two steps after the signal")
            state["own"].fill_(-1)
            restored_step = checkpointer.load(state)
        require(restored_step == saved_step, f"step {saved_step} was saved, and step {restored_step} restored")
        require((state["own"] == job.rank * 100 + saved_step).all(), "a rank got another rank's or step's state back")
    return (
        f"a signal to one of {job.ranks} ranks saved step {saved_step} on all; rank 0 opened "
        f"{plural(len(opened), 'socket')} on {', '.join(sorted(set(opened)))}"
    )


def _train_until_preempted(job: Job, checkpointer: iostall.Checkpointer, state: dict[str, Any]) -> int:
    """The step that was saved, or 0."""
    for step in range(1, _SIGNAL_STEP + 3):
        training.sum_over_ranks(step, state["own"].device)
        state["own"].fill_(job.rank * 100 + step)
        if step == _SIGNAL_STEP and job.rank == job.ranks - 1:
            signal.raise_signal(signal.SIGUSR1)
        if checkpointer.preempted(step, state):
            return step
    return 0


def _tcp_sockets() -> dict[int, str]:
    """The local address of each of this process's sockets, by inode."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed since
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as copy:
                    if copy.family in (socket.AF_INET, socket.AF_INET6):
                        found[os.fstat(copy.fileno()).st_ino] = copy.getsockname()[0]
    return found
