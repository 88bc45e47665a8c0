"""Connects the ranks over gloo, also where the job itself uses only NCCL and nobody has configured gloo.

By default gloo listens on the address of the host's name, which is often 127.0.1.1, and opens a socket to every other
rank. These groups listen on the address that routes to the job's store. In a large job they open a socket only when
they first need it.
"""

import datetime
import itertools
import os
import resource
import socket
from ipaddress import ip_address
from typing import Any

import torch
import torch.distributed as dist

from iostall.errors import CheckpointError

_CONNECT_SECONDS = 60.0
_SPARE_DESCRIPTORS = 256
# Small jobs connect all pairs at once, because a late connection to a dead rank ignores gloo's timeout.
_MOST_RANKS_IN_FULL_MESH = 32
_group_numbers = itertools.count()


def connect(timeout: datetime.timedelta) -> tuple[Any, str]:
    """A new group of all ranks, and the address or interface on which this rank listens. All ranks call it."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    job_store = dist.distributed_c10d._get_default_store()
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"iostall/{restart}/{next(_group_numbers)}", job_store)
    _allow_descriptors(size)
    place = _choose_place(store, _store_host(job_store), size, timeout)
    label = next(iter(place.values()), socket.gethostname())
    options = dist.ProcessGroupGloo._Options()
    options._threads = 2
    # All ranks have arrived by now, so a connection that takes long will never be made.
    options._timeout = min(timeout, datetime.timedelta(seconds=_CONNECT_SECONDS))
    try:
        options._devices = [_device(place, is_lazy=size > _MOST_RANKS_IN_FULL_MESH)]
        group = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, options)
        group.allreduce([torch.zeros(1, device="cpu")]).wait(options._timeout)
    except RuntimeError as error:
        raise CheckpointError(
            f"rank {rank}, on {label}, cannot connect to the other ranks; set GLOO_SOCKET_IFNAME to an interface that "
            f"all nodes share ({error})"
        ) from error
    group._set_default_timeout(timeout)
    return group, label


def _allow_descriptors(ranks: int) -> None:
    """Rank 0 has a connection to every rank, and the usual soft limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    groups = 3  # for the trainer's thread, the background and the preemption vote
    needed = len(os.listdir("/proc/self/fd")) + groups * ranks + _SPARE_DESCRIPTORS
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))


def _store_host(job_store: Any) -> str | None:
    while isinstance(job_store, dist.PrefixStore):
        job_store = job_store.underlying_store
    return getattr(job_store, "host", None) or os.environ.get("MASTER_ADDR")


def _choose_place(store: Any, store_host: str | None, size: int, timeout: datetime.timedelta) -> dict[str, str]:
    """The arguments of gloo's create_device. It returns once all ranks have called it."""
    route = _route_to(store_host) if store_host else None
    if route and not ip_address(route[0]).is_loopback:
        store.set("store-address", route[1])
    if store.add("arrived", 1) == size:
        store.set("all-arrived", "")
    store.wait(["all-arrived"], timeout)
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return {"interface": interfaces.split(",")[0]}
    if route is None:
        interface = _nccl_interface()
        return {"interface": interface} if interface else {}
    # The store's own host may know its name as a loopback address. The other nodes have said how they reach it.
    if ip_address(route[0]).is_loopback and store.check(["store-address"]):
        route = _route_to(store.get("store-address").decode()) or route
    return {"hostname": route[0]}


def _route_to(host: str) -> tuple[str, str] | None:
    """This node's address on the way to a host, and the host's. Connecting a UDP socket sends nothing."""
    try:
        addresses = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in sorted(addresses, key=lambda info: info[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], probe.getpeername()[0]
        except OSError:
            continue
    return None


def _nccl_interface() -> str | None:
    """NCCL_SOCKET_IFNAME lists prefixes. A leading = makes them whole names, and a leading ^ excludes them."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not setting:
        return None
    patterns = tuple(setting.lstrip("^=").split(","))
    excludes = setting.startswith("^")
    is_exact = setting.lstrip("^").startswith("=")
    for _, name in socket.if_nameindex():
        is_listed = name in patterns if is_exact else name.startswith(patterns)
        if is_listed != excludes and not (excludes and name == "lo"):
            return name
    return None


def _device(place: dict[str, str], *, is_lazy: bool) -> Any:
    gloo = dist.ProcessGroupGloo
    create = gloo.create_device if place else gloo.create_default_device
    if "lazy_init" in create.__doc__:  # since PyTorch 2.8
        return create(**place, lazy_init=is_lazy)
    return create(**place)
